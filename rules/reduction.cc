// Reductions over any dims. Splitting a reduced dim makes the result partial.
#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::reduction_rules {
namespace {

Kernel Folding(Reduce reduce) {
  return {std::string(Name(reduce)),
          [reduce](Scope& s, Expr x) { return s.Fold(reduce, x); }};
}

const Kernel kFolds[] = {Folding(Reduce::kSum), Folding(Reduce::kMax),
                         Folding(Reduce::kMin), Folding(Reduce::kProd),
                         Folding(Reduce::kAny), Folding(Reduce::kAll)};

void RequireElements(Rule& r, int64_t count) {
  if (count == 0) r.Fail("a reduced dim has size 0, so there is no result");
}

// The stage that adds up x, and with kFloat32Terms another that rounds the
// total.
StageBuilder Total(Rule& r, absl::string_view kernel, Tensor x,
                   const Dims& out) {
  const DType dtype = r.dtype("x");
  const bool widens = IsHalf(dtype) && r.attr<bool>(kFloat32Terms);
  StageBuilder total = r.Stage(kernel, {x}, widens ? "total" : "out", out);
  total.Terms({{x}});
  if (widens) {
    r.Stage("sum", {total.As(DType::kFloat32)}, "out", out).As(dtype).Flops(0);
  }
  return total;
}

void Sum(Rule& r) {
  const auto [in, out, count] = Reducing(r, r.shape("x"));
  const Tensor x = r.Input("x", in);
  r.RequireNumber(x);
  Total(r, "sum", x, out);
}

void SumGrad(Rule& r) {
  const auto [in, out, count] = Reducing(r, r.ShapeAttr("x_shape"));
  const Tensor grad = r.Input("out_grad", out);
  r.RequireNumber(grad);
  r.Stage("copy", {grad}, "x_grad", in).Terms({{grad}}).Moves();
}

// Each rank divides by the global count, so uneven shards still add up.
void Average(Rule& r, Tensor x, StageBuilder scaled, int64_t count) {
  r.RequireFloat(x);
  RequireElements(r, count);
  scaled.Constants({1 / static_cast<double>(count), 0});
}

void Mean(Rule& r) {
  const auto [in, out, count] = Reducing(r, r.shape("x"));
  const Tensor x = r.Input("x", in);
  Average(r, x, Total(r, "scale", x, out), count);
}

void MeanGrad(Rule& r) {
  const auto [in, out, count] = Reducing(r, r.ShapeAttr("x_shape"));
  const Tensor grad = r.Input("out_grad", out);
  Average(r, grad, r.Stage("scale", {grad}, "x_grad", in).Terms({{grad}}),
          count);
}

// max, min, prod, any or all. A partial of the same kind passes through.
void Fold(Rule& r) {
  const Reduce reduce = ParseReduce(r.op()).value_or(Reduce::kSum);
  const auto [in, out, count] = Reducing(r, r.shape("x"));
  const Tensor x = r.Input("x", in);
  const bool logical = reduce == Reduce::kAny || reduce == Reduce::kAll;
  if (!logical) r.RequireNumber(x);
  if (!logical && reduce != Reduce::kProd) RequireElements(r, count);
  StageBuilder stage = r.Stage(r.op(), {x}, "out", out).ReducedBy(reduce);
  if (logical) stage.As(DType::kBool);
  if (!logical || r.dtype("x") == DType::kBool) stage.Terms({{x}}).Moves();
}

// It multiplies by 0 rather than select it, so that NaN passes on.
const Kernel kExtremeGrad("extreme_grad",
                          [](Expr x, Expr extreme, Expr ties, Expr grad) {
                            return grad / ties * (x == extreme);
                          });

// Elements that tie for the extreme share its gradient equally. It is found
// again, since one rounding of x or of `out` on the way here would leave no
// element equal to it.
void ExtremeGrad(Rule& r) {
  const auto [in, out, count] = Reducing(r, r.shape("x"));
  const Tensor x = r.Input("x", in);
  Tensor extreme = r.Input("out", out);
  const Tensor grad = r.Input("out_grad", out);
  r.RequireFloat(x);
  r.SameDType({x, extreme, grad});
  if (!extreme || !r.attr<bool>("trust_out")) {
    const Reduce reduce = r.op() == "max_grad" ? Reduce::kMax : Reduce::kMin;
    extreme = r.Stage(Name(reduce), {x}, "extreme", out).ReducedBy(reduce);
  }
  const Tensor ties =
      r.Stage("equal", {x, extreme}, "ties", out).As(Accumulator(r.dtype("x")));
  r.Stage(kExtremeGrad, {x, extreme, ties, grad}, "x_grad", in).Terms({{grad}});
}

void ExtremeGradient(const OpCall& /*call*/, Gradient& gradient) {
  gradient.unread = {"out"};
}

const Kernel kProdNonzero("prod_nonzero", [](Scope& s, Expr x) {
  return s.Fold(Reduce::kProd, Select(x, x, 1));
});
const Kernel kProdGrad("prod_grad",
                       [](Expr x, Expr product, Expr zeros, Expr grad) {
                         return grad * ProductSlope(x, product, zeros);
                       });

// Dividing the product by x would fail where x is 0.
void ProdGrad(Rule& r) {
  const auto [in, out, count] = Reducing(r, r.shape("x"));
  const Tensor x = r.Input("x", in);
  const Tensor grad = r.Input("out_grad", out);
  r.RequireFloat(x);
  r.SameDType({x, grad});
  const DType statistic = Accumulator(r.dtype("x"));
  const Tensor zeros = r.Stage("equal", {x}, "zeros", out).As(statistic);
  const Tensor product = r.Stage(kProdNonzero, {x}, "product", out)
                             .ReducedBy(Reduce::kProd)
                             .As(statistic);
  r.Stage(kProdGrad, {x, product, zeros, grad}, "x_grad", in).Terms({{grad}});
}

// Row-major over the reduced dims. A NaN counts as the extreme.
const Kernel kFirstIndex("first_index", [](Scope& s, Expr x, Expr max) {
  Labels reduced;
  for (const Label& label : s.labels(0)) {
    if ((label.set() & s.kept()) == 0) reduced.push_back(label);
  }
  const Expr found = x == max || IsNan(x);
  return s.Fold(
      Reduce::kMin,
      Select(found, Cast(s.Position(reduced), s.tensor(Scope::kResult).dtype),
             Identity(Reduce::kMin)));
});

void PlaceOfExtreme(Rule& r) {
  const Reduce reduce = r.op() == "argmax" ? Reduce::kMax : Reduce::kMin;
  const auto [in, out, count] = Reducing(r, r.shape("x"));
  const Tensor x = r.Input("x", in);
  r.RequireNumber(x);
  RequireElements(r, count);
  const Tensor extreme =
      r.Stage(Name(reduce), {x}, Name(reduce), out).ReducedBy(reduce);
  r.Stage(kFirstIndex, {x, extreme}, "out", out)
      .ReducedBy(Reduce::kMin)
      .As(r.IndexDType(count));
}

const std::vector<AttrDef> kAttrs = Reducing::AttrsWith();
const std::vector<AttrDef> kWithShape = Reducing::AttrsWith({InputShape("x")});
const std::vector<AttrDef> kSumAttrs = Reducing::AttrsWith(
    {{.name = std::string(kFloat32Terms), .fallback = false}});

Entry Extreme(const char* name) {
  const AttrDef trust{
      .name = "trust_out", .fallback = false, .in_older_plans = true};
  return Entry(name, "x", "out", Fold, kAttrs)
      .Grad("x out? out_grad", "x_grad", ExtremeGrad,
            Reducing::AttrsWith({trust}))
      .Wired(ExtremeGradient);
}

const Family kOps(
    "Reductions",
    {
        Entry("sum", "x", "out", Sum, kSumAttrs)
            .Grad("out_grad", "x_grad", SumGrad, kWithShape)
            .ATen("sum.dim_IntList sum.default")
            .Note("Numbers. P(sum)."),
        Entry("mean", "x", "out", Mean, kSumAttrs)
            .Grad("out_grad", "x_grad", MeanGrad, kWithShape)
            .ATen("mean.dim mean.default")
            .Also("mean_all")
            .Note("Floats. P(sum): each rank divides by the global count."),
        SumOf("nansum", [](Expr x) { return Select(IsNan(x), 0, x); })
            .ATen("nansum.default")
            .Note("Floats. P(sum)."),
        Extreme("max")
            .ATen("amax.default max.default")
            .Paddle("max amax")
            .Also("amax")
            .Note("Numbers. P(max)."),
        Extreme("min")
            .ATen("amin.default min.default")
            .Paddle("min amin")
            .Also("amin")
            .Note("Numbers. P(min)."),
        Entry("prod", "x", "out", Fold, kAttrs)
            .GradWith("", "x out_grad", "x_grad", ProdGrad)
            .ATen("prod.dim_int prod.default")
            .Note("Numbers. P(prod)."),
        Entry("any", "x", "out", Fold, kAttrs)
            .ATen("any.dim any.dims any.default")
            .Note("Gives bool. P(any)."),
        Entry("all", "x", "out", Fold, kAttrs)
            .ATen("all.dim all.dims all.default")
            .Note("Gives bool. P(all)."),
        Entry("argmin", "x", "out", PlaceOfExtreme,
              Reducing::AttrsWith({{"dtype", AttrType::kDType, "int64"}}))
            .ATen("argmin.default")
            .Note("Numbers. The minima are reduced, and the index is P(min)."),
        Entry("argmax", "x", "out", PlaceOfExtreme, kAttrs)
            .ATen("argmax.default")
            .Note("Numbers. Gives int64. The maxima are reduced, and the index "
                  "is P(min)."),
    });

}  // namespace
}  // namespace shardwise::reduction_rules
