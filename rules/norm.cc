// Norms over the trailing dims. Each statistic is a stage of its own, so a
// split hidden dim costs one number a row.
#include "rules/norm.h"

namespace shardwise {
namespace norm_rules {
namespace {

// x[b.. h..], normalised over the h dims.
struct Rows {
  Tensor x;
  Dims b;
  Dims h;
  double width;
  DType statistic;
};

std::pair<Dims, Dims> RowDims(Rule& r) {
  const int num_dims = r.num_dims("x");
  const int begin =
      r.Axis("begin_norm_axis", r.attr<int64_t>("begin_norm_axis"), num_dims);
  const Dims b = r.Factors("b", begin);
  return {b, r.Factors("h", num_dims - begin)};
}

Tensor Normalized(Rule& r, const Dims& dims) {
  const Tensor x = r.Input("x", dims);
  r.RequireFloat(x);
  if (r.attr<double>("epsilon") < 0) {
    r.Fail("epsilon is ", r.attr<double>("epsilon"),
           ", but cannot be negative");
  }
  return x;
}

Rows NormInput(Rule& r) {
  const auto [b, h] = RowDims(r);
  const Tensor x = Normalized(r, b + h);
  return {x, b, h, static_cast<double>(r.Count(h)), Accumulator(r.dtype("x"))};
}

// A weight or a bias: with the h dims or flat, in x's dtype or the statistics'.
Tensor Parameter(Rule& r, absl::string_view name, Tensor x, const Dims& h) {
  const Tensor parameter = r.Input(name, r.num_dims(name) == 1 ? Merged(h) : h);
  if (r.dtype(name) != Accumulator(r.dtype("x"))) r.SameDType({x, parameter});
  return parameter;
}

// A gradient op reads no bias, so attributes say if there was one, and its
// form.
void BiasGrad(Rule& r, const std::string& bias, Tensor grad, const Dims& h) {
  if (!r.attr<bool>("with_" + bias)) return;
  StageBuilder sum = r.Stage("sum", {grad}, bias + "_grad",
                             r.attr<bool>("flat_" + bias) ? Merged(h) : h);
  sum.Terms({{grad}});
  if (r.attr<bool>("float32_" + bias)) sum.As(Accumulator(r.dtype("x")));
}

void DescribeBias(const OpCall& call, const std::string& name, Attrs& attrs) {
  const int id = call.FindTensor(name);
  attrs.emplace_back("with_" + name, id != kAbsent);
  if (id == kAbsent) return;
  const TensorDecl& bias = call.declaration.tensors[id];
  const TensorDecl& x = call.declaration.tensors[call.FindTensor("x")];
  attrs.emplace_back("flat_" + name, bias.dims[0].num_factors > 1);
  attrs.emplace_back("float32_" + name, bias.dtype != x.dtype);
}

const Kernel kSumSquares("sum_squares", [](Expr x) { return x * x; });
const Kernel kInvRms("inv_rms", [](Scope& s, Expr squares) {
  return 1 / Sqrt(squares / s.Constant(0) + s.Constant(1));
});
const Kernel kRmsScale("rms_scale",
                       [](Expr x, Expr inv_var, Expr weight, Expr bias) {
                         return x * inv_var * weight + bias;
                       });

void RmsNorm(Rule& r) {
  auto [x, b, h, width, statistic] = NormInput(r);
  const Tensor weight = Parameter(r, "weight", x, h);
  const Tensor norm_bias = Parameter(r, "norm_bias", x, h);
  const Tensor residual = r.Input("residual", b + h);
  const Tensor bias = Parameter(r, "bias", x, h);
  r.SameDType({x, residual});
  if (residual || bias) {
    x = r.Stage("add", {x, bias, residual}, "residual_out", b + h)
            .Terms({{x}, {bias}, {residual}});
  }
  const Tensor squares =
      r.Stage(kSumSquares, {x}, "squares", b).As(statistic).Flops(2);
  const Tensor inv_var = r.Stage(kInvRms, {squares}, "inv_var", b)
                             .Constants({width, r.attr<double>("epsilon")});
  StageBuilder out =
      r.Stage(kRmsScale, {x, inv_var, weight, norm_bias}, "out", b + h);
  if (weight) out.Terms({{weight}, {norm_bias}}).Flops(2);
}

Expr Triple(const Expr& a, const Expr& b, const Expr& c) { return a * b * c; }

const Kernel kRmsDot("rms_dot", Triple);
const Kernel kRmsWeightGrad("rms_weight_grad", Triple);
// Each inv_var meets a value of x's scale: its cube alone could overflow.
const Kernel kRmsInputGrad("rms_input_grad", [](Scope& s, Expr x, Expr weight,
                                                Expr inv_var, Expr grad,
                                                Expr dot, Expr extra) {
  const Expr mean = dot * inv_var * (1 / s.Constant(0));
  return inv_var * (weight * grad - x * inv_var * mean) + extra;
});

void RmsNormGrad(Rule& r) {
  const auto [x, b, h, width, statistic] = NormInput(r);
  const Tensor weight = Parameter(r, "weight", x, h);
  const Tensor inv_var = r.Input("inv_var", b);
  const Tensor grad = r.Input("out_grad", b + h);
  const Tensor extra = r.Input("residual_out_grad", b + h);
  r.SameDType({x, grad, extra});
  r.RequireDType(inv_var, statistic);
  const Tensor dot = r.Stage(kRmsDot, {x, weight, grad}, "dot", b)
                         .Terms({{x, weight, grad}})
                         .As(statistic)
                         .Flops(3);
  const Tensor x_grad =
      r.Stage(kRmsInputGrad, {x, weight, inv_var, grad, dot, extra}, "x_grad",
              b + h)
          .Terms({{weight, grad}, {dot}, {extra}})
          .Constants({width})
          .Flops(4);
  if (weight) {
    r.Stage(kRmsWeightGrad, {x, inv_var, grad}, "weight_grad", r.DimsOf(weight))
        .Terms({{x, inv_var, grad}})
        .As(r.dtype("weight"))
        .Flops(3);
  }
  BiasGrad(r, "norm_bias", grad, h);
  BiasGrad(r, "bias", x_grad, h);
}

// The gradient takes the sum as its x, and x_grad is the residual's too.
void RmsNormGradient(const OpCall& call, Gradient& gradient) {
  DescribeBias(call, "norm_bias", gradient.attrs);
  DescribeBias(call, "bias", gradient.attrs);
  gradient.aliases = {{"residual_grad", "x_grad"}};
  if (call.FindTensor("residual_out") != kAbsent)
    gradient.aliases.emplace_back("x", "residual_out");
}

Expr Deviation(Scope& s, const Expr& variance) {
  return Sqrt(variance + s.Constant(0));
}

Expr Variance(Scope& s, const Expr& x, const Expr& mean) {
  const Expr gap = x - mean;
  return gap * gap / s.Constant(0);
}

Expr Scaled(Scope& s, const Expr& x, const Expr& mean, const Expr& variance,
            const Expr& weight, const Expr& bias) {
  return (x - mean) / Deviation(s, variance) * weight + bias;
}

Expr Dot(Scope& s, const Expr& x, const Expr& mean, const Expr& variance,
         const Expr& grad, const Expr& weight) {
  return (x - mean) / Deviation(s, variance) * grad * weight;
}

Expr InputGrad(Scope& s, const Expr& x, const Expr& mean, const Expr& variance,
               const Expr& grad, const Expr& weight, const Expr& sum,
               const Expr& dot) {
  const Expr deviation = Deviation(s, variance);
  if (!dot.present()) return grad * weight / deviation;
  return (grad * weight -
          (sum + (x - mean) / deviation * dot) / s.Constant(1)) /
         deviation;
}

// For any groups, and for rows.
const Kernel kVariance[] = {{"group_variance", Variance},
                            {"variance", Variance}};
const Kernel kScaled[] = {{"group_scale", Scaled}, {"layer_scale", Scaled}};
const Kernel kDot[] = {{"group_dot", Dot}, {"layer_dot", Dot}};
const Kernel kInputGrad[] = {{"group_input_grad", InputGrad},
                             {"layer_input_grad", InputGrad}};

void LayerNorm(Rule& r) {
  const auto [b, h] = RowDims(r);
  const Groups groups(r, b + h, b, h, /*are_rows=*/true);
  r.Has("out_grad") ? groups.Differentiate(r)
                    : groups.Standardize(r, groups.Moments(r));
}

std::vector<AttrDef> WithBiases(std::vector<AttrDef> attrs,
                                const std::vector<std::string>& biases) {
  for (const char* fact : {"with_", "flat_", "float32_"}) {
    for (const std::string& bias : biases)
      attrs.push_back({.name = fact + bias, .fallback = false});
  }
  return attrs;
}

const AttrDef kLayerEpsilon{"epsilon", AttrType::kFloat, 1e-5};
const AttrDef kEpsilon{
    .name = "epsilon", .type = AttrType::kFloat, .fallback = 1e-6};
const AttrDef kBeginNormAxis{
    .name = "begin_norm_axis", .type = AttrType::kInt, .fallback = int64_t{-1}};

const Family kOps(
    "Softmax and norms",
    {
        Entry("rms_norm", "x weight? norm_bias? residual? bias?",
              "out inv_var residual_out?", RmsNorm, {kEpsilon, kBeginNormAxis})
            .Grad("x weight? inv_var out_grad residual_out_grad?",
                  "x_grad weight_grad? norm_bias_grad? bias_grad?", RmsNormGrad,
                  WithBiases({kEpsilon, kBeginNormAxis}, {"norm_bias", "bias"}))
            .Wired(RmsNormGradient)
            .ATen("_fused_rms_norm.default rms_norm.default")
            .Paddle("fused_rms_norm rms_norm"),
        Standardizing("layer_norm", "x weight? bias?", "out mean variance",
                      LayerNorm, {kLayerEpsilon, kBeginNormAxis})
            .ATen("native_layer_norm.default layer_norm.default"),
    });

}  // namespace
}  // namespace norm_rules

Groups::Groups(Rule& r, const Dims& dims, Dims groups, Dims weights,
               bool are_rows)
    : x(norm_rules::Normalized(r, dims)),
      weight(norm_rules::Parameter(r, "weight", x, weights)),
      bias(norm_rules::Parameter(r, "bias", x, weights)),
      all(dims),
      kept(std::move(groups)),
      affine(std::move(weights)),
      width(1),
      statistic(Accumulator(r.dtype("x"))),
      by_rows(are_rows) {
  for (const Dim& dim : all) {
    for (const uint8_t factor : dim.factors()) {
      if (std::ranges::count(kept, factor, &Dim::label) == 0)
        width *= static_cast<double>(r.Count({Dim{-1, 1, {factor}}}));
    }
  }
}

// The variance comes from deviations, since a mean of squares would cancel.
std::pair<Tensor, Tensor> Groups::Moments(Rule& r) const {
  const Tensor mean = r.Stage("scale", {x}, "mean", kept)
                          .Constants({1 / width, 0})
                          .As(statistic);
  return {mean,
          r.Stage(norm_rules::kVariance[by_rows], {x, mean}, "variance", kept)
              .Constants({width})
              .As(statistic)
              .Flops(3)};
}

void Groups::Standardize(Rule& r, std::pair<Tensor, Tensor> moments) const {
  StageBuilder out =
      r.Stage(norm_rules::kScaled[by_rows],
              {x, moments.first, moments.second, weight, bias}, "out", all);
  out.Constants({r.attr<double>("epsilon")}).Flops(4);
  if (weight) out.Terms({{weight}, {bias}});
}

void Groups::Differentiate(Rule& r, bool given) const {
  const Tensor mean = r.Input("mean", kept);
  const Tensor variance = r.Input("variance", kept);
  const Tensor grad = r.Input("out_grad", all);
  r.SameDType({x, grad});
  r.RequireDType(mean, statistic);
  r.RequireDType(variance, statistic);
  const auto epsilon = r.attr<double>("epsilon");
  Tensor sum;
  Tensor dot;
  if (!given) {
    sum = r.Stage("multiply", {grad, weight}, "sum", kept)
              .Terms({{grad}})
              .As(statistic);
    dot = r.Stage(norm_rules::kDot[by_rows], {x, mean, variance, grad, weight},
                  "dot", kept)
              .Constants({epsilon})
              .Terms({{grad}})
              .As(statistic)
              .Flops(4);
  }
  r.Stage(norm_rules::kInputGrad[by_rows],
          {x, mean, variance, grad, weight, sum, dot}, "x_grad", all)
      .Constants({epsilon, width})
      .Terms({{grad}, {sum}, {dot}})
      .Flops(6);
  if (weight) {
    r.Stage(norm_rules::kDot[by_rows], {x, mean, variance, grad}, "weight_grad",
            r.DimsOf(weight))
        .Constants({epsilon})
        .Terms({{grad}})
        .As(r.dtype("weight"))
        .Flops(4);
  }
  norm_rules::BiasGrad(r, "bias", grad, affine);
}

Entry Standardizing(const char* name, absl::string_view inputs,
                    absl::string_view outputs, const Entry::Declarer& declare,
                    const std::vector<AttrDef>& attrs) {
  return Entry(name, inputs, outputs, declare, attrs)
      .Grad("x weight? mean variance out_grad",
            "x_grad weight_grad? bias_grad?", declare,
            norm_rules::WithBiases(attrs, {"bias"}))
      .Wired([](const OpCall& call, Gradient& gradient) {
        norm_rules::DescribeBias(call, "bias", gradient.attrs);
      });
}

}  // namespace shardwise
