// Running sums and sorts along one dim. Where that is split, each rank first
// sums up its own part, and only those summaries move.
#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::scan_rules {
namespace {

// Counts from 0 over what this rank holds of `labels`, of which only the first
// may be split.
Expr Place(Scope& s, absl::Span<const Label> labels) {
  if (labels.empty()) return 0;
  return s.Position(labels) -
         Given(labels[0].held.start * NumHeld(labels.subspan(1)));
}

// The constants are the dim, or -1 for all, and the direction. Each round
// doubles how many elements each sum has, so errors grow as log n.
const Kernel kCumsum("cumsum", [](Scope& s, Expr x, Expr totals) {
  const auto dim = static_cast<int64_t>(s.constant(0));
  const auto direction = static_cast<int64_t>(s.constant(1));
  const Labels along = dim < 0 ? s.labels(0) : Labels{s.label(0, dim)};
  const int64_t count = NumHeld(along);
  for (int64_t gap = 1; gap < count; gap *= 2) {
    x = s.Along(x, along);
    const Expr from = Place(s, along) - Given(gap * direction);
    const Expr within = from >= 0 && from < Given(count);
    x = x + Select(within, s.At(x, along, Select(within, from, 0)), 0);
  }
  if (!totals.present()) return x;
  const Label parts = s.label(1, std::max<int64_t>(dim, 0));
  const Expr earlier =
      (s.Position({parts}) - Given(s.part())) * Given(direction) < 0;
  return x + s.Fold(Reduce::kSum, Select(earlier, totals, 0), parts.set());
});

void Cumsum(Rule& r) {
  const bool forward = r.Has("x");
  const Shape shape = forward ? r.shape("x") : r.ShapeAttr("x_shape");
  const int num_dims = static_cast<int>(shape.size());
  const auto* axis = FindAttr<int64_t>(r.attrs(), "axis");
  const int dim =
      axis != nullptr ? r.Axis("axis", *axis, std::max(num_dims, 1)) : 0;
  const bool flattens = axis == nullptr && num_dims != 1;
  Dims dims;
  for (int d = 0; d < num_dims; ++d) {
    const std::string name = absl::StrCat("d", d);
    dims = dims + (flattens && d > 0 ? r.WholeFactor(name, shape[d])
                                     : r.Factor(name, shape[d]));
  }
  const Dims out = !flattens ? dims : dims.empty() ? Unsplit(1) : Merged(dims);
  Tensor x = forward ? r.Input("x", dims) : r.Input("out_grad", out);
  const DType from = r.dtype(forward ? "x" : "out_grad");
  const DType dtype = ParseDType(r.attr<std::string>("dtype")).value_or(from);
  if (dtype == DType::kBool)
    r.Fail("cannot add up bool; give a dtype such as int64");
  if (forward && dtype != from)
    x = r.Stage("copy", {x}, "cast", dims).As(dtype);
  if (!forward && flattens)
    x = r.Stage("reshape", {x}, "shaped", dims).Terms({{x}}).Views();
  Tensor totals;
  if (num_dims > 0) {
    totals = r.Stage("sum", {x}, "totals", flattens ? Dims{dims[0]} : dims)
                 .ForEachPart({dims[dim]}, 1)
                 .OnlyIfSplit()
                 .As(Accumulator(forward ? dtype : from))
                 .Terms({{x}});
  }
  const Tensor sums = r.Stage(kCumsum, {x, totals},
                              !forward   ? "x_grad"
                              : flattens ? "sums"
                                         : "out",
                              dims)
                          .Constants({flattens || num_dims == 0 ? -1.0 : dim,
                                      forward ? 1.0 : -1.0})
                          .As(dtype)
                          .Terms({{x}, {totals}});
  if (forward && flattens)
    r.Stage("reshape", {sums}, "out", out).Terms({{sums}}).Views();
}

// The gradient has the dtype of x.
void CumsumGradient(const OpCall& call, Gradient& gradient) {
  const DType from = call.declaration.tensors[call.FindTensor("x")].dtype;
  const DType to = call.declaration.tensors[call.FindTensor("out")].dtype;
  gradient.attrs = {{"dtype", std::string(Name(from))}};
  if (IsFloat(from) != IsFloat(to)) gradient.op.clear();
}

// The global indices of x's first elements in order, and -1 once they run out.
// The constants are the dim, and whether it descends. NaN is the largest, ties
// keep their order, and an element comes last if its `index` is negative.
//
// It is a bitonic network in which every exchange points one way, so that the
// length need not be a power of two.
const Kernel kSort("sort", [](Scope& s, Expr x, Expr index) {
  const auto dim = static_cast<int64_t>(s.constant(0));
  const Label along = s.label(0, dim);
  const int64_t count = along.held.size;
  const auto less = [&](const Expr& i, const Expr& j) {
    const bool descends = s.constant(1) != 0;
    const Expr a = s.At(x, {along}, descends ? j : i);
    const Expr b = s.At(x, {along}, descends ? i : j);
    const Expr by_value = !IsNan(a) && !(b <= a);
    if (!index.present()) return by_value;
    const auto is_real = [&](const Expr& at) {
      return s.At(index, {s.label(1, dim)}, at) >= 0;
    };
    return is_real(i) && (by_value || !is_real(j));
  };
  Expr order = Place(s, {along});
  const auto exchange = [&](int64_t bits) {
    std::vector<double> partners;
    partners.reserve(count);
    for (int64_t i = 0; i < count; ++i)
      partners.push_back(
          static_cast<double>((i ^ bits) < count ? i ^ bits : i));
    const Expr partner = s.Table({along}, DType::kInt64, partners);
    order = s.Along(order, {along});
    const Expr other = s.At(order, {along}, partner);
    const Expr is_before =
        less(other, order) || (!less(order, other) && other < order);
    order = Select(is_before == (partner > Place(s, {along})), other, order);
  };
  for (int64_t block = 2; block < 2 * count; block *= 2) {
    exchange(block - 1);
    for (int64_t gap = block / 4; gap > 0; gap /= 2) exchange(gap);
  }
  const Expr place = Place(s, {s.label(Scope::kResult, dim)});
  const Expr within = place < Given(count);
  return Select(
      within,
      s.At(order, {along}, Select(within, place, 0)) + Given(along.held.start),
      -1);
});

// x at this rank's part of `order`. The constant is the dim.
const Kernel kInOrder("in_order", [](Scope& s, Expr x, Expr order) {
  const auto dim = static_cast<int64_t>(s.constant(0));
  const Label out = s.label(Scope::kResult, dim);
  const Label places = s.label(1, dim);
  const int64_t start =
      places.held.size > out.held.size ? s.part() * out.held.size : 0;
  return s.Gather(x, {{s.label(0, dim),
                       s.At(order, {places}, Place(s, {out}) + Given(start))}});
});

int SortedDim(Rule& r, int num_dims) {
  const auto* axis = FindAttr<int64_t>(r.attrs(), "axis");
  return r.Axis("axis", axis != nullptr ? *axis : -1, num_dims);
}

void Argsort(Rule& r) {
  const int dim = SortedDim(r, r.num_dims("x"));
  if (!r.ok()) return;
  Dims dims = r.Factors("d", r.num_dims("x") - 1);
  dims.insert(dims.begin() + dim, r.WholeFactor("n")[0]);
  const Tensor x = r.Input("x", dims);
  r.RequireNumber(x);
  r.Stage(kSort, {x}, "out", dims)
      .Constants({1.0 * dim, r.attr<bool>("descending") ? 1.0 : 0.0})
      .As(DType::kInt64);
}

// Each part names its own best k, and every rank picks the best of those.
void Topk(Rule& r) {
  const int dim = SortedDim(r, r.num_dims("x"));
  if (!r.ok()) return;
  const auto k = r.attr<int64_t>("k");
  if (k < 0 || k > r.shape("x")[dim])
    return r.Fail("k is ", k, ", but dim ", dim, " of x has size ",
                  r.shape("x")[dim]);
  const Dims dims = r.Factors("d", r.num_dims("x"));
  Dims out = dims;
  out[dim] = {.size = k};
  const Tensor x = r.Input("x", dims);
  r.RequireNumber(x);
  const std::array constants = {1.0 * dim, r.attr<bool>("largest") ? 1.0 : 0.0};
  const Tensor places = r.Stage(kSort, {x}, "places", dims)
                            .Constants(constants)
                            .ForEachPart({dims[dim]}, k)
                            .As(DType::kInt64);
  const Tensor best = r.Stage(kInOrder, {x, places}, "best", dims)
                          .Constants(constants)
                          .ForEachPart({dims[dim]}, k)
                          .Flops(0);
  const Tensor order = r.Stage(kSort, {best, places}, "order", out)
                           .Constants(constants)
                           .As(DType::kInt64);
  r.Stage(kInOrder, {best, order}, "out", out).Constants(constants).Flops(0);
  r.Stage(kInOrder, {places, order}, "indices", out)
      .Constants(constants)
      .Flops(0);
}

void TopkGrad(Rule& r) {
  const Dims dims = r.SizedFactors("d", r.ShapeAttr("x_shape"));
  const int dim = SortedDim(r, static_cast<int>(dims.size()));
  if (!r.ok()) return;
  Dims out = dims;
  out[dim] = r.Factor("k", r.attr<int64_t>("k"))[0];
  const Tensor indices = r.Input("indices", out);
  const Tensor grad = r.Input("out_grad", out);
  r.RequireIndex(indices);
  r.RequireFloat(grad);
  r.Stage("take_grad", {grad, indices}, "x_grad", dims)
      .Constants({1.0 * dim})
      .Terms({{grad}})
      .Flops(0);
}

const AttrDef kAxis{.name = "axis", .type = AttrType::kInt, .aliases = {"dim"}};

const Family kOps(
    "Scans and sorts",
    {
        Entry("cumsum", "x", "out", Cumsum,
              {kAxis, {"dtype", AttrType::kDType}})
            .GradWith("x", "out_grad", "x_grad", Cumsum)
            .Wired(CumsumGradient)
            .ATen("cumsum.default")
            .Note("Keeps x's dtype by default. Without `axis` it flattens x. A "
                  "split dim stays split, and one total a rank moves."),
        Entry("topk", "x", "out indices", Topk,
              {{.name = "k", .type = AttrType::kInt, .required = true},
               kAxis,
               {.name = "largest", .fallback = true},
               {.name = "sorted", .fallback = true}})
            .GradWith("x", "indices out_grad", "x_grad", TopkGrad)
            .ATen("topk.default")
            .Note("Along the last dim by default, and always sorted. Of a "
                  "split dim, k values and indices a rank move."),
        Entry("argsort", "x", "out", Argsort,
              {{.name = "axis",
                .type = AttrType::kInt,
                .fallback = int64_t{-1},
                .aliases = {"dim"}},
               {.name = "descending", .fallback = false},
               {.name = "stable", .fallback = false}})
            .ATen("argsort.default argsort.stable")
            .Note("Always stable, and NaN is the largest. The sorted dim stays "
                  "whole."),
    });

}  // namespace
}  // namespace shardwise::scan_rules
