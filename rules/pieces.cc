// Ops that cut a tensor into pieces or join pieces. Where the dim that they lie
// along is split, the tensor has the pieces as its sections.
#include <algorithm>
#include <numeric>

#include "rules/remap.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/rule/entry.h"

namespace shardwise::pieces_rules {
namespace {

using Ints = std::vector<int64_t>;

// The dims of a tensor and of its pieces along one dim.
class Pieces {
 public:
  // The pieces of a stack lack that dim, which is never split.
  Pieces(Rule& r, int num_dims, bool stacked = false)
      : axis_(r.Axis("axis", r.attr<int64_t>("axis"), num_dims)),
        others_(r.Factors("d", num_dims - 1)),
        stacked_(stacked) {}

  int axis() const { return axis_; }
  // Call it once, before PieceDims.
  Dims WholeDims(Rule& r, const Ints& sizes) {
    const int64_t total =
        std::accumulate(sizes.begin(), sizes.end(), int64_t{0}, SaturatingAdd);
    if (stacked_) return With(Unsplit(total));
    along_ = r.Factor("n", total);
    return With(Sectioned(along_, sizes));
  }
  Dims PieceDims(int64_t size) const {
    return stacked_ ? others_ : With(Sectioned(along_, {size}));
  }
  void AddStart(int64_t start, std::vector<double>& starts) const {
    starts.resize(starts.size() + others_.size() + 1);
    starts[starts.size() - others_.size() - 1 + axis_] =
        static_cast<double>(start);
  }

 private:
  Dims With(const Dims& along) const {
    Dims dims = others_;
    dims.insert(dims.begin() + axis_, along[0]);
    return dims;
  }

  int axis_;
  Dims others_;
  bool stacked_;
  Dims along_;
};

// The pieces' sizes: a count of equal ones, or a list that may have one -1.
Ints Sections(Rule& r, int64_t size) {
  const auto given = r.attr<Ints>("num_or_sections");
  const int64_t count = given.size() == 1 ? given[0] : std::ssize(given);
  if (count < 1 || count > kMaxOperands) {
    r.Fail("num_or_sections makes ", count, " pieces; use 1 to ", kMaxOperands);
    return {};
  }
  Ints sizes = given.size() == 1 ? Ints(count, size / count) : given;
  int64_t total = 0;
  for (int64_t piece : sizes)
    total = SaturatingAdd(total, std::max<int64_t>(piece, 0));
  const auto open = std::ranges::find(sizes, -1);
  if (open != sizes.end() && total <= size)
    *open = size - std::exchange(total, size);
  if (!(given.size() == 1 ? r.IsMultiple(size, count) : r.Agree(total, size)) ||
      std::ranges::min(sizes) < 0) {
    r.Fail("num_or_sections=", ShapeText(given), " does not cut a dim of size ",
           size, "; give a count that divides it, or sizes that add up to it");
    return {};
  }
  return sizes;
}

Ints SectionsAttr(Rule& r) {
  auto sizes = r.attr<Ints>("sections");
  if (sizes.empty() || std::ssize(sizes) > kMaxOperands ||
      std::ranges::min(sizes) < 0) {
    r.Fail("sections must hold 1 to ", kMaxOperands, " sizes, none negative");
    return {};
  }
  return sizes;
}

void Cut(Rule& r, Pieces pieces, absl::string_view input,
         absl::string_view stem, const Ints& sizes) {
  const Tensor x = r.Input(input, pieces.WholeDims(r, sizes));
  int64_t start = 0;
  for (size_t i = 0; i < sizes.size() && r.ok(); start += sizes[i++]) {
    std::vector<double> starts;
    pieces.AddStart(start, starts);
    r.Stage("slice", {x}, absl::StrCat(stem, i), pieces.PieceDims(sizes[i]))
        .Constants(starts)
        .Terms({{x}})
        .Views();
  }
}

// An absent piece is zeros, which only a sum or an average passes through.
void Join(Rule& r, Pieces pieces, absl::string_view stem,
          absl::string_view result, const Ints& sizes) {
  const Dims whole = pieces.WholeDims(r, sizes);
  std::vector<Tensor> parts;
  std::vector<double> starts;
  int64_t total = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (const Tensor part =
            r.Input(absl::StrCat(stem, i), pieces.PieceDims(sizes[i]))) {
      parts.push_back(part);
      pieces.AddStart(total, starts);
      r.SameDType({parts[0], part});
    }
    total = SaturatingAdd(total, sizes[i]);
  }
  StageBuilder out = r.Stage("place", parts, result, whole);
  out.Constants(starts).Flops(0);
  for (Tensor part : parts) out.Term({part});
  if (parts.size() == sizes.size()) out.Moves();
}

void Concat(Rule& r) {
  const Pieces pieces(r, r.num_dims("x0"));
  Ints sizes;
  for (int i = 0; i < r.num_inputs(); ++i) {
    const Shape& shape = r.shape(absl::StrCat("x", i));
    sizes.push_back(pieces.axis() < std::ssize(shape) ? shape[pieces.axis()]
                                                      : 0);
  }
  Join(r, pieces, "x", "out", sizes);
}

void ConcatGrad(Rule& r) {
  const Pieces pieces(r, r.num_dims("out_grad"));
  Cut(r, pieces, "out_grad", "x_grad", SectionsAttr(r));
}

void Split(Rule& r) {
  const Pieces pieces(r, r.num_dims("x"));
  if (r.ok())
    Cut(r, pieces, "x", "out", Sections(r, r.shape("x")[pieces.axis()]));
}

// Of the first gradient that is there.
int DimsOfPieces(const Rule& r) {
  int first = 0;
  while (!r.Has(absl::StrCat("out_grad", first))) ++first;
  return r.num_dims(absl::StrCat("out_grad", first));
}

void SplitGrad(Rule& r) {
  const Pieces pieces(r, DimsOfPieces(r));
  Join(r, pieces, "out_grad", "x_grad", SectionsAttr(r));
}

void PassSections(const OpCall& call, const TensorIds& ids,
                  Gradient& gradient) {
  Ints sizes;
  for (int id : ids) {
    const Shape shape = call.SpecOf(id, {}).shape();
    const auto axis = GetAttr<int64_t>(call.attrs, "axis");
    sizes.push_back(shape[axis < 0 ? axis + std::ssize(shape) : axis]);
  }
  gradient.attrs = {{"sections", std::move(sizes)}};
}

Ints Singles(Rule& r, absl::string_view whole, int64_t count) {
  if (count >= 1 && count <= kMaxOperands) return Ints(count, 1);
  r.Fail(whole, " has ", count, " pieces; use 1 to ", kMaxOperands);
  return {};
}

// The pieces lack the dim along which they lie.
void Stack(Rule& r) {
  const bool forward = r.Has("x0");
  const Pieces pieces(r,
                      forward ? r.num_dims("x0") + 1 : r.num_dims("out_grad"),
                      /*stacked=*/true);
  if (!r.ok()) return;
  forward ? Join(r, pieces, "x", "out", Ints(r.num_inputs(), 1))
          : Cut(r, pieces, "out_grad", "x_grad",
                Singles(r, "out_grad", r.shape("out_grad")[pieces.axis()]));
}

void Unbind(Rule& r) {
  const Pieces pieces(r, r.num_dims("x"), /*stacked=*/true);
  if (r.ok())
    Cut(r, pieces, "x", "out", Singles(r, "x", r.shape("x")[pieces.axis()]));
}

void UnbindGrad(Rule& r) {
  const Pieces pieces(r, DimsOfPieces(r) + 1, /*stacked=*/true);
  const Ints sizes = Singles(r, "x", r.attr<int64_t>("num"));
  if (r.ok()) Join(r, pieces, "out_grad", "x_grad", sizes);
}

// Bounds count from the end if negative, and are clipped, as in Python.
std::vector<Run> SlicedRuns(Rule& r, const Shape& shape) {
  const auto axes = r.attr<Ints>("axes");
  const auto starts = r.attr<Ints>("starts");
  const auto ends = r.attr<Ints>("ends");
  const auto* given = FindAttr<Ints>(r.attrs(), "strides");
  const Ints steps = given != nullptr ? *given : Ints(axes.size(), 1);
  if (starts.size() != axes.size() || ends.size() != axes.size()) {
    r.Fail("axes, starts and ends have ", axes.size(), ", ", starts.size(),
           " and ", ends.size(), " entries; give them one length");
  }
  if (steps.size() != axes.size() || std::ranges::count(steps, 0) > 0)
    r.Fail("strides is ", ShapeText(steps),
           ", but must have a step other than 0 for each axis");
  const int num_dims = static_cast<int>(shape.size());
  r.Axes("axes", num_dims);
  std::vector<Run> runs = RunsOver(shape);
  for (size_t i = 0; i < axes.size() && r.ok(); ++i) {
    const int d = r.Axis("axes", axes[i], num_dims);
    const int64_t longest = std::max<int64_t>(shape[d], 1);
    const int64_t step = std::clamp(steps[i], -longest, longest);
    const int64_t back = step < 0 ? 1 : 0;
    const auto clip = [&](int64_t index) {
      return std::clamp<int64_t>(index < 0 ? index + shape[d] : index, -back,
                                 shape[d] - back);
    };
    const int64_t span = (clip(ends[i]) - clip(starts[i])) * (1 - 2 * back);
    runs[d] = {span > 0 ? (span - 1) / std::abs(step) + 1 : 0, clip(starts[i]),
               step};
  }
  return runs;
}

std::vector<Run> Rows(Rule& r, const Shape& shape) {
  const auto begin = r.attr<int64_t>("begin_idx");
  const auto end = r.attr<int64_t>("end_idx");
  std::vector<Run> runs = RunsOver(shape);
  if (shape.empty() || begin < 0 || begin > end || end > shape[0]) {
    r.Fail("x has shape ", ShapeText(shape), ", and so no rows from ", begin,
           " to ", end);
  } else {
    runs[0] = {end - begin, begin};
  }
  return runs;
}

// Without steps it is a box of x, which is copied.
template <auto kRunsOf>
void Slice(Rule& r) {
  const bool forward = r.Has("x");
  const Shape shape = forward ? r.shape("x") : r.ShapeAttr("x_shape");
  const std::vector<Run> runs = kRunsOf(r, shape);
  if (std::ranges::count(runs, 1, &Run::step) != std::ssize(runs))
    return Remap(r, shape, runs, Beyond::kNothing);
  Dims whole;
  Dims out;
  std::vector<double> starts;
  for (size_t d = 0; d < shape.size(); ++d) {
    const Dims factor = r.Factor(absl::StrCat("d", d), runs[d].size);
    out = out + factor;
    whole = whole +
            (runs[d].size == shape[d]
                 ? factor
                 : Windowed(factor, shape[d], {runs[d].size, runs[d].start}));
    starts.push_back(static_cast<double>(runs[d].start));
  }
  const Tensor x = forward ? r.Input("x", whole) : r.Input("out_grad", out);
  StageBuilder stage = forward ? r.Stage("slice", {x}, "out", out).Views()
                               : r.Stage("place", {x}, "x_grad", whole);
  stage.Constants(starts).Terms({{x}}).Flops(0);
}

void ResizeSlice(const Declaration& wanted, const OpCall& before,
                 Attrs& attrs) {
  const int x = std::max(before.FindTensor("x"), before.FindTensor("x_grad"));
  const Dims& dims = wanted.tensors[x].dims;
  const auto axes = GetAttr<Ints>(attrs, "axes");
  auto starts = GetAttr<Ints>(attrs, "starts");
  auto ends = GetAttr<Ints>(attrs, "ends");
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim& dim = dims[axes[i] < 0 ? axes[i] + std::ssize(dims) : axes[i]];
    const Window window =
        dim.blocks.is_window() ? dim.blocks.window() : Window{dim.size};
    if (window.step < 0) continue;
    starts[i] = window.start;
    ends[i] = window.start + window.size * window.step;
  }
  SetAttr(attrs, "starts", starts);
  SetAttr(attrs, "ends", ends);
}

AttrDef List(const char* name) {
  return {.name = name, .type = AttrType::kInts, .required = true};
}

AttrDef Count(const char* name) {
  return {.name = name, .type = AttrType::kInt, .required = true};
}

const AttrDef kAxis{"axis", AttrType::kInt, int64_t{0}};
const AttrDef kSections{.name = "sections",
                        .type = AttrType::kInts,
                        .required = true,
                        .repeats_sizes = true,
                        .lists_pieces = true};
const AttrDef kCountOrSections{.name = "num_or_sections",
                               .type = AttrType::kInts,
                               .required = true,
                               .lists_pieces = true};

const Family kOps(
    "Shapes",
    {
        Entry("concat", "x*", "out", Concat, {kAxis})
            .Grad("out_grad", "x_grad*", ConcatGrad, {kAxis, kSections})
            .Wired([](const OpCall& call, Gradient& gradient) {
              PassSections(call, call.declaration.inputs, gradient);
            })
            .ATen("cat.default"),
        Entry("split", "x", "out*", Split, {kAxis, kCountOrSections})
            .Grad("out_grad?*", "x_grad", SplitGrad, {kAxis, kSections})
            .Wired([](const OpCall& call, Gradient& gradient) {
              PassSections(call, call.declaration.outputs, gradient);
            })
            .ATen("split.Tensor split_with_sizes.default chunk.default")
            .Paddle("split_with_num split")
            .Note("One number is a count of equal pieces. Several are sizes, "
                  "of which one may be -1."),
        Entry("slice", "x", "out", Slice<SlicedRuns>,
              {List("axes"),
               List("starts"),
               List("ends"),
               {.name = "strides",
                .type = AttrType::kInts,
                .aliases = {"steps"}}})
            .GradWith("x", "out_grad", "x_grad", Slice<SlicedRuns>)
            .Resized(ResizeSlice)
            .ATen("slice.Tensor")
            .Paddle("slice strided_slice")
            .Also("strided_slice")
            .Note("Bounds are clipped, and count from the end if negative. "
                  "`strides` may be negative too, as in Python."),
        Entry("stack", "x*", "out", Stack, {kAxis})
            .GradWith("", "out_grad", "x_grad*", Stack)
            .ATen("stack.default"),
        Entry("unbind", "x", "out*", Unbind, {kAxis})
            .Grad("out_grad?*", "x_grad", UnbindGrad, {kAxis, Count("num")})
            .Wired([](const OpCall& call, Gradient& gradient) {
              gradient.attrs = {{"num", std::ssize(call.declaration.outputs)}};
            })
            .ATen("unbind.int"),
        Entry("view_slice", "x", "out", Slice<Rows>,
              {Count("begin_idx"), Count("end_idx")})
            .GradWith("x", "out_grad", "x_grad", Slice<Rows>)
            .Note("Along the first dim."),
    });

}  // namespace
}  // namespace shardwise::pieces_rules
