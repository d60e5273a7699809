// Powers, rounding, division that rounds, and logic, an entry each.
#include <cmath>

#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::arithmetic_rules {
namespace {

// Integers are squared over and over. Their negative powers are cut toward 0.
Expr Power(Scope& s, Expr x, const Expr& given) {
  const Expr y = given.present() ? given : Cast(s.Scalar("y"), x.type());
  if (IsFloat(x.type())) return Pow(x, y);
  const Expr vanishes = y < 0 && Abs(x) != 1;
  Expr left = Select(y < 0, Remainder(y, 2), y);
  Expr power = Cast(Expr(1), x.type());
  for (int64_t most = s.Largest(left); most > 0; most /= 2) {
    power = Select(Remainder(left, 2), power * x, power);
    left = Quotient(left, 2);
    x = x * x;
  }
  return Select(vanishes, 0, power);
}

void CheckPower(Rule& r) {
  r.RequireHeld("y", r.dtype("x"));
  if (r.Has("y") == ScalarOf(r.attrs(), "y").has_value())
    r.Fail("give y once: as an input, or as an attribute");
}

struct Division {
  Expr quotient;
  Expr remainder;
};

// As Python's divmod. The remainder of floats is exact.
Division Divided(Scope& s, const Expr& x, const Expr& y) {
  if (!IsFloat(x.type())) {
    if (s.Largest(y == 0) > 0)
      s.Fail("y holds 0, and integers cannot be divided by 0");
    // The least integer over -1 would trap.
    const Expr safe = Select(y == -1 || y == 0, 1, y);
    const Expr rest = Remainder(x, safe);
    // x - rest may overflow, so the step goes toward 0.
    const Expr crosses = rest != 0 && (x < 0) != (y < 0);
    return {
        Select(y == -1, -x,
               Quotient(x - rest + Select(crosses, safe, 0), safe) - crosses),
        rest};
  }
  const Expr size = Remainder(Abs(x), Abs(y));
  const Expr cut = Select(x < 0, -size, size);
  const Expr crosses = cut != 0 && (x < 0) != (y < 0);
  const Expr nearly = (x - cut) / y - crosses;
  return {Floor(Select(y == 0, x / y,
                       Floor(nearly) + (nearly - Floor(nearly) > 0.5))),
          Select(crosses, cut + y, cut)};
}

Expr Ceil(const Expr& x) { return -Floor(-x); }
Expr Trunc(const Expr& x) { return Signed(x, Floor(Abs(x))); }

// Halves go to the even neighbour.
Expr Nearest(const Expr& x) {
  const Expr low = Floor(Abs(x));
  const Expr rest = Abs(x) - low;
  const Expr is_odd = Floor(low * 0.5) * 2 != low;
  return Signed(x, low + (rest > 0.5 || (rest == 0.5 && is_odd)));
}

Expr Round(Scope& s, const Expr& x) {
  const auto decimals = static_cast<double>(s.attr<int64_t>("decimals"));
  if (decimals == 0) return IsFloat(x.type()) ? Nearest(x) : x;
  const Expr unit = Given(std::pow(10, std::abs(decimals)));
  if (decimals < 0) return Nearest(x / unit) * unit;
  return Select(Abs(x * unit) == HUGE_VAL, Floor(x), Nearest(x * unit) / unit);
}

void CheckRounding(Rule& r) {
  if (r.Has("out_grad") && !IsFloat(r.dtype("x")))
    r.Fail("x is ", Name(r.dtype("x")), ", but only floats have a gradient");
}

void CheckDecimals(Rule& r) {
  CheckRounding(r);
  const auto decimals = r.attr<int64_t>("decimals");
  if (decimals < -20 || decimals > 20 ||
      (decimals != 0 && !IsFloat(r.dtype("x"))))
    r.Fail("decimals is ", decimals,
           ", but must be from -20 to 20, and 0 for integers");
}

Entry Rounding(const std::string& name, Expr (*whole)(const Expr&)) {
  return Pointwise(
             name, [whole](Expr x) { return IsFloat(x.type()) ? whole(x) : x; },
             Takes::kNumbers)
      .Check(CheckRounding)
      .Rising()
      .ATen(name + ".default")
      .Note("Numbers.");
}

Expr Sign(const Expr& x) {
  const Expr sign = (x > 0) - (x < 0);
  return IsFloat(x.type()) ? Select(IsNan(x), Floor(x), sign) : sign;
}

// As in Paddle, the quotient of floats is rounded before it is cut.
Expr TruncDivide(Scope& s, const Expr& x, const Expr& y) {
  if (IsFloat(x.type())) return Trunc(x / y);
  const auto [quotient, remainder] = Divided(s, x, y);
  return quotient + (remainder != 0 && (x < 0) != (y < 0));
}

using Test = Expr (*)(const Expr&, const Expr&);

Expr Differ(const Expr& x, const Expr& y) { return (x == 0) != (y == 0); }

// It swallows a term that is NaN, so of a partial max and min only the
// `opposite` of its own passes through.
Entry PastNan(const std::string& name, Test keeps_x, Reduce opposite) {
  const auto value = [=](Expr x, Expr y) {
    return Select(keeps_x(x, y) || IsNan(y), x, y);
  };
  return Pointwise(name, value, Takes::kNumbers)
      .RisingFor(opposite)
      .ATen(name + ".default")
      .Note("Numbers. A NaN loses to a number, and x wins a tie.");
}

Entry Logical(const std::string& name, Test test) {
  return Pointwise(name, test, Takes::kAll).Test().ATen(name + ".default");
}

// Bools go by `test`, since not every card has these for integers.
Entry Bitwise(const std::string& name, Test test, Test bits) {
  const auto value = [=](Scope& s, Expr x, Expr y) {
    return s.tensor(0).dtype == DType::kBool ? test(x, y) : bits(x, y);
  };
  return Pointwise(name, value, Takes::kIntegers)
      .Flat()
      .ATen(name + ".Tensor")
      .Note("Integers and bool.");
}

const Family kOps(
    "Elementwise ops",
    {
        Pointwise(
            "pow", Power, Takes::kNumbers,
            {{.name = "y", .type = AttrType::kScalar, .aliases = {"exponent"}}})
            .OptionalY()
            .Check(CheckPower)
            .Diverges()
            .ATen("pow.Tensor_Tensor pow.Tensor_Scalar")
            .Paddle("elementwise_pow pow")
            .Also("elementwise_pow")
            .Note("Numbers. y is an input or an attribute."),
        Pointwise(
            "floor_divide",
            [](Scope& s, Expr x, Expr y) { return Divided(s, x, y).quotient; },
            Takes::kNumbers)
            .Diverges()
            .ATen("floor_divide.default")
            .Note("Numbers. It rounds down, as in Python. An integer 0 in y is "
                  "an error."),
        Pointwise(
            "remainder",
            [](Scope& s, Expr x, Expr y) { return Divided(s, x, y).remainder; },
            Takes::kNumbers)
            .Slope([](Expr) { return Expr(1); })
            .Diverges()
            .ATen("remainder.Tensor")
            .Note("Numbers. It has y's sign. An integer 0 in y is an error."),
        Pointwise("trunc_divide", TruncDivide, Takes::kNumbers)
            .Diverges()
            .Note(
                "Numbers. It rounds toward 0. An integer 0 in y is an error."),
        Rounding("floor", expr::Floor),
        Rounding("ceil", Ceil),
        Rounding("trunc", Trunc),
        Pointwise("round", Round, Takes::kNumbers,
                  {{"decimals", AttrType::kInt, int64_t{0}}})
            .Check(CheckDecimals)
            .Rising()
            .ATen("round.default round.decimals")
            .Note("Numbers. Halves go to the even neighbour."),
        Pointwise("sign", Sign, Takes::kNumbers)
            .Rising()
            .ATen("sign.default")
            .Note("Numbers."),
        Pointwise(
            "heaviside",
            [](Expr x, Expr y) { return Select(x == 0, y, x > 0); },
            Takes::kNumbers)
            .ATen("heaviside.default")
            .Note("Numbers. y where x is 0, and else whether x is positive."),
        PastNan("fmax", expr::operator>=, Reduce::kMin),
        PastNan("fmin", expr::operator<=, Reduce::kMax),
        Logical("logical_and", expr::operator&&),
        Logical("logical_or", expr::operator||),
        Logical("logical_xor", Differ),
        Pointwise("logical_not", expr::operator!, Takes::kAll)
            .Test()
            .ATen("logical_not.default"),
        Bitwise("bitwise_and", expr::operator&&, expr::operator&),
        Bitwise("bitwise_or", expr::operator||, expr::operator|),
        Bitwise("bitwise_xor", Differ, expr::operator^),
        Pointwise(
            "bitwise_not",
            [](Scope& s, Expr x) {
              return s.tensor(0).dtype == DType::kBool ? !x : -1 - x;
            },
            Takes::kIntegers)
            .Flat()
            .ATen("bitwise_not.default")
            .Note("Integers and bool."),
    });

}  // namespace
}  // namespace shardwise::arithmetic_rules
