// References for the ops that draw random numbers.
#include <algorithm>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::chance_references {
namespace {

void Dropout(ReferenceCall& call) {
  Values values = *call.inputs()[0];
  const auto p = call.attr<double>("p");
  const bool upscales = call.attr<std::string>("mode") == "upscale_in_train";
  Values mask{values.shape, {}};
  if (const auto* axes = FindAttr<Ints>(call.call().attrs, "axis")) {
    std::ranges::fill(mask.shape, 1);
    for (const int64_t axis : *axes)
      mask.shape[DimAt(axis, mask.shape)] =
          values.shape[DimAt(axis, mask.shape)];
  }
  for (int64_t i = 0; i < NumElements(mask.shape); ++i)
    mask.data.push_back(call.attr<bool>("training")
                            ? DropoutFactor(p, call.attr<int64_t>("seed"), i)
                            : 1);
  ForEachIndex(values.shape, [&](const Shape& i) {
    At(values, i) = At(mask, i) == 0
                        ? 0
                        : At(values, i) * At(mask, i) * (upscales ? 1 : 1 - p);
  });
  if (const Values* y = call.input("y"))
    std::ranges::transform(values.data, y->data, values.data.begin(),
                           std::plus());
  call.Set("y_grad", *call.inputs()[0]);
  call.Set(call.call().op->outputs[0], std::move(values));
}

// It is 1 where dropout at that rate, rounded up to 24 bits, would drop.
void Bernoulli(ReferenceCall& call) {
  Values values = *call.input("x");
  for (int64_t i = 0; double& value : values.data) {
    const double rate =
        std::ceil(NumberAttr(call, "p", value) * 0x1p24) * 0x1p-24;
    value = DropoutFactor(rate, call.attr<int64_t>("seed"), i++) == 0 ? 1 : 0;
  }
  call.Set("out", std::move(values));
}

std::vector<Example> DropoutExamples(const Sizes& s, DType /*dtype*/) {
  return {
      Shaped({{s[0], s[1]}}, {{"seed", int64_t{-7}}}),
      Shaped(
          {{s[3], s[2], s[4]}},
          {{"p", 0.25}, {"axis", Ints{-1, 1}}, {"mode", "downscale_in_infer"}}),
      Shaped({{s[2]}}, {{"training", false}, {"mode", "downscale_in_infer"}})};
}

std::vector<Example> AddedExamples(const Sizes& s, DType /*dtype*/) {
  return {
      Shaped({{s[0], s[1]}, {s[0], s[1]}}, {{"p", 0.25}, {"seed", int64_t{3}}}),
      Shaped({{s[2]}, {s[2]}},
             {{"training", false}, {"mode", "downscale_in_infer"}})};
}

std::vector<Example> BernoulliExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1] + 3}}, {{"seed", int64_t{5}}}),
          Shaped({{s[2] + 3}}, {{"p", 0.7}})};
}

References Table() {
  const auto chances = [](const OpCall& call, absl::string_view) {
    return Domain{FindAttr<double>(call.attrs, "p") == nullptr
                      ? Domain::kFraction
                      : Domain::kAny};
  };
  References table = {
      {"bernoulli", {Bernoulli, BernoulliExamples, nullptr, chances}}};
  AddPair(table, "dropout", {Dropout, DropoutExamples}, {Dropout});
  AddPair(table, "fused_dropout_add", {Dropout, AddedExamples}, {Dropout});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::chance_references
