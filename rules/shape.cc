// Ops that rearrange a tensor's dims. They only move elements, so a partial of
// any kind passes through.
#include <algorithm>
#include <numeric>

#include "shardwise/rule/entry.h"

namespace shardwise::shape_rules {
namespace {

using Ints = std::vector<int64_t>;

void Move(Rule& r, absl::string_view kernel, absl::string_view input,
          const Dims& from, const Dims& to) {
  const Tensor x = r.Input(input, from);
  r.Stage(kernel, {x}, input == "x" ? "out" : "x_grad", to)
      .Terms({{x}})
      .Views();
}

// One side of a reshape, which gives up its sizes from the outside in.
class Side {
 public:
  explicit Side(const Shape& shape) : left_(shape) {
    for (int d = 0; d < std::ssize(shape); ++d) {
      dims_.push_back({.size = shape[d]});
      if (shape[d] == 1) ones_.push_back(d);
    }
    Take(1);
  }

  bool done() const { return at_ == left_.size(); }
  int64_t left() const { return left_[at_]; }  // Of the current dim.
  int64_t taken() const { return taken_; }
  size_t num_ones() const { return ones_.size(); }
  const Dims& dims() const { return dims_; }

  void Take(int64_t size) {
    taken_ *= size;
    if (!done()) left_[at_] /= size;
    while (!done() && left() == 1) ++at_;
  }
  void Take(int64_t size, const Dims& factor) {
    Append(at_, factor);
    Take(size);
  }
  // The last dim of size 1 takes any surplus.
  void GiveToOne(size_t index, const Dims& factor) {
    Append(ones_[std::min(index, ones_.size() - 1)], factor);
  }
  void Append(size_t d, const Dims& factor) {
    dims_[d] = Merged(Dims{dims_[d]} + factor, dims_[d].size)[0];
  }

 private:
  Shape left_;
  Dims dims_;
  Shape ones_;
  size_t at_ = 0;
  int64_t taken_ = 1;
};

// What one dim can hold.
constexpr int kMostFactors = Dim().factor_ids.size();

// The two shapes share a factor wherever their current dims have a common
// divisor: [6, 4] to [4, 6] is [(a 3), 4] to [(a 2), 6]. Once the dims are
// coprime, nothing is shared until both shapes end a dim at the same place.
void ReshapeTo(Rule& r, absl::string_view input, const Shape& shape) {
  if (!r.Agree(NumElements(shape), NumElements(r.shape(input)))) {
    r.Fail(input, " has shape ", ShapeText(r.shape(input)), " with ",
           NumElements(r.shape(input)), " elements, but ", ShapeText(shape),
           " has ", NumElements(shape));
  }
  if (!r.ok()) return;
  Side from(r.shape(input));
  Side to(shape);
  int count = 0;
  const auto factor = [&](int64_t size) {
    return r.Factor(absl::StrCat("d", count++), size);
  };
  // A split dim of size 1 leaves everything on one rank, wherever that dim is.
  if (from.num_ones() > 0 && to.num_ones() > 0) {
    for (size_t i = 0; i < std::max(from.num_ones(), to.num_ones()); ++i) {
      const Dims one = factor(1);
      from.GiveToOne(i, one);
      to.GiveToOne(i, one);
    }
  }
  while (NumElements(shape) > 0 && !from.done()) {
    if (const int64_t size = std::gcd(from.left(), to.left()); size > 1) {
      const Dims shared = factor(size);
      from.Take(size, shared);
      to.Take(size, shared);
      continue;
    }
    from.Take(from.left());
    while (from.taken() != to.taken()) {
      Side& behind = from.taken() < to.taken() ? from : to;
      behind.Take(behind.left());
    }
  }
  // So does an axis that cuts a dim which other axes have cut to single
  // elements.
  for (const auto& [side, other] : {std::pair(&from, &to), {&to, &from}}) {
    for (size_t d = 0; d < other->dims().size(); ++d) {
      const int64_t size = other->dims()[d].size;
      if (size <= 1 || !r.CanOvercut(size)) continue;
      for (size_t i = 0; i < side->num_ones() && count < kMostFactors; ++i) {
        const Dims one = factor(1);
        side->GiveToOne(i, one);
        other->Append(d, one);
      }
    }
  }
  Move(r, "reshape", input, from.dims(), to.dims());
}

void Reshape(Rule& r) {
  const auto given = r.attr<Ints>("shape");
  const Shape& x = r.shape("x");
  Shape shape(given.begin(), given.end());
  int64_t* open = nullptr;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] < -1 || (shape[d] == -1 && open != nullptr)) {
      return r.Fail("shape is ", ShapeText(given),
                    ", but may hold only one -1, and no size below that");
    }
    if (shape[d] == 0 && d < x.size()) {
      shape[d] = x[d];
    } else if (shape[d] == 0 && NumElements(x) > 0) {
      return r.Fail("the 0 in shape ", ShapeText(given), " copies dim ", d,
                    ", but x has shape ", ShapeText(x));
    } else if (shape[d] == -1) {
      open = &shape[d];
      *open = 1;
    }
  }
  if (open != nullptr) {
    const int64_t rest = NumElements(shape);
    if (rest == 0 || !r.IsMultiple(NumElements(x), rest)) {
      return r.Fail("no one size for the -1 in shape ", ShapeText(given),
                    " fits x, which has shape ", ShapeText(x));
    }
    *open = NumElements(x) / rest;
  }
  const absl::Status fits = CheckShape(shape, r.dtype("x"));
  if (!fits.ok()) r.Fail("shape: ", fits.message());
  ReshapeTo(r, "x", shape);
}

void Flatten(Rule& r) {
  const Shape x = r.shape("x").empty() ? Shape{1} : r.shape("x");
  const int num_dims = static_cast<int>(x.size());
  const int first =
      r.Axis("start_axis", r.attr<int64_t>("start_axis"), num_dims);
  const int last = r.Axis("stop_axis", r.attr<int64_t>("stop_axis"), num_dims);
  if (first > last)
    return r.Fail("start_axis names dim ", first,
                  ", which is after stop_axis's dim ", last);
  Shape shape(x.begin(), x.begin() + first);
  shape.push_back(NumElements(Shape(x.begin() + first, x.begin() + last + 1)));
  shape.insert(shape.end(), x.begin() + last + 1, x.end());
  ReshapeTo(r, "x", shape);
}

void ReshapeGrad(Rule& r) { ReshapeTo(r, "out_grad", r.ShapeAttr("x_shape")); }

// As in Paddle, a named dim that is not of size 1 stays.
void Squeeze(Rule& r) {
  const Shape& x = r.shape("x");
  const DimSet named = r.attr<Ints>("axis").empty()
                           ? ~DimSet{0}
                           : r.Axes("axis", r.num_dims("x"));
  Dims from;
  Dims to;
  for (int d = 0; d < std::ssize(x); ++d) {
    const bool goes = x[d] == 1 && HasDim(named, d);
    from.push_back(goes ? Dim() : r.Factor(absl::StrCat("d", d))[0]);
    if (!goes) to.push_back(from.back());
  }
  Move(r, "reshape", "x", from, to);
}

// The axes are places in the result.
void Unsqueeze(Rule& r) {
  const Dims from = r.Factors("d", r.num_dims("x"));
  const size_t num_dims = from.size() + r.attr<Ints>("axis").size();
  if (num_dims > kMaxDims) {
    return r.Fail("out would have ", num_dims, " dims, past the limit of ",
                  kMaxDims);
  }
  const DimSet added = r.Axes("axis", static_cast<int>(num_dims));
  if (!r.ok()) return;
  Dims to = from;
  for (int d = 0; d < static_cast<int>(num_dims); ++d) {
    if (HasDim(added, d)) to.insert(to.begin() + d, Dim());
  }
  Move(r, "reshape", "x", from, to);
}

void Transpose(Rule& r) {
  const bool forward = r.Has("x");
  const int num_dims = r.num_dims(forward ? "x" : "out_grad");
  const auto perm = r.attr<Ints>("perm");
  if (std::ssize(perm) != num_dims) {
    return r.Fail("perm is ", ShapeText(perm), ", but must name each of ",
                  num_dims, " dims once");
  }
  r.Axes("perm", num_dims);
  const Dims x = r.Factors("d", num_dims);
  Dims out;
  for (int64_t axis : perm) out.push_back(x[r.Axis("perm", axis, num_dims)]);
  if (!forward) return Move(r, "copy", "out_grad", out, x);
  Move(r, "copy", "x", x, out);
}

// As in Paddle, -1 keeps the size that x has.
void BroadcastTo(Rule& r) {
  const auto given = r.attr<Ints>("shape");
  const Shape& x = r.shape("x");
  Shape shape(given.begin(), given.end());
  for (size_t back = 1; back <= std::min(x.size(), shape.size()); ++back) {
    int64_t& size = shape[shape.size() - back];
    if (size == -1) size = x[x.size() - back];
  }
  const absl::Status fits = CheckShape(shape, r.dtype("x"));
  if (!fits.ok()) return r.Fail("shape: ", fits.message());
  const Dims out = r.SizedFactors("d", shape);
  Move(r, "copy", "x", r.BroadcastFrom("x", x, out), out);
}

void ExpandAs(Rule& r) {
  const Dims out = r.SizedFactors("d", r.shape("y"));
  Move(r, "copy", "x", r.BroadcastFrom("x", r.shape("x"), out), out);
  r.ShapeInput("y", out);
}

void BroadcastToGrad(Rule& r) {
  const Dims out = r.Factors("d", r.num_dims("out_grad"));
  const Tensor grad = r.Input("out_grad", out);
  r.RequireNumber(grad);
  r.Stage("sum", {grad}, "x_grad",
          r.BroadcastFrom("x_shape", r.ShapeAttr("x_shape"), out))
      .Terms({{grad}});
}

const AttrDef kShape{
    .name = "shape", .type = AttrType::kShape, .required = true};
const AttrDef kPerm{.name = "perm", .type = AttrType::kInts, .required = true};
const AttrDef kAnyAxis{.name = "axis", .type = AttrType::kInts};
const AttrDef kAxis{.name = "axis", .type = AttrType::kInts, .required = true};
const AttrDef kXShape = InputShape("x");

const Family kOps(
    "Shapes",
    {
        Entry("reshape", "x", "out", Reshape, {kShape})
            .Grad("out_grad", "x_grad", ReshapeGrad, {kXShape})
            .ATen("view.default reshape.default _unsafe_view.default")
            .Note("One -1 takes what is left, and 0 copies x's dim."),
        Entry("squeeze", "x", "out", Squeeze, {kAnyAxis})
            .Grad("out_grad", "x_grad", ReshapeGrad, {kXShape})
            .ATen("squeeze.dims squeeze.dim squeeze.default")
            .Note("By default all dims. One that is not of size 1 stays."),
        Entry("unsqueeze", "x", "out", Unsqueeze, {kAxis})
            .Grad("out_grad", "x_grad", ReshapeGrad, {kXShape})
            .ATen("unsqueeze.default")
            .Note("The axes are places in the result."),
        Entry("transpose", "x", "out", Transpose, {kPerm})
            .GradWith("", "out_grad", "x_grad", Transpose)
            .ATen("permute.default transpose.int t.default"),
        Entry("broadcast_to", "x", "out", BroadcastTo, {kShape})
            .Grad("out_grad", "x_grad", BroadcastToGrad, {kXShape})
            .ATen("expand.default")
            .Paddle("expand")
            .Also("expand")
            .Note("-1 keeps x's size."),
        Entry("expand_as", "x y", "out", ExpandAs)
            .Grad("out_grad", "x_grad", BroadcastToGrad, {kXShape})
            .Note("Broadcasts x to the shape of y."),
        Entry("flatten", "x", "out", Flatten,
              {{"start_axis", AttrType::kInt, int64_t{0}},
               {"stop_axis", AttrType::kInt, int64_t{-1}}})
            .Grad("out_grad", "x_grad", ReshapeGrad, {kXShape}),
    });

}  // namespace
}  // namespace shardwise::shape_rules
