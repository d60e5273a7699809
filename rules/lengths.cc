// Norms of vectors, and logsumexp. Over a split dim they reduce one or two
// numbers for each result.
#include <cmath>

#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::lengths_rules {
namespace {

// The usual powers are exact, and cheaper.
Expr Raised(const Expr& x, double power) {
  if (power == 0.5) return Sqrt(x);
  return power == 1 ? x : power == 2 ? x * x : Pow(x, Given(power));
}

// In these, the first constant is the order.
const Kernel kPowers("powers", [](Scope& s, Expr x) {
  const double order = s.constant(0);
  if (std::isinf(order))
    return s.Fold(order > 0 ? Reduce::kMax : Reduce::kMin, Abs(x));
  return order == 0 ? x != 0 : Raised(Abs(x), order);
});
const Kernel kRoot("root", [](Scope& s, Expr total) {
  return Raised(total, 1 / s.constant(0));
});
const Kernel kLengthGrad("length_grad", [](Scope& s, Expr x, Expr length,
                                           Expr grad) {
  const double order = s.constant(0);
  const Expr sign = (x > 0) - (x < 0);
  if (order == 0) return Cast(Expr(0), x.type());
  if (std::isinf(order)) return grad * sign * (Abs(x) == length);
  if (order == 1) return grad * sign / (1 + s.Constant(1));
  return grad * Select(x == 0 && !IsNan(length), 0,
                       sign * Raised(Abs(x), order - 1) /
                           (Raised(length, order - 1) + s.Constant(1)));
});

// An extreme is found again for the gradient, as that of max is.
void Length(Rule& r, double order) {
  const auto [in, out, count] =
      Reducing(r, r.shape("x"), r.attr<bool>("asvector"));
  const Tensor x = r.Input("x", in);
  const Tensor grad = r.Input("out_grad", out);
  Tensor length = r.Input("out", out);
  r.RequireFloat(x);
  r.SameDType({x, length, grad});
  if (count == 0 && (order < 0 || std::isinf(order)))
    r.Fail("a reduced dim has size 0, so there is no result");
  if (r.attr<double>("epsilon") < 0)
    r.Fail("epsilon is ", r.attr<double>("epsilon"),
           ", but cannot be negative");
  // The norm of one element is its size, of which the other ranks add 0.
  if (count == 1 && !grad && order > 0 && !std::isinf(order)) order = 1;
  const std::array constants = {order, r.attr<double>("epsilon")};
  const bool is_plain = std::isinf(order) || order == 0 || order == 1;
  if (!grad || std::isinf(order)) {
    StageBuilder total =
        r.Stage(kPowers, {x}, is_plain && !grad ? "out" : "total", out);
    length = total.Constants(constants).Flops(2);
    if (std::isinf(order))
      total.ReducedBy(order > 0 ? Reduce::kMax : Reduce::kMin);
    if (!is_plain) {
      total.As(Accumulator(r.dtype("x")));
      r.Stage(kRoot, {length}, "out", out)
          .Constants(constants)
          .As(r.dtype("x"));
    }
  }
  if (!grad) return;
  r.Stage(kLengthGrad, {x, order == 0 || order == 1 ? Tensor() : length, grad},
          "x_grad", in)
      .Constants(constants)
      .Terms({{grad}})
      .Diverges();
}

double OrderOf(const Attrs& attrs) {
  return ScalarOf(attrs, "porder").value_or(Expr::NumberOf(2)).real;
}

Entry Norm(const char* name, std::vector<AttrDef> attrs) {
  const auto declare = [](Rule& r) { Length(r, OrderOf(r.attrs())); };
  return Entry(name, "x", "out", declare, std::move(attrs))
      .GradWith("", "x out out_grad", "x_grad", declare);
}

const Kernel kSquaresGrad("squares_grad",
                          [](Expr x, Expr grad) { return 2 * x * grad; });

void SquaredNorm(Rule& r) {
  const Dims dims = r.Factors("d", r.num_dims("x"));
  const Tensor x = r.Input("x", dims);
  const Tensor grad = r.Input("out_grad", Unsplit(1));
  r.RequireFloat(x);
  r.SameDType({x, grad});
  if (grad) {
    r.Stage(kSquaresGrad, {x, grad}, "x_grad", dims).Terms({{x, grad}});
    return;
  }
  const bool widens = IsHalf(r.dtype("x")) && r.attr<bool>(kFloat32Terms);
  StageBuilder total =
      r.Stage(kPowers, {x}, widens ? "total" : "out", Unsplit(1));
  total.Constants({2}).Flops(2);
  if (widens)
    r.Stage("sum", {total.As(DType::kFloat32)}, "out", Unsplit(1))
        .As(r.dtype("x"))
        .Flops(0);
}

// An infinite maximum would make NaN of itself.
Expr Shift(const Expr& max) { return Select(Abs(max) == HUGE_VAL, 0, max); }

const Kernel kShiftedExp("shifted_exp",
                         [](Expr x, Expr max) { return Exp(x - Shift(max)); });
const Kernel kLogSum("log_sum",
                     [](Expr sum, Expr max) { return Log(sum) + Shift(max); });
const Kernel kLogSumGrad("logsumexp_grad", [](Expr x, Expr out, Expr grad) {
  return grad * Exp(x - out);
});

void LogSumExp(Rule& r) {
  const auto [in, out, count] = Reducing(r, r.shape("x"));
  const Tensor x = r.Input("x", in);
  const Tensor saved = r.Input("out", out);
  const Tensor grad = r.Input("out_grad", out);
  r.RequireFloat(x);
  r.SameDType({x, saved, grad});
  if (grad) {
    r.Stage(kLogSumGrad, {x, saved, grad}, "x_grad", in)
        .Terms({{grad}})
        .Flops(2);
    return;
  }
  const Tensor max = r.Stage("max", {x}, "max", out).ReducedBy(Reduce::kMax);
  const Tensor sum = r.Stage(kShiftedExp, {x, max}, "sum_exp", out)
                         .As(Accumulator(r.dtype("x")))
                         .Flops(2);
  r.Stage(kLogSum, {sum, max}, "out", out).As(r.dtype("x"));
}

std::vector<AttrDef> NormAttrs() {
  std::vector<AttrDef> attrs =
      Reducing::AttrsWith({{.name = "porder",
                            .type = AttrType::kScalar,
                            .fallback = 2.0,
                            .aliases = {"p"}},
                           {"epsilon", AttrType::kFloat, 1e-12},
                           {.name = "asvector", .fallback = false}});
  attrs[0].fallback = std::vector<int64_t>{-1};
  return attrs;
}

const Family kOps(
    "Reductions",
    {
        Norm("p_norm", NormAttrs())
            .ATen("linalg_vector_norm.default")
            .Note("Floats. Orders 0 and 1 give P(sum), and the infinite ones "
                  "P(max) and P(min). Others reduce the sum of powers."),
        Norm("frobenius_norm", Reducing::AttrsWith())
            .Note("Floats. The sum of squares is reduced."),
        Entry("squared_l2_norm", "x", "out", SquaredNorm,
              {{.name = std::string(kFloat32Terms), .fallback = false}})
            .Grad("x out_grad", "x_grad", SquaredNorm)
            .Note("Floats. The sum of all squares, of shape [1]. P(sum)."),
        Entry("logsumexp", "x", "out", LogSumExp, Reducing::AttrsWith())
            .GradWith("", "x out out_grad", "x_grad", LogSumExp)
            .ATen("logsumexp.default")
            .Note("Floats. The maxima and the sums are reduced."),
    });

}  // namespace
}  // namespace shardwise::lengths_rules
