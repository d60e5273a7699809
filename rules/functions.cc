// The common activations and functions of one element, an entry each.
#include <cmath>
#include <numbers>

#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::functions_rules {
namespace {

// (1 + tanh(z)) / 2 as the logistic function of 2z, which does not cancel.
Bell NearlyNormal(const Expr& x) {
  constexpr double kLinear = 4 * kInvSqrtTwoPi;
  const Expr a = Min(Abs(x), 64);
  const Expr cubic = kLinear * 0.044715 * a * a;
  const Expr decay = Exp(-a * (kLinear + cubic));
  const Expr upper = 1 / (1 + decay);
  const Expr lower = decay * upper;
  return {Select(x < 0, lower, upper), upper * lower * (kLinear + 3 * cubic)};
}

template <Bell (*kOf)(const Expr&)>
Expr Gelu(const Expr& x, const Expr& grad) {
  const auto [phi, slope] = kOf(x);
  return grad.present() ? grad * (phi + x * slope) : x * phi;
}

const Kernel kGelu[] = {{"gelu", Gelu<Normal>},
                        {"gelu_grad", Gelu<Normal>},
                        {"gelu_tanh", Gelu<NearlyNormal>},
                        {"gelu_tanh_grad", Gelu<NearlyNormal>}};

void DeclareGelu(Rule& r) {
  const Dims dims = r.Factors("d", r.num_dims("x"));
  const Tensor x = r.Input("x", dims);
  const Tensor grad = r.Input("out_grad", dims);
  r.RequireFloat(x);
  r.SameDType({x, grad});
  const std::string kernel = r.attr<bool>("approximate") ? "gelu_tanh" : "gelu";
  grad ? r.Stage(kernel + "_grad", {x, grad}, "x_grad", dims).Terms({{grad}})
       : r.Stage(kernel, {x}, "out", dims);
}

Expr Softplus(Scope& s, const Expr& x) {
  const Expr z = x * s.Scalar("beta");
  return Select(z > s.Scalar("threshold"), x,
                (Max(z, 0) + Log1p(Exp(-Abs(z)))) / s.Scalar("beta"));
}

Expr Clip(Scope& s, Expr x) {
  if (const Expr min = s.Scalar("min"); min.present())
    x = Select(x < min, min, x);
  if (const Expr max = s.Scalar("max"); max.present())
    x = Select(x > max, max, x);
  return x;
}

void CheckBounds(Rule& r) {
  for (const char* name : {"min", "max"}) r.RequireHeld(name, r.dtype("x"));
  const auto min = ScalarOf(r.attrs(), "min");
  const auto max = ScalarOf(r.attrs(), "max");
  if ((min && std::isnan(min->real)) || (max && std::isnan(max->real)) ||
      (min && max && min->real > max->real))
    r.Fail("min must not be above max, and neither may be NaN");
}

// Whole powers of the base come out exactly.
Entry Logarithm(const std::string& name, double base) {
  const auto value = [base](Expr x) {
    const Expr nearly = Log(x) * (1 / std::log(base));
    const Expr whole = Floor(nearly + 0.5);
    return Select(Pow(base, whole) == x, whole, nearly);
  };
  return Pointwise(name, value)
      .Slope([base](Expr x) { return 1 / std::log(base) / x; })
      .Diverges()
      .ATen(name + ".default");
}

const Family kOps(
    "Elementwise ops",
    {
        Pointwise(
            "relu", [](Expr x) { return Select(x <= 0, 0, x); },
            Takes::kNumbers)
            .Rising()
            .ATen("relu.default")
            .Note("Numbers."),
        Entry("gelu", "x", "out", DeclareGelu,
              {{.name = "approximate", .fallback = false}})
            .GradWith("", "x out_grad", "x_grad", DeclareGelu)
            .ATen("gelu.default")
            .Note("`approximate` gives the tanh form."),
        Pointwise("silu", [](Expr x) { return x * Sigmoid(x); })
            .Slope(SiluSlope)
            .Also("swish")
            .ATen("silu.default"),
        Pointwise("sigmoid", Sigmoid)
            .Slope(SigmoidSlope)
            .Rising()
            .ATen("sigmoid.default"),
        Pointwise("tanh", expr::Tanh).Rising().ATen("tanh.default"),
        Pointwise("exp", expr::Exp).Rising().Diverges().ATen("exp.default"),
        Pointwise("log", expr::Log).Diverges().ATen("log.default"),
        Pointwise("expm1", Expm1)
            .Slope(expr::Exp)
            .Rising()
            .Diverges()
            .ATen("expm1.default"),
        Pointwise("log1p", expr::Log1p).Diverges().ATen("log1p.default"),
        Logarithm("log2", 2),
        Logarithm("log10", 10),
        Pointwise("reciprocal", [](Expr x) { return 1 / x; })
            .Diverges()
            .ATen("reciprocal.default"),
        Pointwise("sqrt", expr::Sqrt).SlopeDiverges().ATen("sqrt.default"),
        Pointwise("rsqrt", [](Expr x) { return 1 / Sqrt(x); })
            .Slope([](Expr x) { return -0.5 / (x * Sqrt(x)); })
            .Diverges()
            .ATen("rsqrt.default"),
        Pointwise("square", [](Expr x) { return x * x; })
            .ATen("square.default"),
        Pointwise("abs", expr::Abs, Takes::kNumbers)
            .Slope([](Expr x) { return (x > 0) - (x < 0); })
            .ATen("abs.default")
            .Note("Numbers."),
        Pointwise("erf", Erf)
            .Slope([](Expr x) {
              return 2 * std::numbers::inv_sqrtpi * Exp(-x * x);
            })
            .Rising()
            .ATen("erf.default"),
        Pointwise("softplus", Softplus, Takes::kFloats,
                  {{"beta", AttrType::kFloat, 1.0},
                   {"threshold", AttrType::kFloat, 20.0}})
            .Slope([](Scope& s, Expr x) {
              const Expr z = x * s.Scalar("beta");
              return Select(z > s.Scalar("threshold"), 1, Sigmoid(z));
            })
            .Check([](Rule& r) {
              if (r.attr<double>("beta") == 0) r.Fail("beta must not be 0");
            })
            .ATen("softplus.default"),
        Pointwise("clip", Clip, Takes::kNumbers,
                  {{"min", AttrType::kScalar}, {"max", AttrType::kScalar}})
            .Check(CheckBounds)
            .Rising()
            .ATen("clamp.default")
            .Note("Numbers. The gradient passes at the bounds too, as in "
                  "PyTorch 2.13."),
    });

}  // namespace
}  // namespace shardwise::functions_rules
