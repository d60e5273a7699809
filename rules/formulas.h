// Expressions that several files of rules use.
#ifndef SHARDWISE_RULES_FORMULAS_H_
#define SHARDWISE_RULES_FORMULAS_H_

#include <numbers>

#include "shardwise/rule/expr.h"

namespace shardwise {

// Highest power first.
template <typename Powers>
Expr Polynomial(const Expr& x, const Powers& powers) {
  Expr sum;
  for (const double power : powers)
    sum = sum.present() ? sum * x + power : Expr(power);
  return sum;
}

// One number for float64, and the other for float32.
inline int ByWidth(const Expr& x, int wide, int narrow) {
  return x.type() == DType::kFloat64 ? wide : narrow;
}

// A distribution's function and its density. Past 64 both are constant.
struct Bell {
  Expr phi;
  Expr slope;
};

inline constexpr double kInvSqrtTwoPi =
    std::numbers::inv_sqrtpi / std::numbers::sqrt2;

// The standard normal one, from exp alone: the XPU has no erf.
Bell Normal(const Expr& x);
Expr Erf(const Expr& x);
Expr Expm1(const Expr& x);

// `size` with the sign of x, for an odd function.
inline Expr Signed(const Expr& x, const Expr& size) {
  return Select(x < 0, -size, size);
}

inline Expr Sigmoid(const Expr& x) { return 1 / (1 + Exp(-x)); }

// Unlike s (1 - s), it does not cancel for large x.
inline Expr SigmoidSlope(const Expr& x) {
  const Expr decay = Exp(-Abs(x));
  const Expr sum = 1 + decay;
  return decay / (sum * sum);
}

inline Expr SiluSlope(const Expr& x) {
  return Sigmoid(x) + x * SigmoidSlope(x);
}

inline Expr IsNan(const Expr& x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

// The slope in x of a product that has `zeros` zeros, and whose other terms
// make `nonzero`. It multiplies by 0 rather than select it, so NaN passes on.
inline Expr ProductSlope(const Expr& x, const Expr& nonzero,
                         const Expr& zeros) {
  return Select(x, nonzero / x, nonzero) * (zeros == !x);
}

}  // namespace shardwise

#endif  // SHARDWISE_RULES_FORMULAS_H_
