// Dual numbers: a value with its slopes in two variables. A reference gives an
// op's value alone, and these give its gradient.
#ifndef SHARDWISE_VERIFY_REFERENCES_DUAL_H_
#define SHARDWISE_VERIFY_REFERENCES_DUAL_H_

#include <array>
#include <cmath>
#include <compare>
#include <numbers>
#include <optional>

namespace shardwise::dual {

struct Dual {
  // None for a variable that it does not depend on, which then gets no
  // gradient, not even a NaN.
  using Slope = std::optional<double>;

  Dual(double constant = 0) : value(constant) {}  // NOLINT(*-explicit-*)
  Dual(double at, Slope x, Slope y) : value(at), slopes{x, y} {}

  friend bool operator==(const Dual& a, const Dual& b) {
    return a.value == b.value;
  }
  friend auto operator<=>(const Dual& a, const Dual& b) {
    return a.value <=> b.value;
  }

  double value;
  std::array<Slope, 2> slopes;
};

// A function of `a` and `b`, by its value and its slopes in them.
inline Dual Chain(double value, const Dual& a, double in_a, const Dual& b = {},
                  double in_b = 0) {
  Dual result(value);
  for (int i = 0; i < 2; ++i) {
    if (a.slopes[i]) result.slopes[i] = *a.slopes[i] * in_a;
    if (b.slopes[i])
      result.slopes[i] = result.slopes[i].value_or(0) + *b.slopes[i] * in_b;
  }
  return result;
}

inline Dual operator+(Dual a, Dual b) {
  return Chain(a.value + b.value, a, 1, b, 1);
}
inline Dual operator-(Dual a, Dual b) {
  return Chain(a.value - b.value, a, 1, b, -1);
}
inline Dual operator-(Dual a) { return Chain(-a.value, a, -1); }
inline Dual operator*(Dual a, Dual b) {
  return Chain(a.value * b.value, a, b.value, b, a.value);
}
inline Dual operator/(Dual a, Dual b) {
  const double quotient = a.value / b.value;
  return Chain(quotient, a, 1 / b.value, b, -quotient / b.value);
}

inline Dual exp(Dual x) {
  return Chain(std::exp(x.value), x, std::exp(x.value));
}
inline Dual expm1(Dual x) {
  return Chain(std::expm1(x.value), x, std::exp(x.value));
}
inline Dual log(Dual x) { return Chain(std::log(x.value), x, 1 / x.value); }
inline Dual log1p(Dual x) {
  return Chain(std::log1p(x.value), x, 1 / (1 + x.value));
}
inline Dual sin(Dual x) {
  return Chain(std::sin(x.value), x, std::cos(x.value));
}
inline Dual cos(Dual x) {
  return Chain(std::cos(x.value), x, -std::sin(x.value));
}
inline Dual tanh(Dual x) {
  return Chain(std::tanh(x.value), x, std::pow(std::cosh(x.value), -2));
}
inline Dual erf(Dual x) {
  return Chain(std::erf(x.value), x,
               2 * std::numbers::inv_sqrtpi * std::exp(-x.value * x.value));
}
inline Dual abs(Dual x) {
  return Chain(std::abs(x.value), x, x > 0 ? 1 : x < 0 ? -1 : 0);
}
// As in PyTorch, the slopes are 0 where a factor of theirs is.
inline Dual pow(Dual x, Dual y) {
  const double power = std::pow(x.value, y.value);
  return Chain(power, x, y == 0 ? 0 : y.value * std::pow(x.value, y.value - 1),
               y, x == 0 && y >= 0 ? 0 : power * std::log(x.value));
}
// A tie shares the slope, and NaN passes on.
inline Dual max(Dual a, Dual b) {
  if (a == b) return Chain(a.value, a, 0.5, b, 0.5);
  return a > b ? a : b > a ? b : a + b;
}
inline Dual min(Dual a, Dual b) { return -max(-a, -b); }

}  // namespace shardwise::dual

#endif  // SHARDWISE_VERIFY_REFERENCES_DUAL_H_
