// References for moe_gate_dispatch, moe_combine and their gradients.
#include <algorithm>

#include "shardwise/exec/array.h"
#include "shardwise/verify/references/indexing.h"

namespace shardwise::capacity_references {
namespace {

using Input = Example::Input;

// Scores are compared as their dtype holds them.
double Rounded(DType dtype, double value) {
  return Array::FromDoubles(dtype, {}, {value})->ToDoubles()[0];
}

Values Chosen(const ReferenceCall& call) {
  const Values& logits = *call.input("gate_logits");
  const Values* bias = call.input("corr_bias");
  const DType dtype = DTypeOf(call.call(), "gate_logits");
  Values ids{{logits.shape[0], call.attr<int64_t>("k")}, {}};
  for (int64_t token = 0; token < logits.shape[0]; ++token) {
    std::vector<std::pair<double, int64_t>> scores;
    for (int64_t e = 0; e < logits.shape[1]; ++e) {
      const double own = At(logits, {token, e});
      scores.emplace_back(
          -(bias != nullptr ? Rounded(dtype, own + bias->data[e]) : own), e);
    }
    std::ranges::sort(scores);
    for (int64_t j = 0; j < ids.shape[1]; ++j)
      ids.data.push_back(static_cast<double>(scores[j].second));
  }
  return ids;
}

void GateDispatch(ReferenceCall& call) {
  const bool forward = call.input("x") != nullptr;
  const Values ids = forward ? Chosen(call) : *call.input("expert_id");
  const Values& given = *call.input(forward ? "x" : "y_grad");
  const Values& gates =
      *call.input(forward ? "gate_logits" : "combine_weights_grad");
  const Shape scores = InputShapeOf(call, "gate_logits");
  const auto capacity = call.attr<int64_t>("capacity");
  const bool pads = call.attr<bool>("use_pad");
  const int64_t rows = pads ? scores[1] * capacity : std::ssize(ids.data);
  Values moved = Values::Zeros({forward ? rows : scores[0], given.shape[1]});
  Values weights = Values::Zeros(forward ? ids.shape : scores);
  Values index = Values::Zeros({ids.shape[1], ids.shape[0]});
  Values ends = Values::Zeros({scores[1]});
  int64_t all = 0;
  for (int64_t e = 0; e < scores[1]; ++e) {
    const int64_t first = all;
    ForEachIndex(index.shape, [&](const Shape& at) {
      const Shape choice = {at[1], at[0]};
      const Shape score = {at[1], e};
      if (At(ids, choice) != static_cast<double>(e) ||
          all++ - first >= capacity)
        return;
      const int64_t row = all - 1 + (pads ? e * capacity - first : 0);
      At(index, at) = static_cast<double>(row);
      At(weights, forward ? choice : score) +=
          At(gates, forward ? score : choice);
      for (int64_t c = 0; c < given.shape[1]; ++c)
        At(moved, {forward ? row : at[1], c}) +=
            At(given, {forward ? at[1] : row, c});
    });
    ends.data[e] = static_cast<double>(all);
  }
  call.Set(forward ? "y" : "x_grad", std::move(moved));
  call.Set(forward ? "combine_weights" : "gate_logits_grad",
           std::move(weights));
  call.Set("scatter_index", std::move(index));
  call.Set("expert_offset", std::move(ends));
  if (forward) call.Set("expert_id", ids);
}

Domain Gates(const OpCall& call, absl::string_view input) {
  if (input == "gate_logits" || input == "corr_bias")
    return {.agreed = Domain::kFinite};
  if (input != "expert_id") return {};
  return {Domain::kIndex, GetAttr<Ints>(call.attrs, "gate_logits_shape")[1]};
}

std::vector<Example> GateExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [s, e, h, a, b] = sizes;
  return {{{Input{{s, h}}, Input{{s, e + 1}, DType::kFloat32}},
           {{"k", int64_t{2}}, {"capacity", a}}},
          Shaped({{e, b}, {e, a + 1}, {a + 1}}, {{"k", int64_t{2}},
                                                 {"capacity", int64_t{2}},
                                                 {"use_pad", false}})};
}

void Combine(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const Values& weights = *call.input("combine_weights");
  const Values* grad = call.input("y_grad");
  Values y = Values::Zeros({weights.shape[0], x.shape[1]});
  Values x_grad = Values::Zeros(x.shape);
  Values weights_grad = Values::Zeros(weights.shape);
  ForEachIndex(
      {weights.shape[0], weights.shape[1], x.shape[1]}, [&](const Shape& at) {
        const Shape choice = {at[0], at[1]};
        const Shape to = {at[0], at[2]};
        const Shape from = {
            static_cast<int64_t>(At(*call.input("scatter_index"), choice)),
            at[2]};
        At(y, to) += At(weights, choice) * At(x, from);
        if (grad == nullptr) return;
        At(x_grad, from) += At(weights, choice) * At(*grad, to);
        At(weights_grad, choice) += At(x, from) * At(*grad, to);
      });
  call.Set("y", std::move(y));
  call.Set("x_grad", std::move(x_grad));
  call.Set("combine_weights_grad", std::move(weights_grad));
}

Domain Rows(const OpCall& call, absl::string_view input) {
  if (input != "scatter_index") return {.agreed = Domain::kNanToo};
  return {Domain::kIndex,
          call.declaration.tensors[call.FindTensor("x")].dims[0].size};
}

std::vector<Example> CombineExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [s, n, h, k, unused] = sizes;
  return {{{Input{{n, h}}, Input{{s, k}}, Input{{s, k}, DType::kInt32}}}};
}

References Table() {
  References table;
  AddPair(table, "moe_gate_dispatch",
          {GateDispatch, GateExamples, nullptr, Gates},
          {GateDispatch, nullptr, Exact, Gates});
  AddPair(table, "moe_combine", {Combine, CombineExamples, Exact, Rows},
          {Combine, nullptr, Exact, Rows});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::capacity_references
