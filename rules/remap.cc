// Ops that read each element from a place which depends only on its own index.
// A rank makes any part of the result, from its window on x.
#include "rules/remap.h"

#include "shardwise/base/arithmetic.h"

namespace shardwise {
namespace remap_rules {
namespace {

using Ints = std::vector<int64_t>;

// A pick for each dim of `x` that follows no factor. The constants are what
// lies beyond its ends, and then a start and a step for each dim of x.
Picks PicksOf(Scope& s, int x, int out) {
  const auto beyond = static_cast<Beyond>(s.constant(0));
  const Labels& labels = s.labels(x);
  Picks picks;
  for (size_t d = 0; d < labels.size(); ++d) {
    if (labels[d].factor >= 0) continue;
    const Label along = s.label(out, static_cast<int64_t>(d - labels.size()));
    const int64_t last = labels[d].size - 1;
    Expr at =
        s.Position({along}) * s.Constant(2 * d + 2) + s.Constant(2 * d + 1);
    if (beyond == Beyond::kReflection)
      at = Given(last) - Abs(Given(last) - Abs(at));
    if (beyond == Beyond::kEnd) at = Min(Max(at, 0), Given(last));
    if (beyond == Beyond::kOtherEnd) at = Remainder(at, Given(last + 1));
    picks.push_back({labels[d], at});
  }
  return picks;
}

const Kernel kRemap("remap", [](Scope& s, Expr x) {
  return s.Gather(x, PicksOf(s, 0, Scope::kResult), s.Scalar("value"));
});

// Dim by dim, so that no table is longer than a dim.
const Kernel kRemapGrad("remap_grad", [](Scope& s, Expr grad) {
  for (const Pick& pick : PicksOf(s, Scope::kResult, 0))
    grad = s.Scatter(Reduce::kSum, grad, {pick}, pick.index.labels());
  return grad;
});

Shape ShapeOfX(Rule& r) {
  return r.Has("x") ? r.shape("x") : r.ShapeAttr("x_shape");
}

void Tile(Rule& r) {
  const Shape x = ShapeOfX(r);
  const auto repeats = r.attr<Ints>("repeat_times");
  std::vector<Run> runs = RunsOver(x);
  while (runs.size() < repeats.size()) runs.insert(runs.begin(), {.size = 1});
  auto run = runs.end() - std::ssize(repeats);
  for (const int64_t times : repeats) {
    if (times < 0)
      return r.Fail("repeat_times is ", ShapeText(repeats),
                    ", but none may be negative");
    run->size = SaturatingMultiply(run->size, times);
    ++run;
  }
  Remap(r, x, runs, Beyond::kOtherEnd);
}

// Paddle's three orders of `pad`.
int PaddedDim(Rule& r, int num_dims, int pairs, int pair, bool constant) {
  if (!constant || pairs == num_dims - 2)
    return num_dims - 1 - pair -
           (r.attr<std::string>("data_format").ends_with('C') ? 1 : 0);
  return pairs == num_dims && r.attr<bool>("pad_from_left_axis")
             ? pair
             : num_dims - 1 - pair;
}

const std::vector<std::string> kModes = {"constant", "reflect", "replicate",
                                         "circular"};

void Pad(Rule& r) {
  const Shape x = ShapeOfX(r);
  const auto pad = r.attr<Ints>("pad");
  const auto mode = r.attr<std::string>("mode");
  const auto beyond =
      static_cast<Beyond>(std::ranges::find(kModes, mode) - kModes.begin());
  const bool constant = beyond == Beyond::kNothing;
  const int pairs = static_cast<int>(pad.size() / 2);
  const int num_dims = static_cast<int>(x.size());
  if (pad.size() % 2 != 0 || pairs > num_dims - (constant ? 0 : 1)) {
    return r.Fail("pad is ", ShapeText(pad),
                  ", but must be a pair for each of at most ",
                  std::max(num_dims - (constant ? 0 : 1), 0), " dims");
  }
  std::vector<Run> runs = RunsOver(x);
  for (int pair = 0; pair < pairs; ++pair) {
    const int d = PaddedDim(r, num_dims, pairs, pair, constant);
    const int64_t before = pad[2 * static_cast<size_t>(pair)];
    const int64_t after = pad[2 * static_cast<size_t>(pair) + 1];
    const int64_t least = constant ? -x[d] : 0;
    const int64_t most = beyond == Beyond::kReflection
                             ? std::max<int64_t>(x[d] - 1, 0)
                         : constant || x[d] > 0 ? int64_t{1} << 52
                                                : 0;
    if (std::min(before, after) < least || std::max(before, after) > most ||
        x[d] + before + after < 0) {
      return r.Fail("mode ", mode, " cannot pad dim ", d, ", of size ", x[d],
                    ", by ", before, " and ", after);
    }
    runs[d] = {x[d] + before + after, -before};
  }
  if (r.Has("x")) r.RequireHeld("value", r.dtype("x"));
  Remap(r, x, runs, beyond);
}

const Kernel kRollAll("roll_all", [](Scope& s, Expr x) {
  const Expr from = s.Position(s.labels(Scope::kResult)) + s.Constant(0);
  return s.At(x, s.labels(0), Remainder(from, Given(NumHeld(s.labels(0)))));
});

// The gradient rolls back.
void Roll(Rule& r) {
  const bool forward = r.Has("x");
  const absl::string_view input = forward ? "x" : "out_grad";
  const Shape& shape = r.shape(input);
  const auto shifts = r.attr<Ints>("shifts");
  auto axes = r.attr<Ints>("axis");
  if (axes.empty() && shape.size() == 1) axes = {0};
  if (shifts.size() != std::max<size_t>(axes.size(), 1))
    return r.Fail("shifts has ", shifts.size(),
                  " entries; give one for each axis, or one without any");
  const auto start = [&](int64_t shift, int64_t size) {
    return shift % std::max<int64_t>(size, 1) * (forward ? -1 : 1);
  };
  if (axes.empty()) {
    Dims whole;
    for (const int64_t size : shape) whole.push_back({.size = size});
    const Tensor x = r.Input(input, whole);
    r.Stage(kRollAll, {x}, forward ? "out" : "x_grad",
            r.SizedFactors("d", shape))
        .Constants({static_cast<double>(start(shifts[0], NumElements(shape)))})
        .Terms({{x}})
        .Moves()
        .Flops(0);
    return;
  }
  std::vector<Run> runs = RunsOver(shape);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int d = r.Axis("axis", axes[i], r.num_dims(input));
    if (r.ok()) runs[d].start += start(shifts[i], shape[d]);
  }
  Remap(r, shape, runs, Beyond::kOtherEnd, /*transposed=*/false);
}

const Kernel kTriangle("triangle", [](Scope& s, Expr x) {
  const Expr above =
      s.Position({s.label(0, -1)}) - s.Position({s.label(0, -2)});
  const Expr diagonal = s.Scalar("diagonal");
  return Select(s.constant(0) != 0 ? above >= diagonal : above <= diagonal, x,
                0);
});

// Without `upper`, the attribute `lower` says which.
Entry Triangle(const char* name, std::optional<bool> upper) {
  const auto declare = [upper](Rule& r) {
    const absl::string_view input = r.Has("x") ? "x" : "out_grad";
    if (r.num_dims(input) < 2)
      return r.Fail(input, " has shape ", ShapeText(r.shape(input)),
                    ", but must have at least 2 dims");
    const Dims dims = r.Factors("d", r.num_dims(input));
    const Tensor x = r.Input(input, dims);
    r.Reaches({dims.end() - 2, dims.end()}, r.attr<int64_t>("diagonal"));
    r.Stage(kTriangle, {x}, r.Has("x") ? "out" : "x_grad", dims)
        .Constants({upper.value_or(!r.attr<bool>("lower")) ? 1.0 : 0.0})
        .Terms({{x}})
        .Moves()
        .Flops(0);
  };
  std::vector<AttrDef> attrs = {{"diagonal", AttrType::kInt, int64_t{0}}};
  if (!upper) attrs.push_back({.name = "lower", .fallback = false});
  return Entry(name, "x", "out", declare, std::move(attrs))
      .GradWith("", "out_grad", "x_grad", declare)
      .Note("Any dim may be split.");
}

const Family kOps(
    "Shapes",
    {
        Entry("tile", "x", "out", Tile,
              {{.name = "repeat_times",
                .type = AttrType::kInts,
                .required = true,
                .aliases = {"dims", "repeats"}}})
            .GradWith("x", "out_grad", "x_grad", Tile)
            .ATen("repeat.default tile.default"),
        Entry("pad", "x", "out", Pad,
              {{.name = "pad", .type = AttrType::kInts, .required = true},
               {.name = "mode",
                .type = AttrType::kString,
                .fallback = "constant",
                .choices = kModes},
               {"value", AttrType::kScalar, int64_t{0}},
               {.name = "data_format",
                .type = AttrType::kString,
                .choices = {"NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC"}},
               {.name = "pad_from_left_axis", .fallback = true}})
            .GradWith("x", "out_grad", "x_grad", Pad)
            .ATen("constant_pad_nd.default pad.default")
            .Note(
                "Pairs go from the last dim, or the last spatial one. A "
                "constant pad with a pair for every dim goes from the first."),
        Entry("roll", "x", "out", Roll,
              {{.name = "shifts", .type = AttrType::kInts, .required = true},
               {.name = "axis", .type = AttrType::kInts, .aliases = {"dims"}}})
            .GradWith("", "out_grad", "x_grad", Roll)
            .ATen("roll.default")
            .Note("Without `axis` it rolls the flattened x."),
        Triangle("tril", false).ATen("tril.default"),
        Triangle("triu", true).ATen("triu.default"),
        Triangle("tril_triu", std::nullopt),
    });

}  // namespace
}  // namespace remap_rules

std::vector<Run> RunsOver(const Shape& shape) {
  std::vector<Run> runs;
  for (const int64_t size : shape) runs.push_back({size});
  return runs;
}

void Remap(Rule& r, const Shape& from, const std::vector<Run>& runs,
           Beyond beyond, bool transposed) {
  Shape shape;
  for (const Run& run : runs) shape.push_back(run.size);
  const absl::string_view input = r.Has("x") ? "x" : "out_grad";
  const absl::Status fits = CheckShape(shape, r.dtype(input));
  if (!fits.ok()) r.Fail("out: ", fits.message());
  if (!r.ok()) return;
  const Dims out = r.SizedFactors("d", shape);
  Dims in;
  std::vector<double> constants = {static_cast<double>(beyond)};
  for (size_t d = runs.size() - from.size(); const int64_t size : from) {
    const Run& run = runs[d];
    const bool stays = run.size == size && run.start == 0 && run.step == 1;
    // Where x repeats, a rank soon reads all of it.
    const bool repeats = beyond == Beyond::kOtherEnd && run.size >= 2 * size;
    in = in + (stays     ? Dims{out[d]}
               : repeats ? Unsplit(size)
                         : Windowed({out[d]}, size,
                                    {.size = run.size,
                                     .start = run.start,
                                     .step = run.step,
                                     .beyond = beyond}));
    constants.push_back(static_cast<double>(run.start));
    constants.push_back(static_cast<double>(run.step));
    ++d;
  }
  transposed = transposed && !r.Has("x");
  const Tensor x = r.Input(input, transposed ? out : in);
  if (transposed) r.RequireNumber(x);
  StageBuilder stage =
      r.Stage(transposed ? remap_rules::kRemapGrad : remap_rules::kRemap, {x},
              r.Has("x") ? "out" : "x_grad", transposed ? in : out);
  stage.Constants(constants).Flops(0);
  const double fill =
      transposed || beyond != Beyond::kNothing
          ? 0
          : ScalarOf(r.attrs(), "value").value_or(expr::Number()).real;
  if (fill == 0) stage.Terms({{x}});
  if (fill == 0 && !transposed) stage.Moves();
  if (!IsFinite(fill, r.dtype(input))) stage.Diverges();
}

}  // namespace shardwise
