// Circular and hyperbolic functions and their inverses, an entry each.
#include <cmath>
#include <numbers>

#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::trigonometry_rules {
namespace {

using std::numbers::pi;

// Past this, x^2 + 1 is x^2 in any dtype.
constexpr double kHuge = 0x1p28;

// From 0 to 1. The angle is halved twice, which leaves a short series.
Expr SmallAtan(Expr t) {
  for (int i = 0; i < 2; ++i) t = t / (1 + Sqrt(1 + t * t));
  std::vector<double> powers;
  for (int n = ByWidth(t, 12, 6); n-- > 0;)
    powers.push_back((n % 2 == 0 ? 4.0 : -4.0) / (2 * n + 1));
  return t * Polynomial(t * t, powers);
}

// That of the point (x, y), neither being negative.
Expr Angle(const Expr& y, const Expr& x) {
  const Expr small = SmallAtan(Select(x == y, x != 0, Min(x, y) / Max(x, y)));
  return Select(x < y, pi / 2 - small, small);
}

// -0 counts.
Expr IsNegative(const Expr& x) { return x < 0 || 1 / x < 0; }

Expr Atan2(const Expr& y, const Expr& x) {
  const Expr angle = Angle(Abs(y), Abs(x));
  const Expr upper = Select(IsNegative(x), pi - angle, angle);
  return Select(IsNegative(y), -upper, upper);
}

// a / (a^2 + b^2), with no square that could overflow.
Expr OverSquares(const Expr& a, const Expr& b) {
  const Expr most = Max(Abs(a), Abs(b));
  const auto share = [&](const Expr& x) {
    return Select(Abs(x) == most, Signed(x, Cast(Expr(1), x.type())), x / most);
  };
  const Expr first = share(a);
  const Expr second = share(b);
  return Select(most == 0, 0, first / (first * first + second * second) / most);
}

// That of the angle whose sine is x.
Expr Cosine(const Expr& x) { return Sqrt((1 - x) * (1 + x)); }

Expr Acos(const Expr& x) {
  const Expr angle = Angle(Cosine(x), Abs(x));
  return Select(x < 0, pi - angle, angle);
}

// (e^|x| + sign e^-|x|) / 2, which is finite a little longer than e^|x|.
Expr Hyperbolic(const Expr& x, double sign) {
  const Expr root = Exp(Abs(x) * 0.5);
  return root * 0.5 * root + sign * 0.5 / root / root;
}

Expr Cosh(const Expr& x) { return Hyperbolic(x, 1); }

// The sum of weight(n) x^(2n + 1) / (2n + 1)!, for x from -1 to 1.
Expr OddSeries(const Expr& x, double (*weight)(int n)) {
  std::vector<double> powers;
  double factor = 1;
  for (int n = 0; n < ByWidth(x, 10, 6); ++n) {
    powers.insert(powers.begin(), weight(n) * factor);
    factor /= (2 * n + 2) * (2 * n + 3);
  }
  return x * Polynomial(x * x, powers);
}

Expr Sinh(const Expr& x) {
  return Select(Abs(x) < 1, OddSeries(x, [](int) { return 1.0; }),
                Signed(x, Hyperbolic(x, -1)));
}

// Near 0 it is (x cosh x - sinh x) / cosh x, whose series does not cancel.
Expr TanhShrink(const Expr& x) {
  return Select(Abs(x) < 1,
                OddSeries(x, [](int n) { return 2.0 * n; }) / Cosh(x),
                x - Tanh(x));
}

Expr Hypotenuse(const Expr& x) {
  return Select(Abs(x) > kHuge, Abs(x), Sqrt(1 + x * x));
}

// log(1 + above), which for a huge x is log 2x.
Expr LogOfSum(const Expr& x, const Expr& above) {
  return Select(x > kHuge, Log(x) + std::numbers::ln2, Log1p(above));
}

Expr Asinh(const Expr& x) {
  const Expr a = Abs(x);
  return Signed(x, LogOfSum(a, a + a * a / (1 + Hypotenuse(a))));
}

Expr Leg(const Expr& x) { return Sqrt(x - 1) * Sqrt(x + 1); }

const Family kOps(
    "Elementwise ops",
    {
        Pointwise("sin", expr::Sin).ATen("sin.default"),
        Pointwise("cos", expr::Cos).ATen("cos.default"),
        Pointwise("tan", [](Expr x) { return Sin(x) / Cos(x); })
            .Slope([](Expr x) {
              const Expr cosine = Cos(x);
              return 1 / (cosine * cosine);
            })
            .Diverges()
            .ATen("tan.default"),
        Pointwise("asin",
                  [](Expr x) { return Signed(x, Angle(Abs(x), Cosine(x))); })
            .Slope([](Expr x) { return 1 / Cosine(x); })
            .Diverges()
            .ATen("asin.default"),
        Pointwise("acos", Acos)
            .Slope([](Expr x) { return -1 / Cosine(x); })
            .Diverges()
            .ATen("acos.default"),
        Pointwise("atan", [](Expr x) { return Signed(x, Angle(Abs(x), 1)); })
            .Slope([](Expr x) { return 1 / (1 + x * x); })
            .Rising()
            .ATen("atan.default"),
        Pointwise("atan2", Atan2)
            .Slope([](Expr x, Expr y) { return OverSquares(y, x); },
                   [](Expr x, Expr y) { return -OverSquares(x, y); })
            .SlopeDiverges()
            .ATen("atan2.default")
            .Note(
                "The angle of the point (y, x). At (0, 0) the gradient is 0."),
        Pointwise("sinh", Sinh)
            .Slope(Cosh)
            .Rising()
            .Diverges()
            .ATen("sinh.default"),
        Pointwise("cosh", Cosh).Slope(Sinh).Diverges().ATen("cosh.default"),
        Pointwise("asinh", Asinh)
            .Slope([](Expr x) { return 1 / Hypotenuse(x); })
            .Rising()
            .ATen("asinh.default"),
        Pointwise("acosh", [](Expr x) { return LogOfSum(x, x - 1 + Leg(x)); })
            .Slope([](Expr x) { return 1 / Leg(x); })
            .Diverges()
            .ATen("acosh.default"),
        Pointwise("atanh",
                  [](Expr x) {
                    return Signed(x, 0.5 * Log1p(2 * Abs(x) / (1 - Abs(x))));
                  })
            .Slope([](Expr x) { return 1 / ((1 - x) * (1 + x)); })
            .Diverges()
            .ATen("atanh.default"),
        Pointwise("tanh_shrink", TanhShrink).Slope([](Expr x) {
          return Tanh(x) * Tanh(x);
        }),
    });

}  // namespace
}  // namespace shardwise::trigonometry_rules
