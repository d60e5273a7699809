// The gamma function's kin, and the inverses of two distributions.
#include <cmath>
#include <numbers>

#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::special_rules {
namespace {

using std::numbers::pi;

// B(2), B(4) and so on.
constexpr std::array kBernoulli = {1.0 / 6,   -1.0 / 30,    1.0 / 42,
                                   -1.0 / 30, 5.0 / 66,     -691.0 / 2730,
                                   7.0 / 6,   -3617.0 / 510};

// Stirling's series is exact to the last digit from here on.
int Shift(const Expr& x) { return ByWidth(x, 10, 5); }

// The sum of B(n) weight(n) / z^(n - 2), over even n from 2.
Expr Stirling(const Expr& z, double (*weight)(double n)) {
  std::vector<double> powers;
  for (int k = ByWidth(z, 8, 4); k-- > 0;)
    powers.push_back(kBernoulli[k] * weight(2.0 * k + 2));
  return Polynomial(1 / (z * z), powers);
}

// Below 1/2, each function follows from its value at 1 - x.
struct Reflection {
  explicit Reflection(const Expr& x)
      : applies(x < 0.5), at(Select(applies, 1 - x, x)) {
    const Expr fraction = Abs(x) - Floor(Abs(x));
    const Expr angle = Min(fraction, 1 - fraction) * pi;
    sine = Sin(angle);
    cotangent = Signed(x, Signed(0.5 - fraction, Cos(angle) / sine));
  }

  Expr applies;
  Expr at;
  Expr sine;  // Of pi x, without its sign.
  Expr cotangent;
};

// lgamma(2 + z), for z from -3/4 to 1/2.
Expr NearTwo(const Expr& z) {
  static const auto* const powers = [] {
    auto* made = new std::vector<double>;
    for (int k = 40; k > 1; --k)
      made->push_back((std::riemann_zeta(k) - 1) / (k % 2 == 0 ? k : -k));
    made->push_back(1 - std::numbers::egamma);
    return made;
  }();
  return z *
         Polynomial(z, absl::MakeConstSpan(*powers).last(ByWidth(z, 40, 18)));
}

// A small argument is measured from 1 or 2, so that nothing cancels at those
// zeros or at the minimum between them.
Expr Lgamma(const Expr& x) {
  const Reflection mirror(x);
  const Expr y = mirror.at;
  const auto tail = [](const Expr& z) {
    return Stirling(z, [](double n) { return 1 / (n * (n - 1)); }) / z;
  };
  const double base = Shift(x) + 1;
  const Expr whole = Select(y < 1.25, 1, Max(Floor(y + 0.5), 2));
  const Expr z = y - whole;
  Expr product;
  for (int k = 2; k < base; ++k)
    product = product * Select(whole > k, z + k, 1);
  const Expr near = NearTwo(z) + Select(y < 1.25, -Log1p(z), Log(product));
  const Expr far =
      (y - 0.5) * (Log(y) - 1) + (std::log(2 * pi) - 1) / 2 + tail(y);
  const Expr direct = Select(y < base, near, far);
  return Select(Abs(x) == HUGE_VAL, HUGE_VAL,
                Select(mirror.applies, Log(pi / mirror.sine) - direct, direct));
}

Expr Digamma(const Expr& x) {
  const Reflection mirror(x);
  const Expr z = mirror.at + Shift(x);
  Expr below = (0.5 + Stirling(z, [](double n) { return 1 / n; }) / z) / z;
  for (int k = Shift(x); k-- > 0;) below = below + 1 / (mirror.at + k);
  const Expr direct = Log(z) - below;
  const Expr pole = Select(x == 0, -1 / x, Log(-Abs(x)));
  return Select(mirror.applies,
                Select(mirror.sine == 0, pole, direct - pi * mirror.cotangent),
                direct);
}

Expr Trigamma(const Expr& x) {
  const Reflection mirror(x);
  const Expr z = mirror.at + Shift(x);
  Expr direct =
      (1 + (0.5 + Stirling(z, [](double) { return 1.0; }) / z) / z) / z;
  for (int k = Shift(x); k-- > 0;) {
    const Expr term = 1 / (mirror.at + k);
    direct = direct + term * term;
  }
  const Expr steep = pi / mirror.sine;
  return Select(mirror.applies, steep * steep - direct, direct);
}

Expr ErfinvSlope(const Expr& y) {
  return Exp(y * y) * (0.5 / std::numbers::inv_sqrtpi);
}

// Winitzki's estimate has three digits, and each of Halley's steps triples
// them.
Expr Erfinv(const Expr& x) {
  constexpr double kShape = 0.147;
  const Expr a = Abs(x);
  const Expr depth = -Log((1 - a) * (1 + a));
  const Expr middle = 2 / (pi * kShape) - depth / 2;
  const Expr guess = Sqrt(Sqrt(middle * middle + depth / kShape) - middle);
  Expr y = Select(a < 0.1, a * (0.5 / std::numbers::inv_sqrtpi), guess);
  for (int i = 0; i < ByWidth(x, 3, 2); ++i) {
    const Expr gap = Select(a < 0.5, Erf(y) - a,
                            1 - a - 2 * Normal(y * -std::numbers::sqrt2).phi);
    const Expr step = gap * ErfinvSlope(y);
    y = y - step / (1 + y * step);
  }
  return Signed(x, Select(a == 1, HUGE_VAL, y));
}

// `inside` where x lies from eps to 1 - eps, `low` below and `high` above.
Expr Between(Scope& s, const Expr& x, const Expr& inside, double low,
             double high) {
  const auto eps = s.attr<double>("eps");
  if (eps == 0) return inside;
  return Select(x < Given(eps), Given(low),
                Select(1 - x < Given(eps), Given(high), inside));
}

Expr Logit(Scope& s, const Expr& x) {
  const auto eps = s.attr<double>("eps");
  const double least = std::log(eps / (1 - eps));
  return Between(s, x, Log(x / (1 - x)), least, -least);
}

const Family kOps(
    "Elementwise ops",
    {
        Pointwise("lgamma", Lgamma)
            .Slope(Digamma)
            .Diverges()
            .ATen("lgamma.default"),
        Pointwise("digamma", Digamma)
            .Slope(Trigamma)
            .Diverges()
            .ATen("digamma.default"),
        Pointwise("erfinv", Erfinv)
            .Slope([](Expr x) { return ErfinvSlope(Erfinv(x)); })
            .Diverges()
            .ATen("erfinv.default"),
        Pointwise("logit", Logit, Takes::kFloats, {{"eps", AttrType::kFloat}})
            .Slope([](Scope& s, Expr x) {
              return Between(
                  s, x,
                  Select(x < 0 || x > 1, Sqrt(x * (1 - x)), 1 / (x * (1 - x))),
                  0, 0);
            })
            .Check([](Rule& r) {
              if (const auto eps = r.attr<double>("eps"); eps < 0 || eps > 0.5)
                r.Fail("eps is ", eps, ", but must be from 0 to 0.5");
            })
            .Diverges()
            .ATen("logit.default")
            .Note(
                "With `eps`, x is first clipped to lie that far from 0 and 1."),
    });

const Refusal kConj("conj",
                    "it needs complex numbers; of a real tensor it is assign");

}  // namespace
}  // namespace shardwise::special_rules
