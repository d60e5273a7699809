#include "shardwise/exec/executor.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/parallel.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/calls.h"
#include "shardwise/exec/mover.h"
#include "shardwise/infer/phrases.h"

namespace shardwise {
namespace {

class Executor {
 public:
  Executor(const Program& program, const Backend& backend,
           const ExecuteOptions& options)
      : program_(program),
        places_(program),
        backend_(backend),
        device_(*backend.device),
        options_(options),
        count_(program.pipeline.microbatches),
        rounds_(program.Rounds()),
        slots_(program.slots.size()),
        is_shared_(program.slots.size(), count_ > 1),
        seen_(program.steps.size()) {
    for (int place = 0; place < places_.size(); ++place)
      holds_all_ &= backend.communicator->Holds(place);
    for (int slot = 0; slot < std::ssize(slots_); ++slot) {
      slots_[slot].resize(Varies(slot) ? count_ : 1);
    }
  }

  absl::StatusOr<Execution> Run(ShardSource inputs) {
    device_.TakeTrace();  // Earlier work is not this run's.
    SW_RETURN_IF_ERROR(Upload(inputs));
    std::vector<int> order(program_.steps.size());
    absl::c_iota(order, 0);
    std::ranges::stable_sort(order, {}, [&](int i) { return rounds_[i]; });
    last_uses_ = program_.LastUses(order);
    for (auto first = order.begin(); first != order.end();) {
      const auto end = std::find_if(first, order.end(), [&](int i) {
        return rounds_[i] != rounds_[*first];
      });
      SW_RETURN_IF_ERROR(RunRound({&*first, static_cast<size_t>(end - first)}));
      first = end;
    }
    for (int i = 0; i < std::ssize(seen_); ++i) {
      if (!seen_[i].empty())
        SW_RETURN_IF_ERROR(options_.observer(i, std::exchange(seen_[i], {})));
    }
    backend_.communicator->Enter("the download of the results");
    Execution execution;
    for (int slot : program_.outputs) {
      execution.outputs.emplace_back();
      if (slot == kAbsent) continue;
      for (turn_ = count_ - static_cast<int>(slots_[slot].size());
           turn_ < count_; ++turn_)
        SW_RETURN_IF_ERROR(Download(slot, execution.outputs.back()));
    }
    SW_RETURN_IF_ERROR(device_.Synchronize());
    SW_RETURN_IF_ERROR(AddUpReceipts(execution));
    return execution;
  }

 private:
  bool Varies(int slot) const { return program_.slots[slot].across.varies(); }
  // For the micro-batch whose turn it is.
  Buffers& BuffersOf(int slot) {
    return slots_[slot][Varies(slot) ? turn_ : 0];
  }
  // Those of `mesh` that this process holds.
  std::vector<int> RanksOn(const Mesh& mesh) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < mesh.num_devices(); ++rank) {
      if (backend_.communicator->Holds(places_.Of(mesh, rank)))
        ranks.push_back(rank);
    }
    return ranks;
  }
  int CardOf(const Mesh& mesh, int rank) const {
    return options_.first_rank + places_.Of(mesh, rank);
  }

  absl::Status RunRound(absl::Span<const int> round) {
    for (turn_ = count_ - program_.Repeats(program_.steps[round[0]]);
         turn_ < count_; ++turn_) {
      for (size_t place = 0; place < round.size();) {
        int i = round[place];
        const absl::Span<const Step> steps = NextSteps(i);
        if (!holds_all_) backend_.communicator->Enter(StepName(i));
        const absl::Status status = RunSteps(steps);
        if (!status.ok()) return WithContext(status, StepName(i));
        for (const Step& step : steps) {
          if (steps.size() == 1 || MakesResult(step))
            SW_RETURN_IF_ERROR(Observe(i));
          is_shared_[step.writes] = step.is_once;
          Free(i++);
        }
        place += steps.size();
      }
    }
    for (const int i : round) is_shared_[program_.steps[i].writes] = true;
    return absl::OkStatus();
  }

  // Micro-batches are shown side by side, and so only after the run.
  absl::Status Observe(int i) {
    const int slot = program_.steps[i].writes;
    if (!options_.observer || (!Varies(slot) && turn_ + 1 < count_))
      return absl::OkStatus();
    SW_RETURN_IF_ERROR(Download(slot, seen_[i]));
    return count_ > 1 ? absl::OkStatus()
                      : options_.observer(i, std::exchange(seen_[i], {}));
  }

  void Free(int i) {
    for (const int slot : last_uses_[i]) {
      if (turn_ + 1 == count_) {
        for (Buffers& buffers : slots_[slot]) buffers.clear();
      } else if (Varies(slot) || !is_shared_[slot]) {
        BuffersOf(slot).clear();
      }
    }
  }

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
      const TensorSpec& spec = program_.slots[slot].spec;
      const int turns = static_cast<int>(slots_[slot].size());
      for (turn_ = 0; turn_ < turns; ++turn_) {
        Buffers& buffers = BuffersOf(slot);
        buffers.resize(spec.mesh().num_devices());
        for (const int rank : RanksOn(spec.mesh())) {
          const int card = CardOf(spec.mesh(), rank);
          if (const Array* global = GlobalOf(slot)) {
            SW_ASSIGN_OR_RETURN(
                buffers[rank],
                device_.UploadPart(card, *global, spec.LocalSlices(rank)));
            continue;
          }
          SW_ASSIGN_OR_RETURN(const Array shard,
                              inputs(i, rank * turns + turn_));
          SW_ASSIGN_OR_RETURN(buffers[rank], device_.Upload(card, shard));
        }
      }
    }
    return absl::OkStatus();
  }

  // Only the first replica is made in the global array: no two ranks share.
  absl::StatusOr<BufferPtr> Allocate(const Step& step, int rank,
                                     const Shape& shape) {
    const Mesh& mesh = step.target.mesh();
    const int card = CardOf(mesh, rank);
    const Array* global = GlobalOf(step.writes);
    if (global != nullptr &&
        mesh.IndexInGroup(
            rank, mesh.wide_axes() - step.target.layout().used_axes()) == 0) {
      return device_.AllocatePart(card, *global, step.target.LocalSlices(rank));
    }
    return device_.Allocate(card, step.target.dtype(), NumElements(shape));
  }

  // Into `shards`, which go by the ranks of Program::Unrolled.
  absl::Status Download(int slot, Shards& shards) {
    const TensorSpec& spec = program_.slots[slot].spec;
    const Mesh& mesh = spec.mesh();
    Shards placed(places_.size());
    for (int rank = 0; rank < mesh.num_devices(); ++rank) {
      const BufferPtr& buffer = BuffersOf(slot)[rank];
      const Shape shape = spec.LocalShape(rank);
      SW_ASSIGN_OR_RETURN(const Array flat,
                          buffer != nullptr
                              ? device_.Download(buffer)
                              : Array::Allocate(spec.dtype(), shape));
      placed[places_.Of(mesh, rank)] = flat.Reshaped(shape);
    }
    SW_RETURN_IF_ERROR(backend_.communicator->Share(placed));
    const size_t turns = slots_[slot].size();
    shards.resize(mesh.num_devices() * turns);
    for (int rank = 0; rank < mesh.num_devices(); ++rank)
      shards[rank * turns + turn_ % turns] = placed[places_.Of(mesh, rank)];
    return absl::OkStatus();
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
    if (slot == kAbsent) return false;
    const TensorSpec& spec = program_.slots[slot].spec;
    for (int rank = 0; rank < spec.mesh().num_devices(); ++rank) {
      if (spec.LocalBytes(rank) == 0) return true;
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
      const auto rounds = absl::MakeConstSpan(&rounds_[first], call.size());
      if (MayFuse(call) && absl::c_count(rounds, rounds[0]) == std::ssize(call))
        return call;
    }
    return rest.first(1);
  }

  absl::Status RunSteps(absl::Span<const Step> steps) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    const Step& step = steps[0];
    if (step.kind == StepKind::kKernel) return RunKernels(steps);
    if (step.kind == StepKind::kAccumulate) {
      SW_ASSIGN_OR_RETURN(
          BuffersOf(step.writes),
          AddUp(device_, places_, step.target, slots_[step.reads[0]]));
      return absl::OkStatus();
    }
    std::vector<int64_t>& received = receipts_.emplace_back(places_.size());
    RowsBetween rows;
    if (step.kind == StepKind::kDispatch) {
      SW_ASSIGN_OR_RETURN(
          rows, RowsOf(program_, step, BuffersOf(step.reads[1]), device_));
    }
    SW_ASSIGN_OR_RETURN(BuffersOf(step.writes),
                        RunMove(backend_, places_, step,
                                BuffersOf(step.reads[0]), received, rows));
    const std::string method = backend_.communicator->TakeMethod(
        rows ? StepKind::kAllToAll : step.kind);
    if (options_.coverage != nullptr) {
      options_.coverage->AddCopies(device_.TakeTrace());
      // A collective among single ranks, or of nothing, proves nothing.
      if (step.comm_bytes > 0) {
        options_.coverage->AddCollective(step.kind, holds_all_ ? "" : method);
      }
    }
    return absl::OkStatus();
  }

  // Points `call` at the shards of `rank`, and allocates its output.
  absl::Status Load(const Step& step, int rank, KernelCall& call) {
    Aim(program_, step, rank, turn_, call);
    call.rank = CardOf(step.target.mesh(), rank);
    SW_ASSIGN_OR_RETURN(call.output.buffer,
                        Allocate(step, rank, call.output.shape));
    BuffersOf(step.writes)[rank] = call.output.buffer;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (step.reads[i] != kAbsent)
        call.inputs[i].buffer = BuffersOf(step.reads[i])[rank];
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
  int64_t WorkSideBySide(const Step& step, int64_t ranks) const {
    if (ranks <= 1) return 0;
    int64_t bytes = step.target.LocalBytes(0);
    for (int slot : step.reads) {
      if (slot != kAbsent) bytes += program_.slots[slot].spec.LocalBytes(0);
    }
    return bytes < 16 * kParallelWork && bytes * ranks >= kParallelWork &&
                   device_.IsReentrant(step.kernel)
               ? bytes
               : 0;
  }

  absl::Status RunSideBySide(const Step& step, const std::vector<int>& ranks,
                             int64_t work) {
    std::vector<KernelCall> calls;
    for (int rank : ranks) {
      SW_RETURN_IF_ERROR(
          Load(step, rank, calls.emplace_back(CallFor(program_, step))));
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
    const Mesh& mesh = steps[0].target.mesh();
    const std::vector<int> ranks = RanksOn(mesh);
    for (const Step& step : steps)
      BuffersOf(step.writes).assign(mesh.num_devices(), nullptr);
    const bool may_fuse = MayFuse(steps);
    if (const int64_t work =
            may_fuse ? 0 : WorkSideBySide(steps[0], std::ssize(ranks)))
      return RunSideBySide(steps[0], ranks, work);
    std::vector<KernelCall> calls;
    for (const Step& step : steps) calls.push_back(CallFor(program_, step));
    for (int rank : ranks) {
      for (size_t i = 0; i < steps.size(); ++i) {
        SW_RETURN_IF_ERROR(Load(steps[i], rank, calls[i]));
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
    if (!holds_all_ && !receipts_.empty()) SW_RETURN_IF_ERROR(ShareReceipts());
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
  const Places places_;
  const Backend& backend_;
  Device& device_;
  const ExecuteOptions& options_;
  const int count_;  // Of micro-batches.
  const std::vector<int> rounds_;
  bool holds_all_ = true;
  int turn_ = 0;
  std::vector<std::vector<int>> last_uses_;
  // By slot, and if it varies, by micro-batch.
  std::vector<std::vector<Buffers>> slots_;
  std::vector<bool> is_shared_;  // By slot: it was made before this round.
  std::vector<Shards> seen_;     // By step, until the observer gets them.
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
