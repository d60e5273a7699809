// References for the scans and sorts, and their gradients.
#include <algorithm>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::scan_references {
namespace {

size_t SortedDim(const ReferenceCall& call, const Shape& shape) {
  return DimAt(static_cast<int64_t>(NumberAttr(call, "axis", -1)), shape);
}

// Calls `visit` with the index at which each row along `dim` starts.
template <typename Visit>
void ForEachRow(Shape shape, size_t dim, const Visit& visit) {
  shape[dim] = 1;
  ForEachIndex(shape, visit);
}

void Cumsum(ReferenceCall& call) {
  const bool forward = call.input("x") != nullptr;
  Values values = *call.inputs()[0];
  const Shape shape = values.shape;
  const bool flattens = FindAttr<int64_t>(call.call().attrs, "axis") == nullptr;
  if (flattens || shape.empty()) values.shape = {std::ssize(values.data)};
  const size_t dim = SortedDim(call, values.shape);
  const int64_t count = values.shape[dim];
  const DType dtype = DTypeOf(call.call(), forward ? "out" : "x_grad");
  const bool cuts =
      forward && IsFloat(DTypeOf(call.call(), "x")) && !IsFloat(dtype);
  const auto [least, most] = IntegerRange(dtype);
  ForEachRow(values.shape, dim, [&, least = least, most = most](Shape i) {
    long double sum = 0;
    for (int64_t step = 0; step < count; ++step) {
      i[dim] = forward ? step : count - 1 - step;
      double& value = At(values, i);
      if (cuts)
        value = std::isnan(value)
                    ? 0
                    : std::clamp<double>(std::trunc(value), least, most);
      value = static_cast<double>(sum += value);
    }
  });
  if (!forward || !flattens) values.shape = InputShapeOf(call);
  call.Set(forward ? "out" : "x_grad", std::move(values));
}

// A gradient goes back to where each extreme came from.
void RunningExtreme(ReferenceCall& call) {
  const Values* grad = call.input("out_grad");
  const Shape x = InputShapeOf(call);
  const bool flattens = FindAttr<int64_t>(call.call().attrs, "axis") == nullptr;
  Values values = grad != nullptr ? Values::Zeros(x) : *call.input("x");
  if (flattens || x.empty()) values.shape = {std::ssize(values.data)};
  Values indices = grad != nullptr ? *call.input("indices") : values;
  indices.shape = values.shape;
  const size_t dim = SortedDim(call, values.shape);
  const double sign = call.call().op->name == "cummax" ? 1 : -1;
  ForEachIndex(values.shape, [&](const Shape& i) {
    Shape other = i;
    if (grad != nullptr) {
      other[dim] = static_cast<int64_t>(At(indices, i));
      At(values, other) += grad->data[&At(indices, i) - indices.data.data()];
      return;
    }
    At(indices, i) = static_cast<double>(other[dim]--);
    if (other[dim] < 0 || std::isnan(At(values, i)) ||
        sign * At(values, i) >= sign * At(values, other))
      return;
    At(values, i) = At(values, other);
    At(indices, i) = At(indices, other);
  });
  if (grad != nullptr || !flattens) values.shape = indices.shape = x;
  call.Set(grad != nullptr ? "x_grad" : "out", std::move(values));
  if (grad == nullptr) call.Set("indices", std::move(indices));
}

Domain Sources(const OpCall& call, absl::string_view input) {
  if (input != "indices") return {};
  const Shape shape = call.declaration.tensors[call.FindTensor(input)].shape();
  return {Domain::kIndex,
          shape.empty()
              ? 1
              : shape[DimAt(GetAttr<int64_t>(call.attrs, "axis"), shape)]};
}

void Sort(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const size_t dim = SortedDim(call, x.shape);
  const bool descends =
      call.attr<bool>("descending") || call.attr<bool>("largest");
  const bool is_top = FindAttr<int64_t>(call.call().attrs, "k") != nullptr;
  Shape shape = x.shape;
  if (is_top) shape[dim] = call.attr<int64_t>("k");
  Values out = Values::Zeros(shape);
  Values indices = out;
  ForEachRow(shape, dim, [&](Shape i) {
    const auto value = [&](int64_t place) {
      i[dim] = place;
      return At(x, i);
    };
    const auto key = [&](int64_t place) {
      const bool is_nan = std::isnan(value(place));
      return std::pair(is_nan != descends, is_nan     ? 0
                                           : descends ? -value(place)
                                                      : value(place));
    };
    Ints order(x.shape[dim]);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, key);
    for (int64_t place = 0; place < shape[dim]; ++place) {
      const double picked = value(order[place]);
      i[dim] = place;
      At(out, i) = picked;
      At(indices, i) = static_cast<double>(order[place]);
    }
  });
  call.Set("out", is_top ? out : indices);
  call.Set("indices", std::move(indices));
}

void TopkGrad(ReferenceCall& call) {
  const Values& indices = *call.input("indices");
  Values result = Values::Zeros(InputShapeOf(call));
  ForEachIndex(indices.shape, [&](const Shape& i) {
    Shape place = i;
    place[SortedDim(call, i)] = static_cast<int64_t>(At(indices, i));
    At(result, place) += At(*call.input("out_grad"), i);
  });
  call.Set("x_grad", std::move(result));
}

Domain Places(const OpCall& call, absl::string_view input) {
  if (input != "indices") return {};
  const auto sizes = GetAttr<Ints>(call.attrs, "x_shape");
  const auto* axis = FindAttr<int64_t>(call.attrs, "axis");
  return {
      Domain::kIndex,
      sizes[DimAt(axis != nullptr ? *axis : -1, {sizes.begin(), sizes.end()})]};
}

std::vector<Example> CumsumExamples(const Sizes& s, DType dtype) {
  return {Shaped({{s[0], s[1]}}, {{"axis", int64_t{-1}}}),
          Shaped({{s[2], s[3]}}), Shaped({{}}),
          Shaped({{s[2], s[4]}},
                 {{"axis", int64_t{0}},
                  {"dtype", IsFloat(dtype) ? "float32" : "int64"}})};
}

std::vector<Example> ExtremeExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[3], s[1]}}, {{"axis", int64_t{-1}}}),
          Shaped({{s[2], s[4]}}, {{"dtype", "int32"}})};
}

std::vector<Example> TopkExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[3], s[1]}}, {{"k", int64_t{1}}}),
          Shaped({{s[0] + 2, s[4]}},
                 {{"k", int64_t{3}}, {"axis", int64_t{0}}, {"largest", false}}),
          Shaped({{s[2] + 1}}, {{"k", int64_t{2}}})};
}

std::vector<Example> ArgsortExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[3], s[1]}}),
          Shaped({{s[2], s[4]}}, {{"axis", int64_t{0}}, {"descending", true}})};
}

References Table() {
  References table = {{"argsort", {Sort, ArgsortExamples}}};
  AddPair(table, "cumsum", {Cumsum, CumsumExamples, Exact},
          {Cumsum, nullptr, Exact});
  for (const char* op : {"cummax", "cummin"})
    AddPair(table, op, {RunningExtreme, ExtremeExamples},
            {RunningExtreme, nullptr, Exact, Sources});
  AddPair(table, "topk", {Sort, TopkExamples},
          {TopkGrad, nullptr, Exact, Places});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::scan_references
