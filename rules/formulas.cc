#include "rules/formulas.h"

#include <vector>

#include "shardwise/rule/normal_tail.h"

namespace shardwise {

Bell Normal(const Expr& x) {
  const Expr a = Min(Abs(x), 64);
  const Expr scale = 1 / (a + 4);
  const Expr u = (a - 4) * scale;
  const Expr bell = Exp(a * a * -0.5);
  const Expr tail =
      bell * scale *
      (x.type() == DType::kFloat64 ? Polynomial(u, kNormalTail64)
                                   : Polynomial(u, kNormalTail32));
  return {Select(x < 0, tail, 1 - tail), bell * kInvSqrtTwoPi};
}

// Near 0 the distribution's function would cancel, so there it is a series.
Expr Erf(const Expr& x) {
  std::vector<double> powers;
  double factor = 2 * std::numbers::inv_sqrtpi;
  for (int n = 0; n < ByWidth(x, 13, 7); factor /= -++n)
    powers.insert(powers.begin(), factor / (2 * n + 1));
  return Select(Abs(x) < 0.5, x * Polynomial(x * x, powers),
                2 * Normal(x * std::numbers::sqrt2).phi - 1);
}

// Near 0 the difference would cancel, so there it is a series.
Expr Expm1(const Expr& x) {
  std::vector<double> powers;
  double factor = 1;
  for (int n = 1; n < ByWidth(x, 16, 9); factor /= ++n)
    powers.insert(powers.begin(), factor);
  return Select(Abs(x) < 0.5, x * Polynomial(x, powers), Exp(x) - 1);
}

}  // namespace shardwise
