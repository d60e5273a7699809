// References for the ops that move elements, and for their gradients.
#include <algorithm>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::shape_references {
namespace {

// Reads x[source(i)] into out[i], or `value` where there is no source. A
// gradient adds out_grad[i] there instead.
template <typename Source>
void Gather(ReferenceCall& call, const Shape& x_shape, const Shape& out_shape,
            const Source& source) {
  const Values* grad = call.input("out_grad");
  const Values* x = call.input("x");
  const double fill = NumberAttr(call, "value");
  Values result = Values::Zeros(grad != nullptr ? x_shape : out_shape);
  ForEachIndex(out_shape, [&](const Shape& i) {
    const std::optional<Shape> from = source(i);
    if (grad == nullptr) {
      At(result, i) = from ? At(*x, *from) : fill;
    } else if (from) {
      At(result, *from) += At(*grad, i);
    }
  });
  call.Set(grad != nullptr ? "x_grad" : "out", std::move(result));
}

void Reshape(ReferenceCall& call) {
  const Values& x = *call.input("x");
  Shape shape = ShapeAttr(call, "shape");
  int64_t known = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 0 && d < x.shape.size()) shape[d] = x.shape[d];
    if (shape[d] != -1) known *= shape[d];
  }
  for (int64_t& size : shape) {
    if (size == -1) size = std::ssize(x.data) / known;
  }
  call.Set("out", {shape, x.data});
}

void Squeeze(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const auto axes = call.attr<Ints>("axis");
  Shape shape = x.shape;
  for (int64_t axis : axes) {
    if (shape[DimAt(axis, shape)] == 1) shape[DimAt(axis, shape)] = -1;
  }
  shape.erase(std::remove(shape.begin(), shape.end(), axes.empty() ? 1 : -1),
              shape.end());
  call.Set("out", {shape, x.data});
}

void Unsqueeze(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const auto axes = call.attr<Ints>("axis");
  Shape shape(x.shape.size() + axes.size(), -1);
  for (int64_t axis : axes) shape[DimAt(axis, shape)] = 1;
  for (int64_t size : x.shape) *std::ranges::find(shape, -1) = size;
  call.Set("out", {shape, x.data});
}

void Flatten(ReferenceCall& call) {
  const Values& x = *call.input("x");
  Shape shape;
  const auto dim = [&](const char* name) {
    return DimAt(call.attr<int64_t>(name), x.shape);
  };
  for (size_t d = 0; d < x.shape.size(); ++d) {
    if (d <= dim("start_axis") || d > dim("stop_axis")) shape.push_back(1);
    shape.back() *= x.shape[d];
  }
  call.Set("out", {shape.empty() ? Shape{1} : shape, x.data});
}

void ReshapeGrad(ReferenceCall& call) {
  call.Set("x_grad", {InputShapeOf(call), call.input("out_grad")->data});
}

void Transpose(ReferenceCall& call) {
  const auto perm = call.attr<Ints>("perm");
  const auto to_x = [&](const Shape& i) {
    Shape source(i.size());
    for (size_t d = 0; d < i.size(); ++d) source[DimAt(perm[d], i)] = i[d];
    return source;
  };
  const Shape& given = call.inputs()[0]->shape;
  Shape out = given;
  for (size_t d = 0; call.input("x") != nullptr && d < out.size(); ++d)
    out[d] = given[DimAt(perm[d], given)];
  Gather(call, to_x(out), out, to_x);
}

void BroadcastTo(ReferenceCall& call) {
  const Shape x = InputShapeOf(call);
  const Values* like =
      call.input(call.input("x") != nullptr ? "y" : "out_grad");
  Shape out = like != nullptr ? like->shape : ShapeAttr(call, "shape");
  for (size_t d = 0; d < out.size(); ++d) {
    if (out[d] == -1) out[d] = x[d + x.size() - out.size()];
  }
  Gather(call, x, out, [](const Shape& i) { return i; });
}

void Slice(ReferenceCall& call) {
  const Shape x = InputShapeOf(call);
  Shape out = x;
  std::vector<Ints> taken(x.size());
  const auto axes = call.attr<Ints>("axes");
  const auto steps = call.attr<Ints>("strides");
  for (size_t a = 0; a < axes.size(); ++a) {
    const size_t d = DimAt(axes[a], x);
    const int64_t step = steps.empty() ? 1 : steps[a];
    const auto bound = [&](absl::string_view name) {
      const int64_t index = call.attr<Ints>(name)[a];
      return index < 0 ? index + x[d] : index;
    };
    const int64_t end = bound("ends");
    __int128 i = step > 0 ? std::max<int64_t>(bound("starts"), 0)
                          : std::min(bound("starts"), x[d] - 1);
    for (; i >= 0 && i < x[d] && (step > 0 ? i < end : i > end); i += step)
      taken[d].push_back(static_cast<int64_t>(i));
    out[d] = std::ssize(taken[d]);
  }
  Gather(call, x, out, [&](Shape i) {
    for (const int64_t axis : axes)
      i[DimAt(axis, x)] = taken[DimAt(axis, x)][i[DimAt(axis, x)]];
    return i;
  });
}

void Rows(ReferenceCall& call) {
  const Shape x = InputShapeOf(call);
  const auto begin = call.attr<int64_t>("begin_idx");
  Shape out = x;
  out[0] = call.attr<int64_t>("end_idx") - begin;
  Gather(call, x, out, [&](Shape i) {
    i[0] += begin;
    return i;
  });
}

void Tile(ReferenceCall& call) {
  const Shape x = InputShapeOf(call);
  const auto repeats = call.attr<Ints>("repeat_times");
  Shape padded = x;
  while (padded.size() < repeats.size()) padded.insert(padded.begin(), 1);
  Shape out = padded;
  std::transform(repeats.rbegin(), repeats.rend(), out.rbegin(), out.rbegin(),
                 std::multiplies());
  Gather(call, x, out, [&](Shape i) {
    std::ranges::transform(i, padded, i.begin(), std::modulus());
    return i;
  });
}

int64_t Around(int64_t index, int64_t size) {
  return (index % size + size) % size;
}

void Pad(ReferenceCall& call) {
  const Shape x = InputShapeOf(call);
  const auto mode = call.attr<std::string>("mode");
  const auto pad = call.attr<Ints>("pad");
  const size_t pairs = pad.size() / 2;
  const bool is_spatial = mode != "constant" || pairs + 2 == x.size();
  const bool from_left =
      pairs == x.size() && call.attr<bool>("pad_from_left_axis");
  const size_t skipped =
      is_spatial &&
              call.attr<std::string>("data_format").find("NC") ==
                  std::string::npos &&
              !call.attr<std::string>("data_format").empty()
          ? 1
          : 0;
  Shape out = x;
  Shape before(x.size());
  for (size_t p = 0; p < pairs; ++p) {
    const size_t d = from_left ? p : x.size() - 1 - skipped - p;
    before[d] = pad[2 * p];
    out[d] += pad[2 * p] + pad[2 * p + 1];
  }
  Gather(call, x, out, [&](Shape i) -> std::optional<Shape> {
    for (size_t d = 0; d < i.size(); ++d) {
      i[d] -= before[d];
      if (i[d] >= 0 && i[d] < x[d]) continue;
      if (mode == "constant") return std::nullopt;
      const int64_t edge = i[d] < 0 ? 0 : x[d] - 1;
      i[d] = mode == "circular"  ? Around(i[d], x[d])
             : mode == "reflect" ? 2 * edge - i[d]
                                 : edge;
    }
    return i;
  });
}

void Roll(ReferenceCall& call) {
  const Shape& x = call.inputs()[0]->shape;
  const auto shifts = call.attr<Ints>("shifts");
  const auto axes = call.attr<Ints>("axis");
  const Shape strides = DenseStrides(x);
  Gather(call, x, x, [&](Shape i) {
    for (size_t a = 0; a < axes.size(); ++a) {
      const size_t d = DimAt(axes[a], x);
      i[d] = Around(i[d] - shifts[a] % x[d], x[d]);
    }
    if (!axes.empty()) return i;
    const int64_t flat =
        Around(std::inner_product(i.begin(), i.end(), strides.begin(),
                                  -(shifts[0] % NumElements(x))),
               NumElements(x));
    for (size_t d = 0; d < i.size(); ++d) i[d] = flat / strides[d] % x[d];
    return i;
  });
}

void Triangle(ReferenceCall& call) {
  const Shape& x = call.inputs()[0]->shape;
  const auto diagonal = call.attr<int64_t>("diagonal");
  const auto* flag = FindAttr<bool>(call.call().attrs, "lower");
  const bool lower =
      flag != nullptr ? *flag : call.call().op->name.starts_with("tril");
  Gather(call, x, x, [&](const Shape& i) {
    const int64_t above = i.back() - i[i.size() - 2];
    return above == diagonal || (above < diagonal) == lower ? std::optional(i)
                                                            : std::nullopt;
  });
}

// stack, or unbind_grad, for which a piece may be absent.
void Stack(ReferenceCall& call) {
  const ValueList& pieces = call.inputs();
  Shape shape;
  for (const auto& piece : pieces) {
    if (piece) shape = piece->shape;
  }
  const auto axis = call.attr<int64_t>("axis");
  shape.insert(axis < 0 ? shape.end() + axis + 1 : shape.begin() + axis,
               std::max(std::ssize(pieces), call.attr<int64_t>("num")));
  const size_t d = DimAt(axis, shape);
  Values whole{shape, {}};
  std::vector<size_t> used(shape[d]);
  ForEachIndex(shape, [&](const Shape& i) {
    const Values* piece =
        i[d] < std::ssize(pieces) && pieces[i[d]] ? &*pieces[i[d]] : nullptr;
    whole.data.push_back(piece != nullptr ? piece->data[used[i[d]]++] : 0);
  });
  call.Set(call.call().op->outputs[0], std::move(whole));
}

// unbind, or stack_grad.
void Unbind(ReferenceCall& call) {
  const Values& whole = *call.inputs()[0];
  const size_t d = DimAt(call.attr<int64_t>("axis"), whole.shape);
  Values piece{whole.shape, {}};
  piece.shape.erase(piece.shape.begin() + d);
  std::vector pieces(whole.shape[d], piece);
  ForEachIndex(whole.shape, [&](const Shape& i) {
    pieces[i[d]].data.push_back(At(whole, i));
  });
  for (size_t p = 0; p < pieces.size(); ++p)
    call.Set(OperandName(call.call().op->outputs, p), pieces[p]);
}

// split, or concat_grad.
void Cut(ReferenceCall& call) {
  const Values& x = *call.inputs()[0];
  const size_t d = DimAt(call.attr<int64_t>("axis"), x.shape);
  const bool forward = call.input("x") != nullptr;
  auto sizes = call.attr<Ints>(forward ? "num_or_sections" : "sections");
  if (forward && sizes.size() == 1)
    sizes = Ints(sizes[0], x.shape[d] / sizes[0]);
  int64_t rest = x.shape[d] - 1;
  for (int64_t size : sizes) rest -= size;
  int64_t start = 0;
  for (size_t p = 0; p < sizes.size(); ++p) {
    Shape shape = x.shape;
    shape[d] = sizes[p] == -1 ? rest : sizes[p];
    Values piece{shape, {}};
    ForEachIndex(shape, [&](Shape i) {
      i[d] += start;
      piece.data.push_back(At(x, i));
    });
    start += shape[d];
    call.Set(absl::StrCat(forward ? "out" : "x_grad", p), std::move(piece));
  }
}

// concat, or split_grad.
void Join(ReferenceCall& call) {
  const ValueList& pieces = call.inputs();
  Shape shape;
  auto sizes = call.attr<Ints>("sections");
  const bool forward = sizes.empty();
  size_t d = 0;
  for (const auto& piece : pieces) {
    if (!piece) continue;
    shape = piece->shape;
    d = DimAt(call.attr<int64_t>("axis"), shape);
    if (forward) sizes.push_back(shape[d]);
  }
  shape[d] = 0;
  for (int64_t size : sizes) shape[d] += size;
  Values whole = Values::Zeros(shape);
  int64_t start = 0;
  for (size_t p = 0; p < std::min(pieces.size(), sizes.size());
       start += sizes[p++]) {
    const auto& piece = pieces[p];
    if (!piece) continue;
    ForEachIndex(piece->shape, [&](const Shape& i) {
      Shape place = i;
      place[d] += start;
      At(whole, place) = At(*piece, i);
    });
  }
  call.Set(forward ? "out" : "x_grad", std::move(whole));
}

Example With(const Shape& x, const char* name, Ints value) {
  return Shaped({x}, {{name, std::move(value)}});
}

References Table() {
  using Examples = std::vector<Example>;
  using Compute = void (*)(ReferenceCall&);
  References table;
  const auto add = [&](const char* op, Compute forward, Compute gradient,
                       Examples (*make)(const Sizes&)) {
    AddPair(table, op,
            {forward, [make](const Sizes& s, DType) { return make(s); }, Exact},
            {gradient, nullptr, Exact});
  };
  add("reshape", Reshape, ReshapeGrad, [](const Sizes& s) -> Examples {
    return {With({s[0], s[1]}, "shape", {-1}),
            With({s[0], s[1] * s[3]}, "shape", {0, s[1], -1}),
            With({s[0], s[1]}, "shape", {s[1], s[0]}),
            With({1, s[2]}, "shape", {s[2], 1, 1})};
  });
  add("squeeze", Squeeze, ReshapeGrad, [](const Sizes& s) -> Examples {
    return {Shaped({{s[0], 1, s[1]}}), With({1, s[2], 1}, "axis", {-1, 1})};
  });
  add("unsqueeze", Unsqueeze, ReshapeGrad, [](const Sizes& s) -> Examples {
    return {With({s[0], s[1]}, "axis", {-1, 1}), With({}, "axis", {0})};
  });
  add("transpose", Transpose, Transpose, [](const Sizes& s) -> Examples {
    return {With({s[0], s[1], s[3]}, "perm", {1, -1, 0}), With({}, "perm", {})};
  });
  add("broadcast_to", BroadcastTo, BroadcastTo, [](const Sizes& s) -> Examples {
    return {With({s[0], 1}, "shape", {s[3], -1, s[1]}),
            With({}, "shape", {s[2]})};
  });
  add("slice", Slice, Slice, [](const Sizes& s) -> Examples {
    return {
        Shaped({{s[0], s[1] + 2, s[3]}},
               {{"axes", Ints{1}}, {"starts", Ints{1}}, {"ends", Ints{-1}}}),
        Shaped({{s[0], s[2]}}, {{"axes", Ints{-1, 0}},
                                {"starts", Ints{-2, 0}},
                                {"ends", Ints{1 << 30, s[0]}}}),
        Shaped({{s[0], 2 * s[1], s[2]}}, {{"axes", Ints{1, 2}},
                                          {"starts", Ints{1, 1 << 30}},
                                          {"ends", Ints{1 << 30, -(1 << 30)}},
                                          {"strides", Ints{2, -1}}})};
  });
  add("tile", Tile, Tile, [](const Sizes& s) -> Examples {
    return {With({s[0], s[1]}, "repeat_times", {3}),
            With({s[2], 1}, "repeat_times", {2, 1, s[3]})};
  });
  add("pad", Pad, Pad, [](const Sizes& s) -> Examples {
    const auto edged = [&](const char* mode, const char* format, Ints pad) {
      return Shaped(
          {{s[3], s[4] + 2, 3}},
          {{"pad", std::move(pad)}, {"mode", mode}, {"data_format", format}});
    };
    return {
        With({s[0], s[1] + 1}, "pad", {0, 0, 2, -1}),
        Shaped({{s[0], s[2]}}, {{"pad", Ints{0, 1}}, {"value", int64_t{1}}}),
        edged("reflect", "NCL", {2, 1}), edged("replicate", "NLC", {1, 3}),
        edged("circular", "NCL", {1, 2, 2, 0})};
  });
  add("roll", Roll, Roll, [](const Sizes& s) -> Examples {
    return {Shaped({{s[0], s[1], s[3]}},
                   {{"shifts", Ints{-1, 7}}, {"axis", Ints{1, -1}}}),
            With({s[0], s[2]}, "shifts", {2})};
  });
  for (const char* op : {"tril", "triu"}) {
    add(op, Triangle, Triangle, [](const Sizes& s) -> Examples {
      return {Shaped({{s[0], s[1]}}),
              Shaped({{s[3], s[2], s[4]}}, {{"diagonal", int64_t{-1}}})};
    });
  }
  add("tril_triu", Triangle, Triangle, [](const Sizes& s) -> Examples {
    return {
        Shaped({{s[0], s[1]}}),
        Shaped({{s[2], s[3]}}, {{"diagonal", int64_t{1}}, {"lower", true}})};
  });
  add("flatten", Flatten, ReshapeGrad, [](const Sizes& s) -> Examples {
    return {Shaped({{s[0], s[3], s[4]}}, {{"stop_axis", int64_t{1}}}),
            Shaped({{}})};
  });
  add("expand_as", BroadcastTo, BroadcastTo, [](const Sizes& s) -> Examples {
    return {Shaped({{s[0], 1}, {s[3], s[0], s[4]}})};
  });
  add("view_slice", Rows, Rows, [](const Sizes& s) -> Examples {
    return {Shaped({{s[1] + 2, s[3]}},
                   {{"begin_idx", int64_t{1}}, {"end_idx", s[1] + 1}})};
  });
  add("unbind", Unbind, Stack, [](const Sizes& s) -> Examples {
    return {Shaped({{s[0], 3, s[3]}}, {{"axis", int64_t{-2}}}), Shaped({{2}})};
  });
  add("stack", Stack, Unbind, [](const Sizes& s) -> Examples {
    return {Shaped({{s[0], s[1]}, {s[0], s[1]}, {s[0], s[1]}},
                   {{"axis", int64_t{-2}}}),
            Shaped({{}}), Shaped({{s[2]}, {s[2]}}, {{"axis", int64_t{1}}})};
  });
  add("concat", Join, Cut, [](const Sizes& s) -> Examples {
    return {Shaped({{s[0], s[1]}, {s[2], s[1]}}),
            Shaped({{s[0], 1, s[3]}, {s[0], 0, s[3]}, {s[0], s[4], s[3]}},
                   {{"axis", int64_t{-2}}})};
  });
  add("split", Cut, Join, [](const Sizes& s) -> Examples {
    return {
        With({2 * s[0], s[1]}, "num_or_sections", {2}),
        Shaped({{s[0], s[2] + 3, s[3]}},
               {{"num_or_sections", Ints{1, -1, 2}}, {"axis", int64_t{1}}})};
  });
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::shape_references
