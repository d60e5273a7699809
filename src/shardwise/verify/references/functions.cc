// References for the circular, hyperbolic and special functions, and for the
// less common activations.
#include <cmath>
#include <numbers>

#include "shardwise/verify/references/pointwise.h"

namespace shardwise::functions_references {
namespace {

using namespace pointwise;  // NOLINT(*-using-namespace)

// By the library's function and the textbook's slope.
Dual Of(const Dual& x, double (*function)(double), double slope) {
  return Chain(function(x.value), x, slope);
}

// That of asin.
double OverCosine(double x) { return 1 / std::sqrt(std::fma(-x, x, 1)); }

Dual Atan2(const Arguments& a) {
  const double length = std::hypot(a.x.value, a.y.value);
  const auto slope = [&](double side) {
    return length == 0 || std::isinf(length) ? 0 : side / length / length;
  };
  return Chain(std::atan2(a.x.value, a.y.value), a.x, slope(a.y.value), a.y,
               slope(-a.x.value));
}

// By Lambert's continued fraction, where the difference would cancel.
Dual TanhShrink(const Arguments& a) {
  const double x = a.x.value;
  double rest = 0;
  for (int n = 31; n >= 3; n -= 2) rest = x * x / (n + rest);
  return Chain(std::abs(x) < 1 ? x * rest / (1 + rest) : x - std::tanh(x), a.x,
               std::pow(std::tanh(x), 2));
}

// Digamma and its slope: by the recurrence up to where three terms suffice.
Dual Digamma(const Dual& at) {
  long double x = at.value;
  if (x == 0) return Chain(-1 / at.value, at, HUGE_VAL);
  if (x < 0) {
    const long double angle =
        std::numbers::pi_v<long double> * (x - std::round(x));
    const Dual mirror = Digamma({1 - at.value, 1, {}});
    return Chain(
        angle == 0 ? NAN
                   : static_cast<double>(mirror.value -
                                         std::numbers::pi / std::tan(angle)),
        at,
        static_cast<double>(std::pow(std::numbers::pi / std::sin(angle), 2) -
                            mirror.slopes[0].value_or(0)));
  }
  long double value = 0;
  long double slope = 0;
  for (; x < 128; x += 1) {
    value -= 1 / x;
    slope += 1 / (x * x);
  }
  const long double u = 1 / (x * x);
  value +=
      std::log(x) - 0.5L / x - u * (1.0L / 12 - u * (1.0L / 120 - u / 252));
  slope += (1 + 0.5L / x + u * (1.0L / 6 - u * (1.0L / 30 - u / 42))) / x;
  return Chain(static_cast<double>(value), at, static_cast<double>(slope));
}

Dual Lgamma(const Arguments& a) {
  int sign = 0;
  return Chain(lgamma_r(a.x.value, &sign), a.x, Digamma(a.x).value);
}

// Newton's steps rise to it from 0, since erf is concave there.
Dual Erfinv(const Arguments& a) {
  const double size = std::abs(a.x.value);
  const auto slope = [](double y) {
    return std::exp(y * y) / (2 * std::numbers::inv_sqrtpi);
  };
  double y = size < 1 ? 0 : size == 1 ? HUGE_VAL : NAN;
  for (double last = -1; size < 1 && y > last;) {
    last = y;
    y += (size < 0.5 ? size - std::erf(y) : std::erfc(y) - (1 - size)) *
         slope(y);
  }
  return Chain(std::copysign(y, a.x.value), a.x, slope(y));
}

Dual Logit(const Arguments& a) {
  const double eps = a.attr("eps");
  if (eps > 0 && (a.x < eps || 1 - a.x < eps))
    return Chain(std::log(eps / (1 - eps)) * (a.x < eps ? 1 : -1), a.x, 0);
  const double x = a.x.value;
  return Chain(std::log(x) - std::log1p(-x), a.x,
               x < 0 || x > 1 ? NAN : 1 / (x * (1 - x)));
}

Dual Within(const Dual& x, double low, double high) {
  return x <= low ? low : x >= high ? high : x;
}

Dual Softplus(const Dual& x) {
  return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

References All() {
  using A = const Arguments&;
  const auto with = [](const char* op, Function value, Attrs attrs) {
    return Line{.op = op, .value = value, .attrs = std::move(attrs)};
  };
  const auto within = [](const char* op, Function value, Domain::Kind x) {
    return Line{.op = op, .value = value, .x = x};
  };
  const auto usually = [](double low, double high, Line line) {
    line.usual = {low, high};
    return line;
  };
  const Line lines[] = {
      {"sin", [](A a) { return sin(a.x); }},
      {"cos", [](A a) { return cos(a.x); }},
      {"tan",
       [](A a) {
         return Of(a.x, std::tan, std::pow(std::cos(a.x.value), -2));
       }},
      usually(-1, 1,
              {"asin",
               [](A a) { return Of(a.x, std::asin, OverCosine(a.x.value)); }}),
      usually(-1, 1,
              {"acos",
               [](A a) { return Of(a.x, std::acos, -OverCosine(a.x.value)); }}),
      {"atan",
       [](A a) {
         return Of(a.x, std::atan, std::pow(std::hypot(a.x.value, 1), -2));
       }},
      {"atan2", Atan2, BinaryExamples},
      {"sinh", [](A a) { return Of(a.x, std::sinh, std::cosh(a.x.value)); }},
      {"cosh", [](A a) { return Of(a.x, std::cosh, std::sinh(a.x.value)); }},
      {"asinh",
       [](A a) { return Of(a.x, std::asinh, 1 / std::hypot(a.x.value, 1)); }},
      usually(1, 4,
              within(
                  "acosh",
                  [](A a) {
                    return Of(
                        a.x, std::acosh,
                        static_cast<double>(1 / std::sqrt((a.x.value - 1.0L) *
                                                          (a.x.value + 1.0L))));
                  },
                  Domain::kNonNegative)),
      usually(-1, 1,
              {"atanh",
               [](A a) {
                 return Of(a.x, std::atanh,
                           1 / std::fma(-a.x.value, a.x.value, 1));
               }}),
      {"tanh_shrink", TanhShrink},
      within(
          "log2",
          [](A a) {
            return Of(a.x, std::log2, std::numbers::log2e / a.x.value);
          },
          Domain::kNonNegative),
      within(
          "log10",
          [](A a) {
            return Of(a.x, std::log10, std::numbers::log10e / a.x.value);
          },
          Domain::kNonNegative),
      within(
          "reciprocal", [](A a) { return 1 / a.x; }, Domain::kNonZero),
      {"lgamma", Lgamma},
      {"digamma", [](A a) { return Digamma(a.x); }},
      usually(-1, 1, {"erfinv", Erfinv}),
      usually(0, 1, with("logit", Logit, {{"eps", 0.125}})),
      with("elu",
           [](A a) { return a.x <= 0 ? a.attr("alpha") * expm1(a.x) : a.x; },
           {{"alpha", 0.5}}),
      with("celu",
           [](A a) {
             return a.x <= 0 ? a.attr("alpha") * expm1(a.x / a.attr("alpha"))
                             : a.x;
           },
           {{"alpha", 0.75}}),
      with("selu",
           [](A a) {
             return a.attr("scale") *
                    (a.x <= 0 ? a.attr("alpha") * expm1(a.x) : a.x);
           },
           {{"scale", 1.5}}),
      with("leaky_relu",
           [](A a) { return a.x >= 0 ? a.x : a.x * a.attr("negative_slope"); },
           {{"negative_slope", -0.5}}),
      with("thresholded_relu",
           [](A a) {
             return a.x <= a.attr("threshold") ? a.attr("value") : a.x;
           },
           {{"threshold", -0.5}, {"value", 3.0}}),
      {"relu6", [](A a) { return Within(a.x, 0, 6); }},
      with("hardtanh",
           [](A a) { return Within(a.x, a.attr("min"), a.attr("max")); },
           {{"min", -0.5}, {"max", 2.0}}),
      with("hardsigmoid",
           [](A a) {
             return Within(a.x * a.attr("slope") + a.attr("offset"), 0, 1);
           },
           {{"slope", -0.5}}),
      {"hardswish",
       [](A a) { return a.x <= -3 ? 0
                        : a.x < 3 ? a.x * (a.x + 3) / 6
                                  : a.x; }},
      with("hardshrink",
           [](A a) { return abs(a.x) < a.attr("threshold") ? 0 : a.x; },
           {{"threshold", 1.0}}),
      with("softshrink",
           [](A a) {
             const double gap = a.attr("threshold");
             return abs(a.x) <= gap ? 0 : a.x - std::copysign(gap, a.x.value);
           },
           {{"threshold", 1.0}}),
      {"softsign",
       [](A a) {
         const double sum = 1 + std::abs(a.x.value);
         return Chain(a.x.value / sum, a.x, std::pow(sum, -2));
       }},
      {"logsigmoid", [](A a) { return -Softplus(-a.x); }},
      {"mish", [](A a) { return a.x * tanh(Softplus(a.x)); }},
      with(
          "stanh",
          [](A a) { return a.attr("scale_b") * tanh(a.attr("scale_a") * a.x); },
          {{"scale_a", -2.0}}),
  };
  return Table(lines);
}

const BuiltInReferences kReferences(All());

}  // namespace
}  // namespace shardwise::functions_references
