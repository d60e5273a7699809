#include "shardwise/exec/run.h"

#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/exec/mover.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/layout/reduction.h"

namespace shardwise {
namespace {

absl::Status CheckArrays(const Plan& plan, const Arrays& arrays) {
  const Operands& given = plan.given();
  const auto is_given = [](const auto& array) { return array.has_value(); };
  if (arrays.size() > given.size() &&
      std::any_of(arrays.begin() + std::ssize(given), arrays.end(), is_given)) {
    return Invalid("takes ", given.size(), " arrays (",
                   Printable(absl::StrJoin(given.names, ", ")), "), not ",
                   arrays.size());
  }
  const std::optional<Array> none;
  for (size_t i = 0; i < given.size(); ++i) {
    const std::optional<TensorSpec>& spec = given[i];
    const std::optional<Array>& array = i < arrays.size() ? arrays[i] : none;
    const auto fail = [&](const auto&... parts) {
      return Invalid("the array for ", Printable(given.names[i]), parts...);
    };
    if (!spec) {
      if (array) return fail(" has no place: the plan lacks that input");
    } else if (!array) {
      return fail(" is missing; give ", Name(spec->dtype()),
                  ShapeText(spec->shape()));
    } else if (array->shape() != spec->shape()) {
      return fail(" has shape ", ShapeText(array->shape()),
                  ", but the plan has ", ShapeText(spec->shape()),
                  "; give the global array");
    } else if (array->dtype() != spec->dtype()) {
      return fail(" is ", Name(array->dtype()), ", but the plan has ",
                  Name(spec->dtype()),
                  "; convert it, or change the spec's dtype");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Array> ShardOf(const TensorSpec& spec, const Array& global,
                              int rank) {
  const Layout& layout = spec.layout();
  if (KeepsReplicas(layout.reduce) ||
      spec.mesh().IndexInGroup(rank, layout.partial) == 0) {
    return global.Take(spec.LocalRanges(rank));
  }
  const Backend host = HostBackend();
  const Shape shape = spec.LocalShape(rank);
  SW_ASSIGN_OR_RETURN(
      const BufferPtr buffer,
      host.device->Allocate(0, spec.dtype(), NumElements(shape)));
  SW_RETURN_IF_ERROR(
      host.device->Fill(buffer, Padding(layout.reduce, spec.dtype())));
  SW_ASSIGN_OR_RETURN(const Array flat, host.device->Download(buffer));
  return flat.Reshaped(shape);
}

// The shard of `rank`, reduced with the other terms of its group.
absl::StatusOr<Array> Reduced(const TensorSpec& spec, const Shards& shards,
                              int rank) {
  const std::vector<int> group = spec.mesh().Group(rank, spec.layout().partial);
  const int64_t size = shards[rank].size();
  if (group.size() == 1 || size == 0) return shards[rank];
  SW_ASSIGN_OR_RETURN(
      Array stacked, Array::Allocate(spec.dtype(), {std::ssize(group) * size}));
  for (int i = 0; i < std::ssize(group); ++i) {
    stacked.Assign({Range{i * size, size}}, shards[group[i]].Reshaped({size}));
  }
  const Backend host = HostBackend();
  SW_ASSIGN_OR_RETURN(const BufferPtr terms, host.device->Upload(0, stacked));
  SW_ASSIGN_OR_RETURN(const BufferPtr result,
                      host.device->Allocate(0, spec.dtype(), size));
  SW_RETURN_IF_ERROR(host.device->Combine(spec.layout().reduce, terms, result));
  SW_ASSIGN_OR_RETURN(const Array flat, host.device->Download(result));
  return flat.Reshaped(shards[rank].shape());
}

absl::Status AssembleIn(Array& global, const TensorSpec& spec,
                        const Shards& shards) {
  for (int rank : spec.mesh().Group(0, spec.layout().split_axes())) {
    SW_ASSIGN_OR_RETURN(const Array part, Reduced(spec, shards, rank));
    global.Put(spec.LocalRanges(rank), part);
  }
  return absl::OkStatus();
}

// By slot: the inputs, and room for the results, so that the host need copy
// neither to cut them into shards nor to put them together.
absl::StatusOr<Arrays> GlobalsOf(const Program& program, const Arrays& inputs) {
  Arrays globals(program.slots.size());
  const auto is_whole = [&](int slot) {
    if (slot == kAbsent) return false;
    const Layout& layout = program.slots[slot].spec.layout();
    return layout.partial.empty() && layout.IsPlain() &&
           !program.slots[slot].across.varies();
  };
  for (size_t i = 0; i < std::min(inputs.size(), program.inputs.size()); ++i) {
    if (is_whole(program.inputs[i])) globals[program.inputs[i]] = inputs[i];
  }
  for (int slot : program.outputs) {
    if (!is_whole(slot) || globals[slot] || program.mesh.num_devices() == 1 ||
        program.pipeline.microbatches > 1)
      continue;
    const TensorSpec& spec = program.slots[slot].spec;
    SW_ASSIGN_OR_RETURN(globals[slot],
                        Array::Allocate(spec.dtype(), spec.shape()));
  }
  return globals;
}

absl::StatusOr<RunResult> RunPlan(const Plan& plan, const Arrays& arrays,
                                  const Backend& backend) {
  const Program& program = plan.source().program();
  SW_RETURN_IF_ERROR(CheckSizesKnown(program, "running it"));
  SW_RETURN_IF_ERROR(CheckArrays(plan, arrays));
  SW_RETURN_IF_ERROR(CheckExecutable(program, backend));
  const auto shard = [&](size_t input, int rank) {
    return ShardOf(program.Unrolled(program.inputs[input]),
                   arrays[input].value_or(Array()), rank);
  };
  SW_ASSIGN_OR_RETURN(Arrays globals, GlobalsOf(program, arrays));
  SW_ASSIGN_OR_RETURN(Execution execution,
                      Execute(program, shard, backend, {.globals = globals}));
  for (int slot : program.inputs) {
    if (slot != kAbsent) globals[slot].reset();
  }
  RunResult result{.outputs = Arrays(program.outputs.size()),
                   .shards = std::move(execution.outputs),
                   .received_bytes = std::move(execution.received_bytes),
                   .comm_bytes = execution.comm_bytes};
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const int slot = program.outputs[i];
    if (slot == kAbsent) continue;
    const TensorSpec spec = program.Unrolled(slot);
    std::optional<Array>& output = result.outputs[i];
    output.swap(globals[slot]);
    if (output) {
      SW_RETURN_IF_ERROR(AssembleIn(*output, spec, result.shards[i]));
    } else {
      SW_ASSIGN_OR_RETURN(output, Assemble(spec, result.shards[i]));
    }
    if (!program.slots[slot].across.varies()) continue;
    const TensorSpec batch = program.BatchSpec(slot);
    result.shards[i].resize(batch.mesh().num_devices());
    for (int rank = 0; Array& part : result.shards[i]) {
      SW_ASSIGN_OR_RETURN(part,
                          ShardOf(batch, output.value_or(Array()), rank++));
    }
  }
  return result;
}

}  // namespace

absl::StatusOr<Array> Assemble(const TensorSpec& spec, const Shards& shards) {
  if (shards.size() == 1) return shards[0];
  SW_ASSIGN_OR_RETURN(Array global,
                      Array::Allocate(spec.dtype(), spec.shape()));
  SW_RETURN_IF_ERROR(AssembleIn(global, spec, shards));
  return global;
}

absl::StatusOr<RunResult> Run(const Plan& plan, const Arrays& arrays,
                              const Backend& backend) {
  absl::StatusOr<RunResult> result =
      UnlessOutOfMemory([&] { return RunPlan(plan, arrays, backend); });
  if (!result.ok()) return WithContext(result.status(), Printable(plan.op()));
  return result;
}

}  // namespace shardwise
