// The table of ops, and the names of their operands.
#include "shardwise/base/registry.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "shardwise/base/status.h"
#include "shardwise/rule/op.h"

namespace shardwise {
namespace {

Registry<OpDef>& TheOps() {
  static auto* const ops = new Registry<OpDef>;
  return *ops;
}

// Each with the op's own.
Registry<std::string>& SecondNames() {
  static auto* const names = new Registry<std::string>;
  return *names;
}

Registry<std::string>& Refusals() {
  static auto* const reasons = new Registry<std::string>;
  return *reasons;
}

}  // namespace

std::string OperandName(const std::vector<std::string>& names, size_t index) {
  const size_t slot = std::min(index, names.size() - 1);
  absl::string_view name = names[slot];
  const bool variadic = absl::ConsumeSuffix(&name, "*");
  absl::ConsumeSuffix(&name, "?");
  return variadic ? absl::StrCat(name, index - slot) : std::string(name);
}

absl::StatusOr<size_t> OperandIndex(const std::vector<std::string>& names,
                                    absl::string_view name,
                                    absl::string_view what) {
  std::vector<std::string> valid;
  for (size_t i = 0; i < names.size(); ++i) {
    absl::string_view stem = names[i];
    absl::string_view rest = name;
    size_t number = 0;
    if (absl::ConsumeSuffix(&stem, "*") &&
        absl::ConsumePrefix(&rest, absl::StripSuffix(stem, "?")) &&
        absl::SimpleAtoi(rest, &number) && number < kMaxOperands &&
        OperandName(names, i + number) == name) {
      return i + number;
    }
    valid.push_back(OperandName(names, i));
    if (valid.back() == name) return i;
  }
  return UnknownName(what, name, valid);
}

size_t OutputShapedBy(const OpDef& op, const AttrDef& attr) {
  const std::string gradient =
      absl::StrCat(absl::StripSuffix(attr.name, "_shape"), "_grad");
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (OperandName(op.outputs, i) == gradient) return i;
  }
  return 0;
}

absl::Status RegisterOp(OpDef op) {
  if (op.name.empty() || op.outputs.empty() || !op.declare) {
    return Invalid("op ", Quoted(op.name),
                   " needs a name, outputs and a declaration");
  }
  const std::string name = op.name;
  if (SecondNames().Find(name) != nullptr ||
      !TheOps().Add(name, std::move(op))) {
    return Invalid("an op named ", Quoted(name),
                   " exists already; choose another name");
  }
  for (const std::string& second : TheOps().Find(name)->facts.second_names)
    SecondNames().Add(second, name);
  return absl::OkStatus();
}

void RefuseOp(const std::string& name, std::string reason) {
  Refusals().Add(name, std::move(reason));
}

absl::StatusOr<const OpDef*> FindOp(absl::string_view name) {
  if (const OpDef* op = TheOps().Find(name)) return op;
  if (const std::string* own = SecondNames().Find(name)) return FindOp(*own);
  if (const std::string* reason = Refusals().Find(name))
    return Invalid("op ", Quoted(name), " has no rule: ", *reason);
  return UnknownName("op", name, Ops());
}

bool HasOp(absl::string_view own_name) {
  return TheOps().Find(own_name) != nullptr;
}

std::vector<std::string> Ops() {
  std::vector<std::string> names = TheOps().Names();
  std::erase_if(names, [](const std::string& name) {
    return !(*FindOp(name))->is_listed;
  });
  for (std::string& second : SecondNames().Names())
    names.push_back(std::move(second));
  std::ranges::sort(names);
  return names;
}

OpRegistration::OpRegistration(std::vector<OpDef> ops) {
  for (OpDef& op : ops) WarnOnLoad(RegisterOp(std::move(op)));
}

}  // namespace shardwise
