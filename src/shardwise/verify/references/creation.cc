// References for the ops without inputs, and for those that read only a shape.
#include <algorithm>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::creation_references {
namespace {

void Full(ReferenceCall& call) {
  const Shape shape = ShapeAttr(call, "shape");
  call.Set("out", {shape, std::vector(NumElements(shape),
                                      NumberAttr(call, "fill_value"))});
}

void Arange(ReferenceCall& call) {
  const bool lone = std::isnan(NumberAttr(call, "end", NAN));
  const double start = lone ? 0 : NumberAttr(call, "start");
  const double step = NumberAttr(call, "step");
  const double steps =
      (NumberAttr(call, lone ? "start" : "end") - start) / step;
  std::vector<double> values;
  for (int64_t i = 0; static_cast<double>(i) < steps; ++i)
    values.push_back(std::fma(static_cast<double>(i), step, start) +
                     call.Noise() * start);
  call.Set("out", {{std::ssize(values)}, values});
}

void AssignValue(ReferenceCall& call) {
  auto values = call.attr<std::vector<double>>("values");
  for (const int64_t value : call.attr<Ints>("values"))
    values.push_back(static_cast<double>(value));
  call.Set("out", {ShapeAttr(call, "shape"), values});
}

void Like(ReferenceCall& call) {
  Values values = *call.inputs()[0];
  std::ranges::fill(values.data,
                    NumberAttr(call, "fill_value", NumberAttr(call, "value")));
  call.Set(call.call().op->outputs[0], std::move(values));
}

void Numel(ReferenceCall& call) {
  call.Set("out", {{}, {static_cast<double>(call.input("x")->data.size())}});
}

// Each of `calls` in the sweep's dtype.
std::vector<Example> Made(DType dtype, std::vector<Attrs> calls) {
  std::vector<Example> examples;
  for (Attrs& attrs : calls) {
    attrs.emplace_back("dtype", std::string(Name(dtype)));
    examples.push_back({.attrs = std::move(attrs)});
  }
  return examples;
}

std::vector<Example> FullExamples(const Sizes& s, DType dtype) {
  return Made(dtype, {{{"shape", Ints{s[0], s[1]}}, {"fill_value", true}},
                      {{"shape", Ints{}}, {"fill_value", int64_t{-3}}},
                      {{"shape", Ints{s[2]}}, {"fill_value", 0.375}}});
}

std::vector<Example> ArangeExamples(const Sizes& s, DType dtype) {
  return Made(
      dtype, {{{"start", s[1]}},
              {{"start", 3 * s[2]}, {"end", int64_t{1}}, {"step", int64_t{-3}}},
              {{"start", -0.5}, {"end", s[0]}, {"step", 0.375}}});
}

std::vector<Example> ConstantExamples(const Sizes& s, DType dtype) {
  Ints wholes;
  for (int64_t i = 0; i < s[3] * s[0]; ++i)
    wholes.push_back(dtype == DType::kBool ? i * i % 3 : i * i % 101);
  return Made(
      dtype,
      {{{"shape", Ints{s[3], s[0]}}, {"values", wholes}},
       {{"shape", Ints{2}}, {"values", Ints{-5, int64_t{3} << 12}}},
       {{"shape", Ints{3}}, {"values", std::vector{0.5, -HUGE_VAL, 3.0}}}});
}

References Table() {
  const auto with = [](const Attrs& attrs) {
    return [attrs](const Sizes& s, DType) {
      return std::vector{Shaped({{s[0], s[1]}}, attrs)};
    };
  };
  References table = {
      {"full", {Full, FullExamples}},
      {"arange", {Arange, ArangeExamples}},
      {"assign_value", {AssignValue, ConstantExamples}},
      {"full_like",
       {Like, with({{"fill_value", int64_t{3}}, {"dtype", "int32"}})}},
      {"empty_like", {Like, with({})}},
      {"numel", {Numel, with({})}}};
  AddPair(table, "fill", {Like, with({{"value", true}})}, {Like});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::creation_references
