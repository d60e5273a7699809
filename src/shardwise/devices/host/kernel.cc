#include "shardwise/devices/host/kernel.h"

#include "shardwise/base/registry.h"
#include "shardwise/base/status.h"

namespace shardwise::host {
namespace {

// Never destroyed: a kernel may hold objects of an interpreter that ends first.
Registry<Kernel>& Kernels() {
  static auto* const kernels = new Registry<Kernel>;
  return *kernels;
}

absl::Status CheckSize(const Operand& operand) {
  if (!operand.present() ||
      NumElements(operand.shape) == operand.buffer->size()) {
    return absl::OkStatus();
  }
  return Invalid(operand.tensor->name, " has local shape ",
                 ShapeText(operand.shape), ", but its buffer holds ",
                 operand.buffer->size(), " elements");
}

}  // namespace

absl::Status HostBuffer::MakeDense() {
  if (box_.empty()) return absl::OkStatus();
  SW_ASSIGN_OR_RETURN(array_, array_.Slice(box_));
  box_.clear();
  return absl::OkStatus();
}

absl::Status CheckOperands(const KernelCall& call, DTypeSet dtypes) {
  if (!call.inputs.empty() && call.inputs[0].present() &&
      (dtypes & SetOf(call.inputs[0].dtype())) == 0) {
    return Invalid("does not take ", Name(call.inputs[0].dtype()));
  }
  for (const Operand& input : call.inputs) SW_RETURN_IF_ERROR(CheckSize(input));
  return CheckSize(call.output);
}

absl::Status CheckTerms(Reduce reduce, const Buffer& terms, int64_t size) {
  if (terms.size() % size != 0) {
    return Invalid(terms.size(),
                   " elements are not a whole number of terms of ", size);
  }
  if (reduce == Reduce::kAvg && !IsFloat(terms.dtype())) {
    return Invalid("avg is for floats, not ", Name(terms.dtype()));
  }
  return absl::OkStatus();
}

absl::Status RegisterKernel(std::string name, Kernel kernel) {
  if (!kernel.run) return Invalid("kernel ", Quoted(name), " has no function");
  if (Kernels().Add(name, std::move(kernel))) return absl::OkStatus();
  return Invalid("the host device already has a kernel named ", Quoted(name));
}

const Kernel* FindKernel(absl::string_view name) {
  return Kernels().Find(name);
}

}  // namespace shardwise::host
