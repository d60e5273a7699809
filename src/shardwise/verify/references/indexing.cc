#include "shardwise/verify/references/indexing.h"

#include <algorithm>

#include "shardwise/base/status.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/rule/gradient.h"

namespace shardwise {
namespace {

absl::StatusOr<Example> GradientExample(absl::string_view op,
                                        const Example& forward, DType dtype) {
  SW_ASSIGN_OR_RETURN(const Specs inputs, forward.InputsOn(Mesh(), dtype));
  SW_ASSIGN_OR_RETURN(const Plan plan, InferForward(op, inputs, forward.attrs));
  // With the optional gradients too.
  Specs grads = plan.outputs().specs;
  SW_ASSIGN_OR_RETURN(const GradientCall wiring,
                      GradientOf(*plan.source().call()));
  for (int i = 0; i < std::ssize(grads); ++i) {
    const auto takes = [&](const GradientInput& input) {
      return input.kind == GradientInput::kOutputGrad && input.index == i;
    };
    if (std::ranges::none_of(wiring.inputs, takes)) grads[i].reset();
  }
  SW_ASSIGN_OR_RETURN(const Plan gradient, InferGrad(plan, grads));
  Example example{.attrs = gradient.attrs()};
  for (const auto& spec : gradient.given().specs) {
    example.inputs.emplace_back();
    if (spec) example.inputs.back() = {spec->shape(), spec->dtype()};
  }
  return example;
}

}  // namespace

BuiltInReferences::BuiltInReferences(References references) {
  for (auto& [op, reference] : references) reference.marks_noise = true;
  const ReferenceRegistration registration(std::move(references));
}

Shape Broadcast(Shape a, const Shape& b) {
  while (a.size() < b.size()) a.insert(a.begin(), 1);
  std::transform(
      b.rbegin(), b.rend(), a.rbegin(), a.rbegin(),
      [](int64_t size, int64_t other) { return size == 1 ? other : size; });
  return a;
}

double NumberAttr(const ReferenceCall& call, absl::string_view name,
                  double unset) {
  const Attrs& attrs = call.call().attrs;
  if (const auto* flag = FindAttr<bool>(attrs, name)) return *flag ? 1 : 0;
  if (const auto* whole = FindAttr<int64_t>(attrs, name))
    return static_cast<double>(*whole);
  const auto* real = FindAttr<double>(attrs, name);
  return real != nullptr ? *real : unset;
}

// By the definition in docs/ops.md.
double DropoutFactor(double rate, int64_t seed, int64_t place) {
  const uint64_t key = Random(static_cast<uint64_t>(seed)).Next() | 1;
  const uint64_t start = static_cast<uint64_t>(place) * key;
  uint64_t x = start;
  for (int round = 0; round < 4; ++round)
    x = std::rotl(x * x + start + round % 2 * key, 32);
  return static_cast<uint32_t>(x) < std::ldexp(rate, 32) ? 0 : 1 / (1 - rate);
}

void SaveForward(const OpCall& call, absl::string_view op, size_t count,
                 ValueList& inputs) {
  const OpDef& forward = **FindOp(op);
  Specs specs(count);
  ValueList values(count);
  for (size_t i = 0; i < count; ++i) {
    const int id = call.declaration.inputs[i];
    if (id == kAbsent) continue;
    specs[i] = call.SpecOf(
        id, Layout::Replicated(call.declaration.tensors[id].dims.size()));
    values[i] = inputs[i];
  }
  Attrs attrs;
  for (const auto& attr : call.attrs) {
    if (std::ranges::count(forward.attrs, attr.first, &AttrDef::name) > 0)
      attrs.push_back(attr);
  }
  const absl::StatusOr<OpCall> made = Declare(forward, specs, attrs);
  if (!made.ok()) return;
  absl::StatusOr<ValueList> results = ComputeReference(*made, values);
  for (size_t i = 0; results.ok() && i < inputs.size(); ++i) {
    const int id = made->FindTensor(OperandName(call.op->inputs, i));
    if (inputs[i] && id != kAbsent && (*results)[id])
      inputs[i] = (*results)[id];
  }
}

Example Shaped(std::initializer_list<Shape> shapes, Attrs attrs) {
  Example example{.attrs = std::move(attrs)};
  for (const Shape& shape : shapes)
    example.inputs.emplace_back(Example::Input{shape});
  return example;
}

void AddPair(References& references, const std::string& op, Reference forward,
             Reference gradient) {
  gradient.examples = [op, make = forward.examples](const Sizes& sizes,
                                                    DType dtype) {
    std::vector<Example> examples;
    for (const Example& call : make(sizes, dtype)) {
      auto example = GradientExample(op, call, dtype);
      if (example.ok()) examples.push_back(*std::move(example));
    }
    return examples;
  };
  references.emplace_back(op, std::move(forward));
  if (!HasOp(op + "_grad")) return;
  references.emplace_back(op + "_grad", std::move(gradient));
}

}  // namespace shardwise
