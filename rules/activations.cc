// The less common activations, an entry each. At a kink, the slope is the one
// that Paddle takes.
#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::activations_rules {
namespace {

Pointwise With(const char* name, Body value,
               std::initializer_list<std::pair<const char*, double>> defaults) {
  std::vector<AttrDef> attrs;
  for (const auto& [attr, fallback] : defaults)
    attrs.push_back({attr, AttrType::kFloat, fallback});
  return {name, std::move(value), Takes::kFloats, std::move(attrs)};
}

// Unlike clip, it has no slope at the bounds.
Expr Bounded(const Expr& x, const Expr& low, const Expr& high) {
  return Select(x <= low, low, Select(x >= high, high, x));
}

// gain x above 0, and gain alpha (e^(x / width) - 1) below. The attributes
// that give those are 1 where they are not named.
Pointwise Exponential(
    const char* name, const char* gain, const char* width,
    std::initializer_list<std::pair<const char*, double>> defaults) {
  const auto value = [=](Scope& s, Expr x) {
    return Select(x > 0, x, Expm1(x / s.Scalar(width)) * s.Scalar("alpha")) *
           s.Scalar(gain);
  };
  const auto slope = [=](Scope& s, Expr x) {
    return Select(
               x <= 0,
               Exp(x / s.Scalar(width)) * (s.Scalar("alpha") / s.Scalar(width)),
               1) *
           s.Scalar(gain);
  };
  return With(name, value, defaults).Slope(slope);
}

Expr LogSigmoid(const Expr& x) { return Min(x, 0) - Log1p(Exp(-Abs(x))); }

Expr MishGate(const Expr& x) { return Tanh(-LogSigmoid(-x)); }

void CheckThreshold(Rule& r) {
  if (r.attr<double>("threshold") < 0)
    r.Fail("threshold is ", r.attr<double>("threshold"),
           ", but cannot be negative");
}

const Family kOps(
    "Elementwise ops",
    {
        Exponential("elu", "", "", {{"alpha", 1}}).ATen("elu.default"),
        Exponential("celu", "", "alpha", {{"alpha", 1}})
            .Check([](Rule& r) {
              if (r.attr<double>("alpha") == 0) r.Fail("alpha must not be 0");
            })
            .ATen("celu.default"),
        Exponential("selu", "scale", "",
                    {{"scale", 1.0507009873554805},
                     {"alpha", 1.6732632423543772}})
            .ATen("selu.default"),
        With("leaky_relu",
             [](Scope& s, Expr x) {
               return Select(x >= 0, x, x * s.Scalar("negative_slope"));
             },
             {{"negative_slope", 0.01}})
            .ATen("leaky_relu.default"),
        With("thresholded_relu",
             [](Scope& s, Expr x) {
               return Select(x <= s.Scalar("threshold"), s.Scalar("value"), x);
             },
             {{"threshold", 1}, {"value", 0}})
            .Rising([](Rule& r) {
              return r.attr<double>("value") <= r.attr<double>("threshold");
            })
            .ATen("threshold.default"),
        Pointwise("relu6", [](Expr x) { return Bounded(x, 0, 6); })
            .Rising()
            .ATen("relu6.default"),
        With("hardtanh",
             [](Scope& s, Expr x) {
               return Bounded(x, s.Scalar("min"), s.Scalar("max"));
             },
             {{"min", -1}, {"max", 1}})
            .Check([](Rule& r) {
              if (r.attr<double>("min") > r.attr<double>("max"))
                r.Fail("min must not be above max");
            })
            .Rising()
            .ATen("hardtanh.default"),
        With("hardsigmoid",
             [](Scope& s, Expr x) {
               return Bounded(x * s.Scalar("slope") + s.Scalar("offset"), 0, 1);
             },
             {{"slope", 0.1666667}, {"offset", 0.5}})
            .Rising([](Rule& r) { return r.attr<double>("slope") > 1e-4; })
            .ATen("hardsigmoid.default"),
        Pointwise("hardswish",
                  [](Expr x) {
                    return Select(x <= -3, 0,
                                  Select(x < 3, x * (x + 3) / 6, x));
                  })
            .ATen("hardswish.default"),
        With("hardshrink",
             [](Scope& s, Expr x) {
               return Select(Abs(x) < s.Scalar("threshold"), 0, x);
             },
             {{"threshold", 0.5}})
            .Rising()
            .ATen("hardshrink.default"),
        With("softshrink",
             [](Scope& s, Expr x) {
               const Expr gap = s.Scalar("threshold");
               return Select(Abs(x) <= gap, 0, Select(x < 0, x + gap, x - gap));
             },
             {{"threshold", 0.5}})
            .Check(CheckThreshold)
            .Rising()
            .ATen("softshrink.default"),
        Pointwise("softsign", [](Expr x) { return x / (1 + Abs(x)); })
            .Slope([](Expr x) { return 1 / (1 + Abs(x)) / (1 + Abs(x)); }),
        Pointwise("logsigmoid", LogSigmoid)
            .Slope([](Expr x) { return Sigmoid(-x); })
            .Rising()
            .ATen("log_sigmoid.default"),
        Pointwise("mish", [](Expr x) { return x * MishGate(x); })
            .Slope([](Expr x) {
              return MishGate(x) +
                     x * Sigmoid(x) * 4 * SigmoidSlope(2 * LogSigmoid(-x));
            })
            .ATen("mish.default"),
        With("stanh",
             [](Scope& s, Expr x) {
               return Tanh(x * s.Scalar("scale_a")) * s.Scalar("scale_b");
             },
             {{"scale_a", 0.67}, {"scale_b", 1.7159}}),
    });

}  // namespace
}  // namespace shardwise::activations_rules
