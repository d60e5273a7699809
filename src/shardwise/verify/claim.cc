// Checks a claimed rule with no help from ours.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/op_plan.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/request_json.h"
#include "shardwise/verify/compare.h"
#include "shardwise/verify/plan_checker.h"

namespace shardwise {
namespace {

// Small tensors can agree by chance, so they are drawn several times.
constexpr int kDraws = 4;
constexpr double kSmallBytes = 0x1p20;

struct Claim {
  const Specs& inputs;
  const Specs& outputs;
  Mesh mesh;
  Oracle oracle;
  std::vector<std::string> names;  // Of the outputs.
  TensorIds expected;              // Their places among the oracle's values.
  // The unsharded computation, on one rank's shards.
  std::function<absl::StatusOr<Arrays>(const Arrays&, int rank)> run;
};

std::string ArrayText(DType dtype, const Shape& shape) {
  return absl::StrCat(Name(dtype), ShapeText(shape));
}

// Runs every rank, unless one cannot make what is claimed of it.
absl::StatusOr<std::optional<Failure>> RunRanks(const Claim& claim,
                                                const ShardedInputs& inputs,
                                                std::vector<Shards>& outputs) {
  for (int rank = 0; rank < claim.mesh.num_devices(); ++rank) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    Arrays local(claim.inputs.size());
    for (size_t i = 0; i < local.size(); ++i) {
      if (!claim.inputs[i]) continue;
      SW_ASSIGN_OR_RETURN(local[i], inputs(i, rank));
    }
    absl::StatusOr<Arrays> made = claim.run(local, rank);
    if (absl::IsInvalidArgument(made.status())) {
      return Failure{.message = absl::StrCat("the kernel refuses its shards: ",
                                             made.status().message()),
                     .rank = rank};
    }
    SW_RETURN_IF_ERROR(made.status());
    made->resize(claim.outputs.size());
    for (size_t i = 0; i < claim.outputs.size(); ++i) {
      const std::optional<TensorSpec>& spec = claim.outputs[i];
      const std::optional<Array>& array = (*made)[i];
      if (!spec) continue;
      if (!array || array->shape() != spec->LocalShape(rank)) {
        return Failure{
            .message = absl::StrCat(
                "the kernel makes ", claim.names[i], " as ",
                array ? ArrayText(array->dtype(), array->shape()) : "nothing",
                ", but the claim gives this rank ",
                ArrayText(spec->dtype(), spec->LocalShape(rank))),
            .tensor = claim.names[i],
            .rank = rank};
      }
      outputs[i].push_back(*array);
    }
  }
  return std::nullopt;
}

absl::StatusOr<Comparison> TryOnce(const Claim& claim, const Trial& trial,
                                   Random& random) {
  SW_ASSIGN_OR_RETURN(const ShardedInputs inputs,
                      ShardedInputs::Draw(trial, claim.inputs, random));
  std::vector<Shards> shards(claim.outputs.size());
  Comparison all;
  SW_ASSIGN_OR_RETURN(all.failure, RunRanks(claim, inputs, shards));
  for (size_t i = 0; i < shards.size() && !all.failure; ++i) {
    const std::optional<TensorSpec>& spec = claim.outputs[i];
    if (!spec) continue;
    const std::optional<Values>& values = trial.expected[claim.expected[i]];
    if (!values) continue;
    Comparison one = Compare({claim.names[i], *spec, *values, trial.tolerance,
                              trial.scales[claim.expected[i]]},
                             shards[i]);
    all = {std::move(one.failure), std::max(all.error, one.error),
           all.compared || one.compared};
  }
  return all;
}

absl::Status TryDraws(const Claim& claim, const VerifyOptions& options,
                      Report& report) {
  if (absl::c_none_of(claim.outputs,
                      [](auto& spec) { return spec.has_value(); })) {
    return Invalid("a claim needs the layout of at least one output");
  }
  // Claims have the limits of plans: on devices, memory and reductions.
  ProgramBuilder builder(claim.mesh, nullptr);
  for (const Specs* specs : {&claim.inputs, &claim.outputs}) {
    for (const auto& spec : *specs) {
      if (spec) builder.AddInput("a claimed tensor", *spec);
    }
  }
  const Backend backend{options.backend.device};
  SW_RETURN_IF_ERROR(CheckExecutable(builder.program(), backend));
  SW_RETURN_IF_ERROR(CheckRoom(claim.oracle, builder.program(), backend));

  Random random(options.seed);
  bool compared = false;
  bool exact = true;
  const int draws = claim.oracle.bytes < kSmallBytes ? kDraws : 1;
  for (int draw = 0; draw < draws && report.failed == 0; ++draw) {
    SW_ASSIGN_OR_RETURN(const Trial trial,
                        Trial::Draw(claim.oracle, claim.inputs,
                                    backend.device->arithmetic(), random));
    SW_ASSIGN_OR_RETURN(Comparison result, TryOnce(claim, trial, random));
    compared |= result.compared;
    exact &= trial.integers;
    report.max_error = std::max(report.max_error, result.error);
    report.tolerance = std::max(report.tolerance, trial.tolerance);
    if (result.failure) {
      result.failure->step = "the unsharded kernel on each shard";
      result.failure->card = backend.device->Card(result.failure->rank);
      report.Fail(*std::move(result.failure));
    }
  }
  if (!compared && report.failed == 0) {
    report.Skip("the outputs hold no number to compare");
  } else {
    report.cases = 1;
    report.exact_cases = exact ? 1 : 0;
  }
  return absl::OkStatus();
}

absl::Status Judge(const Claim& claim, const VerifyOptions& options,
                   Report& report) {
  return UnlessOutOfMemory([&] { return TryDraws(claim, options, report); });
}

// The op on one device, as a framework's plain kernel would run it.
absl::StatusOr<Plan> PlanAlone(const OpCall& call, const Specs& inputs,
                               const Specs& outputs, const Backend& backend,
                               int rank) {
  Specs specs = inputs;
  for (std::optional<TensorSpec>& spec : specs) {
    if (!spec) continue;
    SW_ASSIGN_OR_RETURN(spec, TensorSpec::Replicated(spec->LocalShape(rank),
                                                     Mesh(), spec->dtype()));
  }
  Attrs attrs = call.attrs;
  for (size_t i = 0; i < attrs.size(); ++i) {
    if (call.op->attrs[i].type != AttrType::kShape) continue;
    const size_t index = OutputShapedBy(*call.op, call.op->attrs[i]);
    if (index >= outputs.size()) continue;
    const std::optional<TensorSpec>& output = outputs[index];
    if (!output) continue;
    const Shape shape = output->LocalShape(rank);
    attrs[i].second = std::vector(shape.begin(), shape.end());
  }
  SW_ASSIGN_OR_RETURN(Plan plan, InferForward(call.op->name, specs, attrs));
  SW_RETURN_IF_ERROR(CheckExecutable(plan.source().program(), backend));
  return plan;
}

absl::StatusOr<Arrays> RunAlone(const Program& program, const Arrays& arrays,
                                const Backend& backend, int rank) {
  const auto input = [&](size_t i, int /*rank*/) -> absl::StatusOr<Array> {
    return arrays[i].value_or(Array());
  };
  SW_ASSIGN_OR_RETURN(const Execution execution,
                      Execute(program, input, backend, {.first_rank = rank}));
  Arrays results(execution.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!execution.outputs[i].empty()) results[i] = execution.outputs[i][0];
  }
  return results;
}

// The caller's function on global values, with floats as float64.
absl::StatusOr<ValueList> CallOnValues(const ArrayFunction& function,
                                       const Specs& inputs,
                                       const Specs& outputs,
                                       const ValueList& values) {
  Arrays arrays(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& spec = inputs[i];
    const auto& drawn = values[i];
    if (!spec || !drawn) continue;
    const DType dtype =
        IsFloat(spec->dtype()) ? DType::kFloat64 : spec->dtype();
    SW_ASSIGN_OR_RETURN(arrays[i],
                        Array::FromDoubles(dtype, drawn->shape, drawn->data));
  }
  SW_ASSIGN_OR_RETURN(Arrays made, function(arrays));
  made.resize(outputs.size());
  ValueList results(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto& spec = outputs[i];
    const auto& array = made[i];
    if (!spec) continue;
    if (!array || array->shape() != spec->shape()) {
      return Invalid("output ", i, " is claimed with shape ",
                     ShapeText(spec->shape()),
                     ", but on the global inputs the function gives ",
                     array ? ShapeText(array->shape()) : "no such output");
    }
    results[i] = Values{array->shape(), array->ToDoubles()};
  }
  return results;
}

}  // namespace

absl::StatusOr<Report> CheckClaim(absl::string_view op, const Specs& inputs,
                                  const Specs& outputs, const Attrs& attrs,
                                  const VerifyOptions& options) {
  SW_ASSIGN_OR_RETURN(const OpCall call, Declare(op, inputs, attrs));
  SW_RETURN_IF_ERROR(CheckOutputs(call, outputs));
  Claim claim{inputs, outputs, call.mesh};
  SW_ASSIGN_OR_RETURN(claim.oracle, Oracle::For(call));
  claim.expected = call.declaration.outputs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    claim.names.push_back(OperandName(call.op->outputs, i));
  }
  const Backend backend{options.backend.device};
  // By the local shapes, which most ranks share.
  absl::flat_hash_map<std::vector<Shape>, Plan> plans;
  claim.run = [&](const Arrays& arrays, int rank) -> absl::StatusOr<Arrays> {
    std::vector<Shape> shapes;
    for (const Specs* specs : {&inputs, &outputs}) {
      for (const auto& spec : *specs) {
        if (spec) shapes.push_back(spec->LocalShape(rank));
      }
    }
    auto known = plans.find(shapes);
    if (known == plans.end()) {
      SW_ASSIGN_OR_RETURN(Plan plan,
                          PlanAlone(call, inputs, outputs, backend, rank));
      known = plans.emplace(std::move(shapes), std::move(plan)).first;
    }
    return RunAlone(known->second.source().program(), arrays, backend, rank);
  };
  Report report = NewReport(absl::StrCat("claim for ", op), options);
  SW_RETURN_IF_ERROR(WithContext(Judge(claim, options, report), op));
  for (Failure& failure : report.failures) {
    failure.request = RequestJson(Request{.op = std::string(op),
                                          .inputs = inputs,
                                          .attrs = call.attrs,
                                          .outputs = outputs,
                                          .claim = true},
                                  options.seed);
  }
  return report;
}

absl::StatusOr<Report> CheckClaim(const ArrayFunction& function,
                                  const Specs& inputs, const Specs& outputs,
                                  uint64_t seed) {
  Claim claim{inputs, outputs};
  Oracle& oracle = claim.oracle;
  // Nothing is known of the function, so it is allowed a few stages, each of
  // which may sum over a whole tensor.
  oracle.stages = 4;
  oracle.domains.resize(inputs.size());
  bool has_mesh = false;
  for (const Specs* specs : {&inputs, &outputs}) {
    for (const auto& spec : *specs) {
      if (!spec) continue;
      if (std::exchange(has_mesh, true) && spec->mesh() != claim.mesh) {
        return Invalid("the claim uses mesh ", claim.mesh.ToString(),
                       " and mesh ", spec->mesh().ToString(),
                       "; put all operands on one mesh");
      }
      claim.mesh = spec->mesh();
      const auto size = static_cast<double>(NumElements(spec->shape()));
      oracle.Involve(spec->dtype());
      oracle.length = std::max(oracle.length, size);
      oracle.bytes += 3 * sizeof(double) * size;
    }
  }
  oracle.compute = [&](const ValueList& values) {
    return CallOnValues(function, inputs, outputs, values);
  };
  for (int i = 0; i < std::ssize(outputs); ++i) {
    claim.names.push_back(outputs.size() == 1 ? "out" : absl::StrCat("out", i));
    claim.expected.push_back(i);
  }
  claim.run = [&](const Arrays& arrays, int /*rank*/) {
    return function(arrays);
  };
  const VerifyOptions options{.seed = seed};
  Report report = NewReport("claim for a function", options);
  SW_RETURN_IF_ERROR(Judge(claim, options, report));
  return report;
}

}  // namespace shardwise
