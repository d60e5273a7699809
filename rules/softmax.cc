// softmax, and the loss that is built on it. Over a split dim, each reduces a
// few numbers a row and leaves the logits where they are.
#include "shardwise/rule/entry.h"

namespace shardwise::softmax_rules {
namespace {

// x, its dims, and those dims without the classes.
struct Rows {
  Tensor x;
  Dims all;
  Dims rows;
  Dims classes;
  DType statistic;
};

Rows RowsOf(Rule& r, absl::string_view name, int64_t axis) {
  if (r.num_dims(name) == 0)
    r.Fail(name, " is a scalar, but needs at least 1 dim");
  const int d = r.Axis("axis", axis, r.num_dims(name));
  const Dims rows = r.Factors("b", r.num_dims(name) - 1);
  const Dims classes = r.Factor("c");
  Dims all = rows;
  all.insert(all.begin() + d, classes[0]);
  const Tensor x = r.Input(name, all);
  r.RequireFloat(x);
  return {x, all, rows, classes, Accumulator(r.dtype(name))};
}

const Kernel kSumExp("sum_exp", [](Expr x, Expr max) { return Exp(x - max); });
const Kernel kSoftmax("softmax", [](Expr x, Expr max, Expr sum) {
  return Exp(x - max) / sum;
});
const Kernel kLogSoftmax("log_softmax", [](Expr x, Expr max, Expr sum) {
  return x - max - Log(sum);
});
const Kernel kSoftmaxGrad("softmax_grad", [](Expr out, Expr grad, Expr dot) {
  return out * (grad - dot);
});
const Kernel kLogSoftmaxGrad("log_softmax_grad",
                             [](Expr out, Expr grad, Expr dot) {
                               return grad - Exp(out) * dot;
                             });

// Each row's maximum, and its sum of exp(x - maximum).
std::pair<Tensor, Tensor> Statistics(Rule& r, const Rows& in) {
  const Tensor max = r.Stage("max", {in.x}, "max", in.rows)
                         .ReducedBy(Reduce::kMax)
                         .As(in.statistic);
  return {max, r.Stage(kSumExp, {in.x, max}, "sum_exp", in.rows)
                   .As(in.statistic)
                   .Flops(2)};
}

void Softmax(Rule& r) {
  const Rows in = RowsOf(r, "x", r.attr<int64_t>("axis"));
  const auto [max, sum] = Statistics(r, in);
  r.Stage(r.op(), {in.x, max, sum}, "out", in.all).Flops(2);
}

void SoftmaxGrad(Rule& r) {
  const auto [out, all, rows, classes, statistic] =
      RowsOf(r, "out", r.attr<int64_t>("axis"));
  const Tensor grad = r.Input("out_grad", all);
  r.SameDType({out, grad});
  const Tensor dot =
      (r.op() == "softmax_grad" ? r.Stage("multiply", {grad, out}, "dot", rows)
                                : r.Stage("sum", {grad}, "dot", rows))
          .As(statistic)
          .Terms({{grad}});
  r.Stage(r.op(), {out, grad, dot}, "x_grad", all)
      .Terms({{grad}, {dot}})
      .Flops(2);
}

// 1 in the rows that count, by the labels that are input `labels`.
Expr Counted(Scope& s, int labels) {
  const auto ignored = static_cast<int64_t>(s.constant(0));
  s.RequireWithin(labels, {0, static_cast<int64_t>(s.constant(2))}, ignored);
  return Cast(s[labels], DType::kInt64) != Given(ignored);
}

// `value` times the share that each of `classes` has in a row's loss.
Expr Shared(Scope& s, const Expr& labels, Label classes, const Expr& value) {
  const Expr hit = s.Position({classes}) == labels;
  // Unsmoothed, the other classes may have a logit of -infinity.
  if (s.constant(1) == 0) return Select(hit, value, 0);
  const Expr off = s.Constant(1) / s.Constant(2);
  return Select(hit, Cast(1 - s.Constant(1) + off, value.type()), off) * value;
}

// In these, an ignored row counts for nothing but passes NaN on.
const Kernel kTargetWeight("target_weight", [](Scope& s, Expr labels,
                                               Expr weight) {
  const Expr counted = Cast(Counted(s, 0), s.tensor(Scope::kResult).dtype);
  return weight.present() ? Shared(s, labels, s.label(1, 0), weight) * counted
                          : counted;
});
const Kernel kNll("nll", [](Scope& s, Expr x, Expr labels, Expr weight,
                            Expr max, Expr sum) {
  const Expr counted = Counted(s, 1);
  return Select(
      counted, Shared(s, labels, s.label(0, -1), (max - x + Log(sum)) * weight),
      0);
});
const Kernel kNllGrad("nll_grad", [](Scope& s, Expr x, Expr labels, Expr weight,
                                     Expr max, Expr sum, Expr row_weight,
                                     Expr total, Expr grad) {
  const Expr counted = Counted(s, 1);
  const Expr target = Shared(s, Select(counted, labels, -1), s.label(0, -1),
                             Cast(Expr(1), x.type()) * weight);
  return s.Keep(Select(counted, grad / total, 0)) *
         (Exp(x - max) * s.Keep(row_weight / sum) - target);
});

// What each class counts for in a row's loss. All of the loss's kernels take
// `constants`.
struct Targets {
  Tensor labels;
  Tensor weight;
  std::array<double, 3> constants;  // ignore_index, label_smoothing, classes.
  Dims loss;
  bool mean;
};

Targets TargetsOf(Rule& r, const Rows& in) {
  // Paddle's labels end in a dim of size 1.
  const bool column = r.num_dims("labels") == r.num_dims("logits");
  const Tensor labels =
      r.Input("labels", column ? in.rows + Unsplit(1) : in.rows);
  const Tensor weight = r.Input("weight", in.classes);
  r.RequireIndex(labels);
  r.SameDType({in.x, weight});
  const auto smoothing = r.attr<double>("label_smoothing");
  if (!(smoothing >= 0 && smoothing <= 1)) {
    r.Fail("label_smoothing is ", smoothing, ", but must be from 0 to 1");
  }
  if (r.Count(in.classes) == 0) r.Fail("logits has no classes in its last dim");
  const auto reduction = r.attr<std::string>("reduction");
  return {labels,
          weight,
          {static_cast<double>(r.attr<int64_t>("ignore_index")), smoothing,
           static_cast<double>(r.Count(in.classes))},
          reduction == "none" ? in.rows : Dims(),
          reduction == "mean"};
}

// The losses and the labels' weights are each summed over all ranks before one
// divides the other.
void CrossEntropy(Rule& r) {
  const Rows in = RowsOf(r, "logits", -1);
  const auto [labels, weight, constants, loss, mean] = TargetsOf(r, in);
  const auto [max, sum] = Statistics(r, in);
  Tensor total;
  if (mean) {
    total = r.Stage(kTargetWeight, {labels, weight}, "total_weight", {})
                .Constants({constants[0], 0, constants[2]})
                .As(in.statistic);
  }
  const Tensor nll =
      r.Stage(kNll, {in.x, labels, weight, max, sum}, "nll", loss)
          .Constants(constants)
          .As(in.statistic);
  (mean ? r.Stage("divide", {nll, total}, "loss", loss)
        : r.Stage("copy", {nll}, "loss", loss))
      .As(r.dtype("logits"));
}

void CrossEntropyGrad(Rule& r) {
  const Rows in = RowsOf(r, "logits", -1);
  const auto [labels, weight, constants, loss, mean] = TargetsOf(r, in);
  const Tensor max = r.Input("max", in.rows);
  const Tensor sum = r.Input("sum_exp", in.rows);
  const Tensor total = mean ? r.Input("total_weight", {}) : Tensor();
  const Tensor grad = r.Input("loss_grad", loss);
  if (mean && !total)
    r.Fail("reduction 'mean' needs total_weight from the forward op");
  for (Tensor saved : {max, sum, total}) r.RequireDType(saved, in.statistic);
  r.SameDType({in.x, grad});
  const Tensor row_weight =
      r.Stage(kTargetWeight, {labels, weight}, "row_weight", in.rows)
          .Constants(constants)
          .As(in.statistic);
  StageBuilder out = r.Stage(
      kNllGrad, {in.x, labels, weight, max, sum, row_weight, total, grad},
      "logits_grad", in.all);
  out.Constants(constants).Terms({{grad}}).Flops(4);
  if (mean && weight) out.Diverges();  // The weights may add up to 0.
}

// The class of each label, and none for an ignored one.
Picks Labelled(Scope& s) {
  return {{s.label(0, -1), Select(Counted(s, 1), s[1], -1)}};
}

const Kernel kMultiNll("multi_nll", [](Scope& s, Expr x, Expr /*label*/,
                                       Expr weight, Expr max, Expr sum) {
  const Picks picks = Labelled(s);
  const Expr loss = (max - s.Gather(x, picks) + Log(sum)) * weight;
  return Select(s.Gather(1, picks), loss, 0);
});
const Kernel kMultiNllGrad("multi_nll_grad", [](Scope& s, Expr x,
                                                Expr /*label*/, Expr weight,
                                                Expr max, Expr sum, Expr grad) {
  const Picks picks = Labelled(s);
  const Expr shares = s.Keep(Select(picks[0].index >= 0, grad * weight, 0));
  return Exp(x - max) * (s.Fold(Reduce::kSum, shares) / sum) -
         s.Scatter(Reduce::kSum, shares, picks);
});

void MultiLabelLoss(Rule& r) {
  const Rows in = RowsOf(r, "logits", -1);
  const Dims each = in.rows + r.WholeFactor("l");
  const Dims loss =
      r.attr<bool>("sum_multi_label_loss") ? in.rows + Unsplit(1) : each;
  const Tensor label = r.Input("label", each);
  const Tensor weight = r.Input("smooth_weight", each);
  const Tensor grad = r.Input("loss_grad", loss);
  r.RequireIndex(label);
  r.SameDType({in.x, weight, grad});
  if (r.Count(in.classes) == 0) r.Fail("logits has no classes in its last dim");
  const std::array constants = {
      static_cast<double>(r.attr<int64_t>("ignore_index")), 0.0,
      static_cast<double>(r.Count(in.classes))};
  if (grad) {
    const Tensor max = r.Input("max", in.rows);
    const Tensor sum = r.Input("sum_exp", in.rows);
    for (const Tensor saved : {max, sum}) r.RequireDType(saved, in.statistic);
    r.Stage(kMultiNllGrad, {in.x, label, weight, max, sum, grad}, "logits_grad",
            in.all)
        .Constants(constants)
        .Terms({{grad}})
        .Flops(0);
    return;
  }
  const auto [max, sum] = Statistics(r, in);
  const Tensor nll =
      r.Stage(kMultiNll, {in.x, label, weight, max, sum}, "nll", loss)
          .Constants(constants)
          .As(in.statistic)
          .Flops(0);
  r.Stage("copy", {nll}, "loss", loss).As(r.dtype("logits"));
  if (r.attr<bool>("return_softmax"))
    r.Stage(kSoftmax, {in.x, max, sum}, "softmax", in.all).Flops(2);
}

const AttrDef kAxis{"axis", AttrType::kInt, int64_t{-1}};
const std::vector<AttrDef> kLossAttrs = {
    {.name = "reduction",
     .type = AttrType::kString,
     .fallback = "mean",
     .choices = {"mean", "sum", "none"}},
    {"ignore_index", AttrType::kInt, int64_t{-100}},
    {"label_smoothing", AttrType::kFloat, 0.0}};

const Family kOps("Softmax and norms",
                  {
                      Entry("softmax", "x", "out", Softmax, {kAxis})
                          .GradWith("", "out out_grad", "x_grad", SoftmaxGrad)
                          .ATen("_softmax.default softmax.int"),
                      Entry("log_softmax", "x", "out", Softmax, {kAxis})
                          .GradWith("", "out out_grad", "x_grad", SoftmaxGrad)
                          .ATen("_log_softmax.default log_softmax.int"),
                  });

const Family kLosses(
    "Vocabularies",
    {
        Entry("cross_entropy", "logits labels weight?",
              "loss max sum_exp total_weight?", CrossEntropy, kLossAttrs)
            .GradWith(
                "", "logits labels weight? max sum_exp total_weight? loss_grad",
                "logits_grad", CrossEntropyGrad)
            .ATen("cross_entropy_loss.default")
            .Paddle("cross_entropy_with_softmax"),
        Entry("c_softmax_with_multi_label_cross_entropy",
              "logits label smooth_weight", "loss softmax? max sum_exp",
              MultiLabelLoss,
              {{"ignore_index", AttrType::kInt, int64_t{-100}},
               {.name = "sum_multi_label_loss", .fallback = true},
               {.name = "return_softmax", .fallback = false}})
            .GradWith("", "logits label smooth_weight max sum_exp loss_grad",
                      "logits_grad", MultiLabelLoss)
            .Note("Each row has several labels along a last dim, and a weight "
                  "for each."),
    });

}  // namespace
}  // namespace shardwise::softmax_rules
