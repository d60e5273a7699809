#include "shardwise/verify/trial.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/limits.h"
#include "shardwise/verify/inputs.h"

namespace shardwise {
namespace {

// A tensor's scale is the largest of at least this many of its values, since a
// few may all be small by cancellation.
constexpr size_t kScaleSamples = 32;

ValueList DrawInputs(const Oracle& oracle, const Specs& inputs, bool integers,
                     double density, Random& random) {
  ValueList values(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const auto& spec = inputs[i]) {
      values[i] =
          DrawValues(*spec, oracle.domains[i], integers, density, random);
    }
  }
  return values;
}

double LargestOfAll(const ValueList& list) {
  double largest = 0;
  for (const auto& values : list) {
    if (values) largest = std::max(largest, LargestMagnitude(*values));
  }
  return largest;
}

// A bound on every partial sum, on any rank and under any strategy. It comes
// from the sizes alone where that is below `limit`.
absl::StatusOr<double> BoundSums(const Oracle& oracle, const Specs& inputs,
                                 const ValueList& values, double limit) {
  double quick = oracle.length;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& spec = inputs[i];
    const auto& drawn = values[i];
    if (!spec || !drawn || oracle.domains[i].kind == Domain::kIndex) continue;
    quick *= 1 + LargestMagnitude(*drawn) + ShareExcess(*spec, true);
  }
  if (quick <= limit) return quick;
  ValueList magnitudes = values;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& spec = inputs[i];
    auto& drawn = magnitudes[i];
    if (!spec || !drawn || oracle.domains[i].kind == Domain::kIndex) continue;
    const double excess = ShareExcess(*spec, true);
    for (double& value : drawn->data) {
      value = value == 0 ? 0 : std::abs(value) + excess;
    }
  }
  SW_ASSIGN_OR_RETURN(const ValueList bounds, oracle.compute(magnitudes));
  return LargestOfAll(bounds);
}

// Thins out integers until every sum fits the dtype. False if none are left.
absl::StatusOr<bool> DrawIntegers(const Oracle& oracle, const Specs& inputs,
                                  Random& random, Trial& trial) {
  const double limit = std::ldexp(1, Precision(oracle.coarsest));
  double density = 1;
  for (int attempt = 0; attempt < 12; ++attempt) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    trial.inputs = DrawInputs(oracle, inputs, true, density, random);
    SW_ASSIGN_OR_RETURN(const double bound,
                        BoundSums(oracle, inputs, trial.inputs, limit));
    if (bound <= limit) {
      SW_ASSIGN_OR_RETURN(trial.expected, oracle.compute(trial.inputs));
      return density == 1 || LargestOfAll(trial.expected) > 0;
    }
    density *= 0.8 * std::sqrt(limit / bound);
  }
  return false;
}

}  // namespace

absl::Status Trial::MeasureScales(
    const Oracle& oracle, const std::function<ValueList()>& other_inputs) {
  size_t fewest = kScaleSamples;
  for (const auto& values : expected) {
    scales.push_back(values ? LargestMagnitude(*values) : 0);
    if (values && !values->data.empty()) {
      fewest = std::min(fewest, values->data.size());
    }
  }
  double spent = oracle.bytes;
  for (size_t seen = fewest;
       !integers && seen < kScaleSamples && spent < 0x1p26;
       seen += fewest, spent += oracle.bytes) {
    SW_ASSIGN_OR_RETURN(const ValueList more, oracle.compute(other_inputs()));
    for (size_t i = 0; i < std::min(more.size(), scales.size()); ++i) {
      const std::optional<Values>& values = more[i];
      if (values && seen / fewest * values->data.size() < kScaleSamples) {
        scales[i] = std::max(scales[i], LargestMagnitude(*values));
      }
    }
  }
  return absl::OkStatus();
}

double LargestMagnitude(const Values& values) {
  double largest = 0;
  for (double value : values.data) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

void Oracle::Involve(DType dtype) {
  if (Precision(dtype) < Precision(coarsest)) coarsest = dtype;
}

absl::StatusOr<Oracle> Oracle::For(const OpCall& call) {
  SW_ASSIGN_OR_RETURN(const Reference* reference, FindReference(call.op->name));
  const Declaration& declaration = call.declaration;
  Oracle oracle{
      .compute =
          [&call](const ValueList& in) { return ComputeReference(call, in); },
      .exact = reference->exact && reference->exact(call),
      .stages = static_cast<int>(declaration.stages.size())};
  for (size_t i = 0; i < declaration.inputs.size(); ++i) {
    oracle.domains.push_back(
        reference->domain
            ? reference->domain(call, OperandName(call.op->inputs, i))
            : Domain());
    const int id = declaration.inputs[i];
    if (id != kAbsent && oracle.domains[i].kind == Domain::kIndex &&
        oracle.domains[i].limit == 0 &&
        NumElements(declaration.tensors[id].shape()) > 0) {
      return Invalid(declaration.tensors[id].name,
                     " indexes a dim of size 0, so it has no valid values to "
                     "check with; give that dim a size");
    }
  }
  for (const TensorDecl& tensor : declaration.tensors) {
    oracle.Involve(tensor.dtype);
    oracle.bytes +=
        2.0 * sizeof(double) * static_cast<double>(NumElements(tensor.shape()));
  }
  for (const Stage& stage : declaration.stages) {
    const FactorSet summed =
        stage.factors & ~declaration.tensors[stage.output].factors;
    double length = 1;
    for (int f = 0; f < std::ssize(declaration.factors); ++f) {
      if (HasFactor(summed, f))
        length *= static_cast<double>(declaration.factors[f].size);
    }
    oracle.length = std::max(oracle.length, length);
  }
  return oracle;
}

double Oracle::Tolerance(const Arithmetic& arithmetic, int shared) const {
  const double storing = std::ldexp(2.0 + stages, -Precision(coarsest));
  const double summing = std::ldexp(8.0 * stages + 2 * std::sqrt(length),
                                    -Precision(Accumulator(coarsest)));
  const double multiplying =
      coarsest == DType::kFloat64 ? 0 : 4 * arithmetic.gemm_error;
  return (storing + summing + multiplying) * (1 + shared);
}

absl::StatusOr<Trial> Trial::Draw(const Oracle& oracle, const Specs& inputs,
                                  const Arithmetic& arithmetic,
                                  Random& random) {
  const auto shared = static_cast<int>(absl::c_count_if(inputs, [](auto& spec) {
    return spec && ShareExcess(*spec, false) > 0;
  }));
  Trial trial;
  if (oracle.exact && arithmetic.exact_on_integers) {
    SW_ASSIGN_OR_RETURN(trial.integers,
                        DrawIntegers(oracle, inputs, random, trial));
  }
  if (!trial.integers) {
    trial.inputs = DrawInputs(oracle, inputs, false, 1, random);
    SW_RETURN_IF_ERROR(CheckInterrupt());
    SW_ASSIGN_OR_RETURN(trial.expected, oracle.compute(trial.inputs));
    trial.tolerance = oracle.Tolerance(arithmetic, shared);
  }
  SW_RETURN_IF_ERROR(trial.MeasureScales(
      oracle, [&] { return DrawInputs(oracle, inputs, false, 1, random); }));
  return trial;
}

absl::Status CheckRoom(const Oracle& oracle, const Program& program,
                       const Backend& backend) {
  double bytes = oracle.bytes + ExecutionBytes(program, backend);
  for (int slot : program.inputs) {
    if (slot == kAbsent) continue;
    const TensorSpec& spec = program.slots[slot].spec;
    bytes += static_cast<double>(NumElements(spec.shape())) *
             (8.0 + SizeOf(spec.dtype())) *
             spec.mesh().Count(spec.layout().partial);
  }
  // A comparison holds two terms of a shard in float64.
  int64_t largest = 0;
  for (const Slot& slot : program.slots) {
    largest = std::max(largest, NumElements(slot.spec.LocalSlices(0)));
  }
  return CheckMemory(bytes + 16 * static_cast<double>(largest),
                     "the check against a float64 reference");
}

absl::StatusOr<ShardedInputs> ShardedInputs::Draw(const Trial& trial,
                                                  const Specs& specs,
                                                  Random& random) {
  ShardedInputs inputs;
  inputs.specs_.resize(specs.size());
  inputs.shares_.resize(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    const auto& spec = specs[i];
    if (!spec) continue;
    const auto& values = trial.inputs[i];
    if (!values) continue;
    inputs.specs_[i] = *spec;
    SW_ASSIGN_OR_RETURN(inputs.shares_[i],
                        DrawShares(*spec, *values, trial.integers, random));
  }
  return inputs;
}

absl::StatusOr<Array> ShardedInputs::operator()(size_t input, int rank) const {
  const TensorSpec& spec = specs_[input];
  const int position = spec.mesh().IndexInGroup(rank, spec.layout().partial);
  return shares_[input][position].Slice(spec.LocalSlices(rank));
}

}  // namespace shardwise
