#include "shardwise/verify/reference.h"

#include "shardwise/base/interrupt.h"
#include "shardwise/base/registry.h"
#include "shardwise/base/status.h"
#include "shardwise/verify/floats.h"

namespace shardwise {
namespace {

Registry<Reference>& References() {
  static auto* const references = new Registry<Reference>;
  return *references;
}

}  // namespace

const Values* ReferenceCall::input(absl::string_view name) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const std::optional<Values>& values = inputs_[i];
    if (values && OperandName(call_.op->inputs, i) == name) return &*values;
  }
  return nullptr;
}

void ReferenceCall::Set(absl::string_view name, Values values) {
  const int id = call_.FindTensor(name);
  if (id != kAbsent) results_[id] = std::move(values);
}

bool ReferenceCall::Interrupted() {
  status.Update(CheckInterrupt());
  return !status.ok();
}

absl::StatusOr<Specs> Example::InputsOn(const Mesh& mesh, DType dtype) const {
  Specs specs;
  for (const auto& input : inputs) {
    specs.emplace_back();
    if (!input) continue;
    SW_ASSIGN_OR_RETURN(specs.back(),
                        TensorSpec::Replicated(input->shape, mesh,
                                               input->dtype.value_or(dtype)));
  }
  return specs;
}

absl::Status RegisterReference(std::string op, Reference reference) {
  if (!reference.compute) {
    return Invalid("the reference for ", Quoted(op), " has nothing to compute");
  }
  if (References().Add(op, std::move(reference))) return absl::OkStatus();
  return Invalid("op ", Quoted(op), " has a reference already");
}

absl::StatusOr<const Reference*> FindReference(absl::string_view op) {
  if (const Reference* reference = References().Find(op)) return reference;
  SW_ASSIGN_OR_RETURN(const OpDef* named, FindOp(op));
  if (named->name != op) return FindReference(named->name);
  return Invalid("op ", Quoted(op),
                 " has no reference to check against; register one");
}

ReferenceRegistration::ReferenceRegistration(
    std::vector<std::pair<std::string, Reference>> references) {
  for (auto& [op, reference] : references) {
    WarnOnLoad(RegisterReference(op, std::move(reference)));
  }
}

absl::StatusOr<ValueList> ComputeReference(const OpCall& call,
                                           const ValueList& inputs,
                                           double noise) {
  SW_ASSIGN_OR_RETURN(const Reference* reference, FindReference(call.op->name));
  const Declaration& declaration = call.declaration;
  ValueList results(declaration.tensors.size());
  ReferenceCall evaluation(call, inputs, results, noise);
  reference->compute(evaluation);
  SW_RETURN_IF_ERROR(evaluation.status);
  for (int id : declaration.outputs) {
    if (id != kAbsent && !results[id]) {
      return Invalid("the reference gives no ", declaration.tensors[id].name);
    }
  }
  for (size_t id = 0; id < results.size(); ++id) {
    std::optional<Values>& values = results[id];
    const TensorDecl& declared = declaration.tensors[id];
    if (values && values->shape != declared.shape()) {
      return Invalid("the reference gives ", declared.name, " the shape ",
                     ShapeText(values->shape), ", but the rule declares ",
                     ShapeText(declared.shape()));
    }
    // Draws stay within the wider integer types, but cannot within these.
    if (!values || SizeOf(declared.dtype) >= 4) continue;
    for (double& value : values->data) value = Wrapped(declared.dtype, value);
  }
  return results;
}

}  // namespace shardwise
