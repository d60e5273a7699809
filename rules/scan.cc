// Running sums, running extremes and sorts along one dim. Where that is split,
// each rank first sums up its own part, and only those summaries move.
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

// The first constant of a scan is its dim, or -1 for all.
Labels Scanned(Scope& s, int operand) {
  const auto dim = static_cast<int64_t>(s.constant(0));
  return dim < 0 ? s.labels(operand) : Labels{s.label(operand, dim)};
}

// The second is the direction. Each round doubles how many elements each sum
// has, so errors grow as log n.
Kernel Running(const char* name, Reduce reduce) {
  const auto body = [reduce](Scope& s, Expr x, Expr totals) {
    const auto direction = static_cast<int64_t>(s.constant(1));
    const Labels along = Scanned(s, 0);
    const int64_t count = NumHeld(along);
    for (int64_t gap = 1; gap < count; gap *= 2) {
      x = s.Along(x, along);
      const Expr from = Place(s, along) - Given(gap * direction);
      const Expr within = from >= 0 && from < Given(count);
      x = Join(reduce, x,
               Select(within, s.At(x, along, Select(within, from, 0)),
                      Identity(reduce)));
    }
    if (!totals.present()) return x;
    const Label parts =
        s.label(1, std::max<int64_t>(static_cast<int64_t>(s.constant(0)), 0));
    const Expr earlier =
        (s.Position({parts}) - Given(s.part())) * Given(direction) < 0;
    return Join(
        reduce, x,
        s.Fold(reduce, Select(earlier, totals, Identity(reduce)), parts.set()));
  };
  return {name, body};
}

const Kernel kScans[] = {Running("cumsum", Reduce::kSum),
                         Running("cummax", Reduce::kMax),
                         Running("cummin", Reduce::kMin)};

// The dims of x, along one of which a scan runs, or along all in order.
struct Line {
  explicit Line(Rule& r) {
    const Shape shape = r.Has("x") ? r.shape("x") : r.ShapeAttr("x_shape");
    const int num_dims = static_cast<int>(shape.size());
    const auto* axis = FindAttr<int64_t>(r.attrs(), "axis");
    dim = axis != nullptr ? r.Axis("axis", *axis, std::max(num_dims, 1)) : 0;
    flattens = axis == nullptr && num_dims != 1;
    for (int d = 0; d < num_dims; ++d) {
      const std::string name = absl::StrCat("d", d);
      dims = dims + (flattens && d > 0 ? r.WholeFactor(name, shape[d])
                                       : r.Factor(name, shape[d]));
    }
    out = !flattens ? dims : dims.empty() ? Unsplit(1) : Merged(dims);
    length = r.Count(constant() < 0 ? dims : Dims{dims[dim]});
  }

  double constant() const { return flattens || dims.empty() ? -1 : dim; }

  // `names` are those of the result and of the parts' totals, which are of
  // `dtype`.
  StageBuilder Scan(Rule& r, Reduce reduce, Tensor x,
                    std::array<absl::string_view, 2> names, DType dtype,
                    double direction = 1) const {
    Tensor totals;
    if (!dims.empty()) {
      StageBuilder stage =
          r.Stage(Name(reduce), {x}, names[1], flattens ? Dims{dims[0]} : dims);
      totals = stage.ForEachPart({dims[dim]}, 1).OnlyIfSplit().As(dtype);
      if (reduce == Reduce::kSum) stage.Terms({{x}});
    }
    StageBuilder stage =
        r.Stage(absl::StrCat("cum", Name(reduce)), {x, totals}, names[0], dims);
    if (reduce == Reduce::kSum) stage.Terms({{x}, {totals}});
    return stage.Constants({constant(), direction});
  }

  void Flatten(Rule& r, Tensor x, absl::string_view name) const {
    if (flattens) r.Stage("reshape", {x}, name, out).Terms({{x}}).Views();
  }

  Dims dims;
  Dims out;
  int dim;
  bool flattens;
  int64_t length;
};

void Cumsum(Rule& r) {
  const bool forward = r.Has("x");
  const Line line(r);
  Tensor x = forward ? r.Input("x", line.dims) : r.Input("out_grad", line.out);
  const DType from = r.dtype(forward ? "x" : "out_grad");
  const DType dtype = r.DTypeOr(IsFloat(from) ? from : DType::kInt64);
  if (dtype == DType::kBool)
    r.Fail("cannot add up in bool; give a dtype such as int64");
  if (forward && dtype != from)
    x = r.Stage("copy", {x}, "cast", line.dims).As(dtype);
  if (!forward && line.flattens)
    x = r.Stage("reshape", {x}, "shaped", line.dims).Terms({{x}}).Views();
  const absl::string_view name = !forward        ? "x_grad"
                                 : line.flattens ? "sums"
                                                 : "out";
  const Tensor sums =
      line.Scan(r, Reduce::kSum, x, {name, "totals"},
                Accumulator(forward ? dtype : from), forward ? 1 : -1)
          .As(dtype);
  if (forward) line.Flatten(r, sums, "out");
}

// The index of each element that is the extreme so far, and -1 for the others.
const Kernel kMarks("marks", [](Scope& s, Expr x, Expr extreme) {
  return Select(x == extreme || IsNan(x), s.Position(Scanned(s, 0)), -1);
});

// The indices are the running maximum of the marks.
void RunningExtreme(Rule& r) {
  const Line line(r);
  const Tensor x = r.Input("x", line.dims);
  r.RequireNumber(x);
  const DType index = r.IndexDType(line.length);
  const Tensor extremes =
      line.Scan(r, r.op() == "cummax" ? Reduce::kMax : Reduce::kMin, x,
                {line.flattens ? "extremes" : "out", "totals"}, r.dtype("x"));
  const Tensor marks = r.Stage(kMarks, {x, extremes}, "marks", line.dims)
                           .Constants({line.constant()})
                           .As(index);
  const Tensor lasts =
      line.Scan(r, Reduce::kMax, marks,
                {line.flattens ? "lasts" : "indices", "last_marks"}, index);
  line.Flatten(r, extremes, "out");
  line.Flatten(r, lasts, "indices");
}

const Kernel kReturn("running_extreme_grad", [](Scope& s, Expr grad,
                                                Expr indices) {
  const Labels along = Scanned(s, Scope::kResult);
  Expr index = Cast(indices, DType::kInt64);
  int64_t length = 1;
  Picks picks;
  for (auto label = along.rbegin(); label != along.rend(); ++label) {
    picks.insert(picks.begin(), {*label, Remainder(index, Given(label->size))});
    index = Quotient(index, Given(label->size));
    length *= label->size;
  }
  s.RequireWithin(1, {0, length});
  return s.Scatter(Reduce::kSum, grad, picks);
});

void RunningExtremeGrad(Rule& r) {
  const Line line(r);
  Dims out = line.out;
  if (!out.empty()) out[line.dim] = r.Factor("k", line.length)[0];
  const Tensor indices = r.Input("indices", out);
  const Tensor grad = r.Input("out_grad", out);
  r.RequireIndex(indices);
  r.RequireFloat(grad);
  r.Stage(kReturn, {grad, indices}, "x_grad", line.dims)
      .Constants({line.constant()})
      .Terms({{grad}})
      .Flops(0);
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

Entry Extremes(const std::string& name) {
  return Entry(name, "x", "out indices", RunningExtreme,
               {kAxis, {"dtype", AttrType::kDType, "int64"}})
      .GradWith("x", "indices out_grad", "x_grad", RunningExtremeGrad)
      .ATen(name + ".default")
      .Note(
          "Numbers. As `cumsum`, with an index a rank too. Of equal values the "
          "last counts, and a NaN stays.");
}

const Refusal kRefusals[] = {
    {"unique",
     "the size of its result depends on the data; argsort and one_hot have "
     "fixed sizes"},
    {"nonzero",
     "the size of its result depends on the data; use where or a mask"}};

const Family kOps(
    "Scans and sorts",
    {
        Entry("cumsum", "x", "out", Cumsum,
              {kAxis, {"dtype", AttrType::kDType}})
            .GradWith("x", "out_grad", "x_grad", Cumsum)
            .Wired(CumsumGradient)
            .ATen("cumsum.default")
            .Note("By default a float keeps its dtype, and others add up in "
                  "int64. Without `axis` it flattens x. A "
                  "split dim stays split, and one total a rank moves."),
        Extremes("cummax"),
        Extremes("cummin"),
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
