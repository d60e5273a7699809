// Paddle's experts of a fixed capacity. An expert takes first choices before
// second ones, and earlier tokens first. Where tokens are split, each rank
// counts its own, and only those counts move.
#include <limits>

#include "shardwise/base/arithmetic.h"
#include "shardwise/rule/entry.h"

namespace shardwise::capacity_rules {
namespace {

const Kernel kCounts("choice_counts", [](Scope& s, Expr ids) {
  const Label experts = s.label(Scope::kResult, 2);
  s.RequireWithin(0, {0, experts.size});
  return Cast(ids == s.Position({experts}), DType::kInt64);
});

// The counts, by part, choice and expert.
struct Counts {
  Counts(Scope& s, int input)
      : choices(s.label(input, 1).size),
        experts(s.label(input, 2).size),
        all(s.Read(s[input], s.labels(input))) {}

  // The choices that `expert` takes before those in column `choice` of `part`.
  int64_t Before(int64_t part, int64_t choice, int64_t expert) const {
    int64_t sum = 0;
    for (int64_t row = 0; row * experts < std::ssize(all); ++row) {
      if (std::pair(row % choices, row / choices) < std::pair(choice, part))
        sum += all[row * experts + expert];
    }
    return sum;
  }

  // Where each expert's rows end if none are padded or dropped.
  std::vector<double> Ends() const {
    std::vector<double> ends(experts);
    int64_t sum = 0;
    for (int64_t e = 0; e < experts; ++e)
      ends[e] = static_cast<double>(sum += Before(0, choices, e));
    return ends;
  }

  int64_t choices;
  int64_t experts;
  std::vector<int64_t> all;
};

const Kernel kEnds("expert_ends", [](Scope& s) {
  return s.Table(s.labels(Scope::kResult), DType::kInt64, Counts(s, 0).Ends());
});

// The row of each choice, or -1 if its expert is full.
const Kernel kRows("choice_rows", [](Scope& s) {
  const Counts counts(s, 1);
  const auto capacity = s.attr<int64_t>("capacity");
  const std::vector<double> ends = counts.Ends();
  const std::vector<int64_t> ids = s.Read(s[0], s.labels(0));
  std::vector<double> rows(ids.size(), -1);
  for (int64_t choice = 0; choice < counts.choices; ++choice) {
    std::vector<int64_t> taken(counts.experts);
    for (int64_t e = 0; e < counts.experts; ++e)
      taken[e] = counts.Before(s.part(), choice, e);
    for (int64_t i = choice; i < std::ssize(ids); i += counts.choices) {
      const int64_t e = ids[i];
      if (e < 0 || e >= counts.experts || taken[e] >= capacity) continue;
      const double first = s.attr<bool>("use_pad")
                               ? static_cast<double>(e * capacity)
                           : e > 0 ? ends[e - 1]
                                   : 0;
      rows[i] = first + static_cast<double>(taken[e]++);
    }
  }
  return s.Table(s.labels(0), DType::kInt64, rows);
});

Expr RowsOf(Scope& s, int input, const Expr& rows) {
  return s.Gather(s[input], {{s.label(input, 0), rows}});
}

const Kernel kCapacityKernels[] = {
    {"kept_rows", [](Expr rows) { return Max(rows, 0); }},
    {"kept_weights",
     [](Scope& s, Expr logits, Expr ids, Expr rows) {
       return Select(rows >= 0, s.Gather(logits, {{s.label(0, 1), ids}}), 0);
     }},
    {"kept_weights_grad",
     [](Scope& s, Expr grad, Expr ids, Expr rows) {
       return Select(
           rows >= 0 && ids == s.Position({s.label(Scope::kResult, 1)}), grad,
           0);
     }},
    {"kept_tokens_grad", [](Scope& s) { return RowsOf(s, 0, s[1]); }},
    {"weighted_rows",
     [](Scope& s) {
       s.RequireWithin(2, {0, s.label(0, 0).size});
       return RowsOf(s, 0, s[2]) * s[1];
     }},
    // Without weights it puts tokens in their rows.
    {"weighted_rows_grad", [](Scope& s, Expr grad, Expr weights, Expr rows) {
       const Label all = s.label(Scope::kResult, 0);
       if (weights.present()) s.RequireWithin(2, {0, all.size});
       return s.Scatter(Reduce::kSum, grad * weights, {{all, rows}});
     }}};

void GateDispatch(Rule& r) {
  const bool forward = r.Has("x");
  const Shape shape =
      forward ? r.shape("gate_logits") : r.ShapeAttr("gate_logits_shape");
  if (shape.size() != 2)
    return r.Fail("gate_logits has shape ", ShapeText(shape),
                  ", but must be [tokens, experts]");
  const auto choices = r.attr<int64_t>("k");
  const auto capacity = r.attr<int64_t>("capacity");
  if (choices < 1 || choices > shape[1])
    return r.Fail("k is ", choices, ", but must be from 1 to the ", shape[1],
                  " experts");
  const bool pads = r.attr<bool>("use_pad");
  const int64_t count =
      pads ? SaturatingMultiply(shape[1], std::max<int64_t>(capacity, 0))
           : SaturatingMultiply(shape[0], choices);
  if (capacity < 1 || count > std::numeric_limits<int32_t>::max())
    return r.Fail("capacity is ", capacity,
                  ", but must be positive, and leave y under 2^31 rows");
  const Dims s = r.Factor("s", shape[0]);
  const Dims n = r.Factor("n", count);
  const Dims h = r.Factor("h");
  const Dims e = r.WholeFactor("e", shape[1]);
  const Dims k = r.WholeFactor("k", choices);
  const Tensor values =
      forward ? r.Input("x", s + h) : r.Input("y_grad", n + h);
  const Tensor gates = forward ? r.Input("gate_logits", s + e)
                               : r.Input("combine_weights_grad", s + k);
  r.RequireFloat(values);
  r.RequireFloat(gates);
  Tensor ids = r.Input("expert_id", s + k);
  if (forward) {
    const Tensor bias = r.Input("corr_bias", e);
    r.SameDType({gates, bias});
    const Tensor scores =
        bias ? r.Stage("add", {gates, bias}, "scores", s + e) : gates;
    ids = r.Stage("sort", {scores}, "best", s + k)
              .Constants({1, 1})
              .As(DType::kInt64);
    r.Stage("copy", {ids}, "expert_id", s + k).As(DType::kInt32).Flops(0);
  }
  r.RequireIndex(ids);
  const Tensor counts = r.Stage(kCounts, {ids}, "counts", s + k + e)
                            .ForEachPart(s, 1)
                            .As(DType::kInt64)
                            .Flops(0);
  const Tensor rows =
      r.Stage(kRows, {ids, counts}, "rows", s + k).As(DType::kInt64).Flops(0);
  if (!forward) {
    r.Stage("kept_tokens_grad", {values, rows}, "x_grad", s + h)
        .Terms({{values}})
        .Flops(0);
    r.Stage("kept_weights_grad", {gates, ids, rows}, "gate_logits_grad", s + e)
        .Terms({{gates}})
        .Flops(0);
    return;
  }
  r.Stage("weighted_rows_grad", {values, {}, rows}, "y", n + h)
      .Terms({{values}})
      .Flops(0);
  r.Stage("kept_weights", {gates, ids, rows}, "combine_weights", s + k)
      .Flops(0);
  r.Stage("kept_rows", {rows}, "scatter_index", k + s)
      .As(DType::kInt32)
      .Flops(0);
  r.Stage(kEnds, {counts}, "expert_offset", e).Flops(0);
}

void Combine(Rule& r) {
  const Dims s = r.Factor("s");
  const Dims k = r.Factor("k");
  const Dims n = r.Factor("n");
  const Dims h = r.Factor("h");
  const Tensor x = r.Input("x", n + h);
  const Tensor weights = r.Input("combine_weights", s + k);
  const Tensor rows = r.Input("scatter_index", s + k);
  const Tensor grad = r.Input("y_grad", s + h);
  r.RequireFloat(x);
  r.RequireFloat(weights);
  r.RequireIndex(rows);
  r.SameDType({x, grad});
  if (!grad) {
    r.Stage("weighted_rows", {x, weights, rows}, "y", s + h)
        .Terms({{x, weights}})
        .Flops(0);
    return;
  }
  r.Stage("weighted_rows_grad", {grad, weights, rows}, "x_grad", n + h)
      .Terms({{grad, weights}})
      .Flops(0);
  r.Stage("weighted_rows", {x, grad, rows}, "combine_weights_grad", s + k)
      .As(r.dtype("combine_weights"))
      .Terms({{x, grad}})
      .Flops(0);
}

const Family kOps(
    "Experts of a fixed capacity",
    {Entry("moe_gate_dispatch", "x gate_logits corr_bias?",
           "y combine_weights scatter_index expert_offset expert_id",
           GateDispatch,
           {{.name = "k", .type = AttrType::kInt, .required = true},
            {.name = "capacity", .type = AttrType::kInt, .required = true},
            {.name = "use_pad", .fallback = true}})
         .GradWith("gate_logits", "expert_id y_grad combine_weights_grad",
                   "x_grad gate_logits_grad", GateDispatch)
         .Note("See [Experts](experts.md#a-fixed-capacity)."),
     Entry("moe_combine", "x combine_weights scatter_index", "y", Combine)
         .Grad("x combine_weights scatter_index y_grad",
               "x_grad combine_weights_grad", Combine)
         .Note("The weighted sum of the rows of x that each token names. Both "
               "the others are [tokens, k].")});

}  // namespace
}  // namespace shardwise::capacity_rules
