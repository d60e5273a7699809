#include "shardwise/devices/host/loop_kernel.h"

#include <algorithm>

#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"

namespace shardwise::host {
namespace {

// Gathers each factor's size, and its stride in each operand.
class FactorDims {
 public:
  FactorDims(const KernelCall& call, LoopDims& dims)
      : call_(call), dims_(dims) {}

  // False if the operand's shape does not fit its dims or the earlier operands.
  // Without `strides` it is dense.
  bool Add(const Operand& operand, int slot, const Shape& strides = {}) {
    if (operand.shape.size() != operand.tensor->dims.size()) return false;
    int64_t stride = 1;
    for (size_t d = operand.shape.size(); d-- > 0;) {
      const auto factors = operand.tensor->dims[d].factors();
      int64_t covered = 1;
      if (!strides.empty()) stride = strides[d];
      for (size_t f = factors.size(); f-- > 0;) {
        const int64_t size = factors.size() == 1
                                 ? operand.shape[d]
                                 : call_.factors[factors[f]].size;
        if (!AddFactor(factors[f], size, slot, stride)) return false;
        covered = SaturatingMultiply(covered, size);
        // Nothing is read from an empty operand, so any stride serves.
        stride = operand.buffer->size() > 0 ? stride * size : 1;
      }
      if (covered != operand.shape[d]) return false;
    }
    return true;
  }

 private:
  static constexpr int kNoDim = -1;

  bool AddFactor(int factor, int64_t size, int slot, int64_t stride) {
    if (!HasFactor(seen_, factor)) {
      seen_ |= FactorSet{1} << factor;
      dim_of_[factor] =
          static_cast<int8_t>(size == 1 ? kNoDim : std::ssize(dims_));
      if (size != 1) dims_.push_back({size});
    }
    if (dim_of_[factor] == kNoDim) return size == 1;
    LoopDim& dim = dims_[dim_of_[factor]];
    dim.strides[slot] += stride;  // A factor on two dims reads the diagonal.
    return dim.size == size;
  }

  const KernelCall& call_;
  LoopDims& dims_;
  FactorSet seen_ = 0;
  std::array<int8_t, kMaxFactors> dim_of_{};
};

absl::Status Misfit(const Operand& operand) {
  return Invalid(operand.tensor->name, " has local shape ",
                 ShapeText(operand.shape),
                 ", which does not fit the other operands");
}

absl::Status Run(const LoopKernel& kernel, const KernelCall& call) {
  const Formula& formula = kernel.formula;
  Loop loop;
  SW_RETURN_IF_ERROR(FollowFactors(
      call, absl::MakeSpan(kernel.needs).first(formula.num_inputs), loop));
  SW_RETURN_IF_ERROR(
      CheckLoop(call, loop, kernel.reduce.has_value(), kernel.num_constants));
  RunLoop(loop, {.formula = formula.float64 != nullptr ? &formula : nullptr,
                 .constants = call.stage->constants.data(),
                 .cost = kernel.cost,
                 .reduce = kernel.reduce.value_or(Reduce::kSum)});
  return absl::OkStatus();
}

}  // namespace

void* HostAddress(const BufferPtr& buffer) {
  return const_cast<std::byte*>(static_cast<const HostBuffer&>(*buffer).data());
}

absl::Status FollowFactors(const KernelCall& call, absl::Span<const Need> needs,
                           Loop& loop, AddressOf address) {
  if (call.inputs.size() > needs.size()) {
    return Invalid("takes at most ", needs.size(), " inputs, but has ",
                   call.inputs.size());
  }
  FactorDims dims(call, loop.dims);
  for (int i = 0; i < std::ssize(needs); ++i) {
    if (i < std::ssize(call.inputs) && call.inputs[i].present()) {
      const Operand& input = call.inputs[i];
      const Shape strides =
          address == HostAddress
              ? static_cast<const HostBuffer&>(*input.buffer).strides()
              : Shape();
      if (!dims.Add(input, i, strides)) return Misfit(input);
      loop.inputs.push_back({address(input.buffer), input.dtype()});
    } else if (needs[i] == Need::kGiven) {
      return Invalid("input ", i, " is missing");
    } else {
      loop.inputs.push_back(needs[i] == Need::kOrOne ? kOneInput : kZeroInput);
    }
  }
  if (!dims.Add(call.output, kOutput)) return Misfit(call.output);
  int64_t written = 1;
  for (const LoopDim& dim : loop.dims) {
    if (dim.strides[kOutput] != 0) written *= dim.size;
  }
  if (written != call.output.buffer->size()) {
    return Invalid(call.output.tensor->name, " has one factor on two dims");
  }
  loop.output = address(call.output.buffer);
  loop.output_dtype = call.output.dtype();
  return absl::OkStatus();
}

absl::Status CheckLoop(const KernelCall& call, const Loop& loop, bool reduces,
                       size_t num_constants) {
  if (call.stage->constants.size() < num_constants) {
    return Invalid("needs ", num_constants, " constants, but has ",
                   call.stage->constants.size());
  }
  const auto reduced = [](const LoopDim& dim) {
    return dim.strides[kOutput] == 0;
  };
  if (!reduces && std::ranges::any_of(loop.dims, reduced)) {
    return Invalid("does not reduce, but ", call.output.tensor->name,
                   " lacks a factor of its inputs");
  }
  return absl::OkStatus();
}

LoopKernelRegistration::LoopKernelRegistration(LoopKernels (*table)()) {
  const LoopKernels kernels = table();
  for (size_t i = 0; i < kernels.size(); ++i) {
    const auto run = [table, i](const KernelCall& call) {
      return Run(table()[i], call);
    };
    RegisterKernel(kernels[i].name, {.dtypes = kernels[i].dtypes,
                                     .run = run,
                                     .takes_strides = true,
                                     .reentrant = true})
        .IgnoreError();
  }
}

}  // namespace shardwise::host
