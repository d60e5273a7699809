#include "shardwise/verify/oracle.h"

#include <algorithm>
#include <cmath>

#include "shardwise/base/status.h"
#include "shardwise/exec/limits.h"
#include "shardwise/exec/run.h"
#include "shardwise/infer/infer.h"
#include "shardwise/verify/floats.h"

namespace shardwise {
namespace {

double Points(const Declaration& declaration, FactorSet factors) {
  double points = 1;
  for (int f = 0; f < std::ssize(declaration.factors); ++f) {
    if (HasFactor(factors, f))
      points *= static_cast<double>(declaration.factors[f].size);
  }
  return points;
}

absl::StatusOr<ValueList> RunUnsharded(const OpCall& call,
                                       const ValueList& inputs) {
  const Declaration& declaration = call.declaration;
  Specs specs(inputs.size());
  Arrays arrays(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& values = inputs[i];
    if (!values) continue;
    const DType dtype = declaration.tensors[declaration.inputs[i]].dtype;
    SW_ASSIGN_OR_RETURN(specs[i],
                        TensorSpec::Replicated(values->shape, Mesh(), dtype));
    SW_ASSIGN_OR_RETURN(arrays[i],
                        Array::FromDoubles(dtype, values->shape, values->data));
  }
  SW_ASSIGN_OR_RETURN(
      const Plan plan,
      InferForward(call.op->name, specs, call.attrs, {.mesh = Mesh()}));
  SW_ASSIGN_OR_RETURN(const RunResult result, Run(plan, arrays));
  ValueList results(declaration.tensors.size());
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    if (const auto& array = result.outputs[i])
      results[declaration.outputs[i]] =
          Values{array->shape(), array->ToDoubles()};
  }
  return results;
}

}  // namespace

absl::StatusOr<Oracle> Oracle::For(const OpCall& call, const Device& device) {
  SW_ASSIGN_OR_RETURN(const Reference* reference, FindReference(call.op->name));
  const Declaration& declaration = call.declaration;
  Oracle oracle{.compute =
                    [&call](const ValueList& in, double noise) {
                      return ComputeReference(call, in, noise);
                    },
                .arithmetic = device.arithmetic(),
                .stages = static_cast<int>(std::ranges::count(
                    declaration.stages, false, &Stage::optional)),
                .ranks = call.mesh.num_devices(),
                .points = LoopPoints(declaration),
                .exact = reference->exact && reference->exact(call),
                .continuous = reference->uses_blas,
                .foreign = !reference->marks_noise,
                .multiplies = reference->uses_blas || IsHeavy(declaration)};
  if (oracle.foreign && device.name() == "host") {
    oracle.unsharded = [&call](const ValueList& in) {
      return RunUnsharded(call, in);
    };
  }
  if (reference->prepare) {
    oracle.prepare = [&call, reference](ValueList& in) {
      reference->prepare(call, in);
    };
  }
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
    oracle.has_float16_intermediate |= tensor.dtype == DType::kFloat16 &&
                                       tensor.producer >= 0 && tensor.consumed;
    oracle.bytes +=
        kBytesAnElement * static_cast<double>(NumElements(tensor.shape()));
  }
  for (const Stage& stage : declaration.stages) {
    const TensorDecl& output = declaration.tensors[stage.output];
    const FactorSet summed = stage.factors & ~output.FactorsAsRead();
    oracle.length = std::max(oracle.length, Points(declaration, summed));
  }
  return oracle;
}

Oracle Oracle::ForReshard(const TensorSpec& spec) {
  Oracle oracle{
      .compute = [](const ValueList& inputs, double) { return inputs; },
      .domains = {Domain()},
      .stages = 0,
      .ranks = spec.mesh().num_devices(),
      .bytes = 24.0 * static_cast<double>(NumElements(spec.shape())),
      .exact = true,
      .continuous = true};
  oracle.Involve(spec.dtype());
  return oracle;
}

void Oracle::Involve(DType dtype) {
  if (Precision(dtype) >= Precision(coarsest)) return;
  coarsest = dtype;
  accumulator = Accumulator(dtype);
}

double Oracle::AccumulatorTolerance(bool mixed) const {
  const double root = std::sqrt(length);
  // The reference adds one term after another, and a kernel in blocks at worst.
  const double drift = accumulator == DType::kFloat64 ? length
                       : mixed ? 0
                               : std::min(length / 2, 32 * root);
  return (8.0 * stages + std::max(2 * root, drift)) *
         TwoTo(-Precision(accumulator));
}

double Oracle::Tolerance(bool mixed) const {
  if (stages == 0) return 0;
  const bool rounds_operands = multiplies && coarsest != DType::kFloat64;
  return (2.0 + stages) * TwoTo(-Precision(coarsest)) +
         AccumulatorTolerance(mixed) +
         (rounds_operands ? 4 * arithmetic.gemm_error : 0);
}

std::vector<Recipe> Oracle::Recipes(const Specs& inputs, bool carries,
                                    uint64_t seed) const {
  int floats = 0;
  for (const auto& spec : inputs) {
    if (!spec) continue;
    floats += IsFloat(spec->dtype()) ? 1 : 0;
    carries |= stages > 0 && HasTerms(*spec);
    // So that the calls of a sweep differ in what a short battery leaves to
    // chance.
    seed = 31 * seed + NumElements(spec->shape());
  }
  Random random(seed);
  const bool is_linear = exact && !quantises() && !is_claim;
  std::vector<Recipe> recipes = RecipesFor(is_linear    ? Battery::kLinear
                                           : is_large() ? Battery::kLarge
                                                        : Battery::kFull,
                                           floats, foreign, random);
  if (exact && arithmetic.exact_on_integers)
    recipes[0].style = Recipe::kIntegers;
  // The largest values overflow in any sum or product on the way.
  const bool takes_extremes =
      is_pointwise() || (is_claim && coarsest == DType::kFloat64);
  std::erase_if(recipes, [&](const Recipe& recipe) {
    // Zeros in one input alone show a partial that is taken for its sum.
    if (recipe.style == Recipe::kLone && recipe.lead != Recipe::kAll)
      return !is_claim;
    return recipe.is_finite()
               ? recipe.style == Recipe::kExtreme && !takes_extremes
               : (carries && recipe.style != Recipe::kNan) || quantises();
  });
  return recipes;
}

bool HasTerms(const TensorSpec& spec) {
  const Layout& layout = spec.layout();
  return !layout.partial.empty() && IsFloat(spec.dtype()) &&
         layout.reduce != Reduce::kMax && layout.reduce != Reduce::kMin;
}

double LoopPoints(const Declaration& declaration) {
  double points = 0;
  for (const Stage& stage : declaration.stages)
    points = std::max(points, Points(declaration, stage.factors));
  return points;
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
    largest = std::max(largest, NumElements(slot.spec.LocalShape(0)));
  }
  return CheckMemory(bytes + 16 * static_cast<double>(largest),
                     "the check against a float64 reference");
}

}  // namespace shardwise
