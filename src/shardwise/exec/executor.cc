#include "shardwise/exec/executor.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/parallel.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/mover.h"
#include "shardwise/infer/phrases.h"

namespace shardwise {
namespace {

class Executor {
 public:
  Executor(const Program& program, const Backend& backend,
           const ExecuteOptions& options)
      : program_(program),
        mesh_(program.mesh),
        places_(program),
        backend_(backend),
        device_(*backend.device),
        options_(options),
        slots_(program.slots.size()) {
    for (int rank = 0; rank < places_.size(); ++rank) {
      if (backend.communicator->Holds(rank)) ranks_.push_back(rank);
    }
  }

  absl::StatusOr<Execution> Run(ShardSource inputs) {
    device_.TakeTrace();  // Earlier work is not this run's.
    SW_RETURN_IF_ERROR(Upload(inputs));
    const std::vector<std::vector<int>> last_uses = program_.LastUses();
    for (int i = 0; i < std::ssize(program_.steps);) {
      const absl::Span<const Step> steps = NextSteps(i);
      if (!HoldsAll()) backend_.communicator->Enter(StepName(i));
      const absl::Status status = RunSteps(steps);
      if (!status.ok()) return WithContext(status, StepName(i));
      for (const Step& step : steps) {
        if (options_.observer && (steps.size() == 1 || MakesResult(step))) {
          SW_ASSIGN_OR_RETURN(const Shards shards, Download(step.writes));
          SW_RETURN_IF_ERROR(options_.observer(i, shards));
        }
        for (int slot : last_uses[i++]) slots_[slot].clear();
      }
    }
    backend_.communicator->Enter("the download of the results");
    Execution execution;
    for (int slot : program_.outputs) {
      execution.outputs.emplace_back();
      if (slot == kAbsent) continue;
      SW_ASSIGN_OR_RETURN(execution.outputs.back(), Download(slot));
    }
    SW_RETURN_IF_ERROR(device_.Synchronize());
    SW_RETURN_IF_ERROR(AddUpReceipts(execution));
    return execution;
  }

 private:
  bool HoldsAll() const { return std::ssize(ranks_) == places_.size(); }

  std::string StepName(int i) const {
    return absl::StrCat("step ", i + 1, " (", StepText(program_.steps[i]), ")");
  }

  const Array* GlobalOf(int slot) const {
    if (options_.globals.empty()) return nullptr;
    const std::optional<Array>& global = options_.globals[slot];
    return global ? &*global : nullptr;
  }

  absl::Status Upload(ShardSource inputs) {
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      const int slot = program_.inputs[i];
      if (slot == kAbsent) continue;
      Buffers& buffers = slots_[slot];
      const Mesh& mesh = program_.slots[slot].spec.mesh();
      buffers.resize(mesh.num_devices());
      for (int rank = 0; rank < mesh.num_devices(); ++rank) {
        if (!backend_.communicator->Holds(places_.Of(mesh, rank))) continue;
        const int card = options_.first_rank + places_.Of(mesh, rank);
        if (const Array* global = GlobalOf(slot)) {
          SW_ASSIGN_OR_RETURN(
              buffers[rank],
              device_.UploadPart(card, *global,
                                 program_.slots[slot].spec.LocalSlices(rank)));
          continue;
        }
        SW_ASSIGN_OR_RETURN(const Array shard, inputs(i, rank));
        SW_ASSIGN_OR_RETURN(buffers[rank], device_.Upload(card, shard));
      }
    }
    return absl::OkStatus();
  }

  // Only the first replica is made in the global array: no two ranks share.
  absl::StatusOr<BufferPtr> Allocate(const Step& step, int rank,
                                     const Shape& shape) {
    const int card = options_.first_rank + rank;
    const Array* global = GlobalOf(step.writes);
    if (global != nullptr &&
        mesh_.IndexInGroup(
            rank, mesh_.wide_axes() - step.target.layout().used_axes()) == 0) {
      return device_.AllocatePart(card, *global, step.target.LocalSlices(rank));
    }
    return device_.Allocate(card, step.target.dtype(), NumElements(shape));
  }

  absl::StatusOr<Shards> Download(int slot) {
    const TensorSpec& spec = program_.slots[slot].spec;
    const Mesh& mesh = spec.mesh();
    Shards placed(places_.size());
    for (int rank = 0; rank < mesh.num_devices(); ++rank) {
      const BufferPtr& buffer = slots_[slot][rank];
      const Shape shape = spec.LocalShape(rank);
      SW_ASSIGN_OR_RETURN(const Array flat,
                          buffer != nullptr
                              ? device_.Download(buffer)
                              : Array::Allocate(spec.dtype(), shape));
      placed[places_.Of(mesh, rank)] = flat.Reshaped(shape);
    }
    SW_RETURN_IF_ERROR(backend_.communicator->Share(placed));
    if (places_.has_one_mesh()) return placed;
    Shards shards(mesh.num_devices());
    for (int rank = 0; rank < mesh.num_devices(); ++rank)
      shards[rank] = placed[places_.Of(mesh, rank)];
    return shards;
  }

  const StrategySpace& SpaceOf(const Step& step) const {
    return *program_.sites[step.site].space;
  }

  bool MakesResult(const Step& step) const {
    const Declaration& declaration = SpaceOf(step).declaration();
    return absl::c_linear_search(declaration.outputs,
                                 declaration.stages[step.stage].output);
  }

  bool HasEmptyShard(int slot) const {
    for (int rank = 0; slot != kAbsent && rank < mesh_.num_devices(); ++rank) {
      if (program_.slots[slot].spec.LocalBytes(rank) == 0) return true;
    }
    return false;
  }

  // Whether `steps` are all the stages of a call that the device may fuse. All
  // ranks get one answer, or their replicas would be rounded differently.
  bool MayFuse(absl::Span<const Step> steps) const {
    if (steps[0].kind != StepKind::kKernel) return false;
    const StrategySpace& space = SpaceOf(steps[0]);
    return steps.size() == space.declaration().stages.size() &&
           device_.Fuses(space.call().op->name) &&
           absl::c_all_of(steps, [&](const Step& step) {
             return step.kind == StepKind::kKernel &&
                    step.site == steps[0].site && !HasEmptyShard(step.writes) &&
                    absl::c_none_of(step.reads, [&](int slot) {
                      return HasEmptyShard(slot);
                    });
           });
  }

  // Step `first` alone, or with the rest of its call if that may be fused.
  absl::Span<const Step> NextSteps(int first) const {
    const auto rest = absl::MakeConstSpan(program_.steps).subspan(first);
    if (rest[0].kind == StepKind::kKernel && rest[0].stage == 0) {
      const auto call =
          rest.subspan(0, SpaceOf(rest[0]).declaration().stages.size());
      if (MayFuse(call)) return call;
    }
    return rest.first(1);
  }

  absl::Status RunSteps(absl::Span<const Step> steps) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    const Step& step = steps[0];
    if (step.kind == StepKind::kKernel) return RunKernels(steps);
    std::vector<int64_t>& received = receipts_.emplace_back(places_.size());
    RowsBetween rows;
    if (step.kind == StepKind::kDispatch) {
      SW_ASSIGN_OR_RETURN(
          rows, RowsOf(program_, step, slots_[step.reads[1]], device_));
    }
    SW_ASSIGN_OR_RETURN(slots_[step.writes],
                        RunMove(backend_, places_, step, slots_[step.reads[0]],
                                received, rows));
    const std::string method = backend_.communicator->TakeMethod(
        rows ? StepKind::kAllToAll : step.kind);
    if (options_.coverage != nullptr) {
      options_.coverage->AddCopies(device_.TakeTrace());
      // A collective among single ranks, or of nothing, proves nothing.
      if (step.comm_bytes > 0) {
        options_.coverage->AddCollective(step.kind, HoldsAll() ? "" : method);
      }
    }
    return absl::OkStatus();
  }

  void Describe(int slot, int rank, Operand& operand) const {
    Region region = program_.slots[slot].spec.LocalRanges(rank);
    operand.shape = ShapeOf(region);
    operand.offsets.clear();
    for (const Indices& held : region)
      operand.offsets.push_back(held.range().start);
    operand.scattered = IsBox(region) ? Region() : std::move(region);
    operand.buffer = slots_[slot][rank];
  }

  KernelCall CallFor(const Step& step) const {
    const StrategySpace& space = SpaceOf(step);
    const Declaration& declaration = space.declaration();
    const Stage& stage =
        *space.Running(program_.sites[step.site].strategy, step.stage);
    return {.op = space.call().op->name,
            .attrs = &space.call().attrs,
            .declaration = &declaration,
            .stage = &stage,
            .factors = Box(declaration.factors.size()),
            .inputs = std::vector<Operand>(stage.inputs.size()),
            .output = {.tensor = &declaration.tensors[stage.output]}};
  }

  // Points `call` at the shards of `rank`, and allocates its output.
  absl::Status Aim(const Step& step, int rank, KernelCall& call) {
    const Declaration& declaration = *call.declaration;
    Buffers& made = slots_[step.writes];
    made.resize(mesh_.num_devices());
    call.rank = options_.first_rank + rank;
    Describe(step.writes, rank, call.output);
    SW_ASSIGN_OR_RETURN(made[rank], Allocate(step, rank, call.output.shape));
    call.output.buffer = made[rank];
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (call.stage->inputs[i] == kAbsent) continue;
      call.inputs[i].tensor = &declaration.tensors[call.stage->inputs[i]];
      Describe(step.reads[i], rank, call.inputs[i]);
    }
    const Site& site = program_.sites[step.site];
    for (const int id : call.stage->inputs) {
      if (id == kAbsent || declaration.tensors[id].per_part < 0) continue;
      const AxisList axes = site.space->PartAxes(site.strategy, id);
      call.part = ShardRange(mesh_.Count(axes), axes, mesh_, rank).start;
    }
    call.scattered.clear();
    for (int f = 0; f < std::ssize(call.factors); ++f) {
      Indices held =
          site.space->StageIndices(site.strategy, step.stage, f, rank);
      call.factors[f] = held.range();
      if (!site.strategy.IsPlain()) call.scattered.push_back(std::move(held));
    }
    return absl::OkStatus();
  }

  void Count(const KernelCall& call) {
    if (options_.coverage == nullptr) return;
    options_.coverage->AddLaunch(device_.Card(call.rank), call.stage->kernel,
                                 device_.TakeTrace());
  }

  absl::Status Launch(absl::Span<const KernelCall> calls, bool may_fuse) {
    if (may_fuse) {
      SW_ASSIGN_OR_RETURN(const bool fused, device_.LaunchFused(calls));
      if (fused) {
        Count(calls[0]);
        return absl::OkStatus();
      }
    }
    for (const KernelCall& call : calls) {
      if (call.output.buffer->size() == 0) continue;
      SW_RETURN_IF_ERROR(device_.Launch(call));
      Count(call);
    }
    return absl::OkStatus();
  }

  absl::Status OnRank(int rank, const absl::Status& status) const {
    if (status.ok()) return status;
    return WithContext(status,
                       absl::StrCat("rank ", rank, " on ", device_.Card(rank)));
  }

  // A rank's share of the step's memory traffic, if the ranks had better run
  // side by side than each on all threads, and otherwise 0.
  int64_t WorkSideBySide(const Step& step) const {
    if (ranks_.size() == 1) return 0;
    int64_t bytes = step.target.LocalBytes(0);
    for (int slot : step.reads) {
      if (slot != kAbsent) bytes += program_.slots[slot].spec.LocalBytes(0);
    }
    return bytes < 16 * kParallelWork &&
                   bytes * std::ssize(ranks_) >= kParallelWork &&
                   device_.IsReentrant(step.kernel)
               ? bytes
               : 0;
  }

  absl::Status RunSideBySide(const Step& step, int64_t work) {
    std::vector<KernelCall> calls;
    for (int rank : ranks_) {
      SW_RETURN_IF_ERROR(Aim(step, rank, calls.emplace_back(CallFor(step))));
      if (calls.back().output.buffer->size() == 0) calls.pop_back();
    }
    std::vector<absl::Status> statuses(calls.size());
    ParallelFor(std::ssize(calls), work, [&](int64_t i, int64_t end) {
      for (; i < end; ++i) statuses[i] = device_.Launch(calls[i]);
    });
    for (size_t i = 0; i < calls.size(); ++i) {
      SW_RETURN_IF_ERROR(OnRank(calls[i].rank, statuses[i]));
      Count(calls[i]);
    }
    return absl::OkStatus();
  }

  absl::Status RunKernels(absl::Span<const Step> steps) {
    const bool may_fuse = MayFuse(steps);
    if (const int64_t work = may_fuse ? 0 : WorkSideBySide(steps[0])) {
      return RunSideBySide(steps[0], work);
    }
    std::vector<KernelCall> calls;
    for (const Step& step : steps) calls.push_back(CallFor(step));
    for (int rank : ranks_) {
      for (size_t i = 0; i < steps.size(); ++i) {
        SW_RETURN_IF_ERROR(Aim(steps[i], rank, calls[i]));
      }
      SW_RETURN_IF_ERROR(OnRank(calls[0].rank, Launch(calls, may_fuse)));
      if (calls[0].output.buffer->size() > 1024) {
        SW_RETURN_IF_ERROR(CheckInterrupt());
      }
    }
    return absl::OkStatus();
  }

  // A process has counted in full only what its own ranks received.
  absl::Status ShareReceipts() {
    Shards counts(places_.size());
    const auto of = [&](int rank) {
      return reinterpret_cast<int64_t*>(counts[rank].mutable_data());
    };
    for (int rank = 0; rank < places_.size(); ++rank) {
      SW_ASSIGN_OR_RETURN(
          counts[rank],
          Array::Allocate(DType::kInt64, {std::ssize(receipts_)}));
      for (size_t i = 0; i < receipts_.size(); ++i)
        of(rank)[i] = receipts_[i][rank];
    }
    SW_RETURN_IF_ERROR(backend_.communicator->Share(counts));
    for (int rank = 0; rank < places_.size(); ++rank) {
      for (size_t i = 0; i < receipts_.size(); ++i)
        receipts_[i][rank] = of(rank)[i];
    }
    return absl::OkStatus();
  }

  absl::Status AddUpReceipts(Execution& execution) {
    if (!HoldsAll() && !receipts_.empty()) SW_RETURN_IF_ERROR(ShareReceipts());
    execution.received_bytes.resize(places_.size());
    for (const std::vector<int64_t>& step : receipts_) {
      execution.comm_bytes += *std::max_element(step.begin(), step.end());
      for (size_t rank = 0; rank < step.size(); ++rank) {
        execution.received_bytes[rank] += step[rank];
      }
    }
    return absl::OkStatus();
  }

  const Program& program_;
  const Mesh& mesh_;  // That of all kernels, on which places are ranks.
  const Places places_;
  const Backend& backend_;
  Device& device_;
  const ExecuteOptions& options_;
  std::vector<int> ranks_;  // The places of this process.
  std::vector<Buffers> slots_;
  std::vector<std::vector<int64_t>> receipts_;  // By reshard step, then rank.
};

}  // namespace

absl::StatusOr<Execution> Execute(const Program& program, ShardSource inputs,
                                  const Backend& backend,
                                  const ExecuteOptions& options) {
  backend.communicator->Enter("the upload of the inputs");
  absl::StatusOr<Execution> execution =
      Executor(program, backend, options).Run(inputs);
  SW_RETURN_IF_ERROR(
      backend.communicator->Agree("the end of a run", execution.status()));
  return execution;
}

}  // namespace shardwise
