#include "shardwise/rule/op.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/rule/rule.h"
#include "shardwise/rule/unknown_sizes.h"

namespace shardwise {
namespace {

// The inputs' common mesh, if the right ones are there.
absl::StatusOr<Mesh> CheckInputs(const OpDef& op, const Specs& inputs,
                                 const std::optional<Mesh>& given) {
  if (op.inputs.empty()) {
    if (!inputs.empty()) return Invalid("takes no inputs");
    if (!given)
      return Invalid("has no inputs, so give its mesh or pin its output");
    return *given;
  }
  const bool variadic = IsVariadic(op.inputs);
  const size_t most = variadic ? size_t{kMaxOperands} : op.inputs.size();
  if (inputs.size() > most) {
    return Invalid("takes at most ", most, " inputs (",
                   absl::StrJoin(op.inputs, ", "), "), not ", inputs.size());
  }
  const Mesh* mesh = nullptr;
  size_t first = 0;
  for (size_t i = 0; i < std::max(inputs.size(), op.inputs.size()); ++i) {
    if (i >= inputs.size() || !inputs[i]) {
      if (absl::StrContains(op.inputs[std::min(i, op.inputs.size() - 1)], '?'))
        continue;
      return Invalid("input ", OperandName(op.inputs, i),
                     " is missing; the inputs are ",
                     absl::StrJoin(op.inputs, ", "));
    }
    const Mesh& other = inputs[i]->mesh();
    if (mesh == nullptr) {
      mesh = &other;
      first = i;
    } else if (other != *mesh) {
      const auto [one, another] = Contrast(*mesh, other);
      return Invalid(OperandName(op.inputs, first), " is on mesh ", one,
                     " but ", OperandName(op.inputs, i), " is on mesh ",
                     another, "; reshard all operands to one mesh");
    }
    SW_RETURN_IF_ERROR(CheckOperand(inputs[i]->layout()));
  }
  if (mesh == nullptr) return Invalid("give at least one input");
  if (given && *given != *mesh) {
    const auto [one, another] = Contrast(*mesh, *given);
    return Invalid("the inputs are on mesh ", one, ", not on mesh ", another);
  }
  return *mesh;
}

absl::Status RunRule(const Specs& inputs, OpCall& call) {
  Rule rule(inputs, call);
  call.op->declare(rule);
  return rule.Finish();
}

// "; did you mean trans_y=True?", if flipping one flag mends the call.
std::string SuggestFlag(const Specs& inputs, const OpCall& failed) {
  for (size_t i = 0; i < failed.attrs.size(); ++i) {
    const bool* flag = std::get_if<bool>(&failed.attrs[i].second);
    if (flag == nullptr) continue;
    OpCall trial{.op = failed.op, .attrs = failed.attrs, .mesh = failed.mesh};
    auto& [name, value] = trial.attrs[i];
    value = !*flag;
    if (RunRule(inputs, trial).ok()) {
      return absl::StrCat("; did you mean ", name, "=", AttrText(value), "?");
    }
  }
  return "";
}

absl::StatusOr<OpCall> DeclareCall(const OpDef& op, const Specs& inputs,
                                   const Attrs& attrs,
                                   const std::optional<Mesh>& on) {
  SW_ASSIGN_OR_RETURN(Mesh mesh, CheckInputs(op, inputs, on));
  SW_ASSIGN_OR_RETURN(Attrs resolved, ResolveAttrs(op.attrs, attrs));
  OpCall call{.op = &op, .attrs = std::move(resolved), .mesh = std::move(mesh)};
  if (HasUnknownSizes(inputs, call)) return DeclareUnknown(inputs, call);
  const absl::Status status = RunRule(inputs, call);
  if (status.ok()) return call;
  return Invalid(status.message(), SuggestFlag(inputs, call));
}

}  // namespace

int OpCall::FindTensor(absl::string_view name) const {
  for (int id = 0; id < std::ssize(declaration.tensors); ++id) {
    if (declaration.tensors[id].name == name) return id;
  }
  for (size_t i = 0; i < declaration.outputs.size(); ++i) {
    if (OperandName(op->outputs, i) == name) return declaration.outputs[i];
  }
  return kAbsent;
}

TensorSpec OpCall::SpecOf(int tensor, const Layout& layout) const {
  const TensorDecl& declared = declaration.tensors[tensor];
  return {declared.Masked(declared.shape()), declared.dtype,
          DistAttr(mesh, layout)};
}

std::optional<Attrs> WithFloat32Terms(const OpCall& call) {
  const bool* flag = FindAttr<bool>(call.attrs, kFloat32Terms);
  if (flag == nullptr || *flag ||
      !IsHalf(call.declaration.tensors[call.declaration.outputs[0]].dtype)) {
    return std::nullopt;
  }
  Attrs attrs = call.attrs;
  for (auto& [name, value] : attrs) {
    if (name == kFloat32Terms) value = true;
  }
  return attrs;
}

absl::StatusOr<OpCall> Declare(absl::string_view op, const Specs& inputs,
                               const Attrs& attrs,
                               const std::optional<Mesh>& on) {
  SW_ASSIGN_OR_RETURN(const OpDef* def, FindOp(op));
  return Declare(*def, inputs, attrs, on);
}

absl::StatusOr<OpCall> Declare(const OpDef& op, const Specs& inputs,
                               const Attrs& attrs,
                               const std::optional<Mesh>& on) {
  absl::StatusOr<OpCall> call = DeclareCall(op, inputs, attrs, on);
  if (!call.ok()) call = WithContext(call.status(), op.name);
  return call;
}

}  // namespace shardwise
