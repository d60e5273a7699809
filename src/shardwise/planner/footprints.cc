#include "shardwise/planner/footprints.h"

#include <algorithm>
#include <cmath>

#include "shardwise/base/arithmetic.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/planner/traffic.h"

namespace shardwise {
namespace {

// What each stage holds throughout, and the shards that come and go.
class Store {
 public:
  Store(const Plan& plan, Optimizer optimizer)
      : program_(plan.source().program()),
        holdings_(plan),
        now_(program_.Stages().size()),
        last_uses_(program_.LastUses()),
        kinds_(program_.slots.size(), Footprint::kTransient) {
    for (const Slot& slot : program_.slots)
      bytes_.push_back(slot.spec.LargestShardBytes());
    for (const Step& step : program_.steps) {
      if (step.kind != StepKind::kDispatch) continue;
      const Site& site = program_.sites[step.site];
      int64_t& served = bytes_[step.sends_rows() ? step.writes : step.reads[0]];
      served = Dispatch(*site.space, site.strategy).Room(served);
    }
    HoldWhatRunsOnce();
    HoldOperands(optimizer, plan.outputs().names);
    HoldOtherMicrobatches();
  }

  void Follow(Footprints& all) && {
    all.peaks = now_;
    for (size_t s = 0; s < program_.steps.size(); ++s) {
      const Step& step = program_.steps[s];
      Hold(step.writes, kinds_[step.writes], bytes_[step.writes]);
      const int stage = holdings_.stages[step.writes];
      Footprint& own = all.by_step.emplace_back(now_[stage]);
      if (step.kind == StepKind::kKernel && !step.is_once) {
        const Site& site = program_.sites[step.site];
        int64_t& transient = own.bytes[Footprint::kTransient];
        transient = SaturatingAdd(
            transient, ScratchBytes(*site.space, site.strategy, step.stage));
      }
      if (own.total() > all.peaks[stage].total()) all.peaks[stage] = own;
      for (const int slot : last_uses_[s])
        now_[holdings_.stages[slot]].bytes[kinds_[slot]] -= bytes_[slot];
    }
  }

 private:
  void Hold(int slot, Footprint::Kind kind, int64_t size) {
    int64_t& held = now_[holdings_.stages[slot]].bytes[kind];
    held = SaturatingAdd(held, size);
  }
  void HoldThroughout(int slot, Footprint::Kind kind) {
    Hold(slot, kind,
         SaturatingMultiply(std::exchange(bytes_[slot], 0),
                            program_.slots[slot].across.varies()
                                ? program_.pipeline.microbatches
                                : 1));
  }
  Footprint::Kind KindIfKept(int slot) const {
    return holdings_.is_of_weights[slot] ? Footprint::kWeights
                                         : Footprint::kActivations;
  }

  // The sums of the micro-batches' terms, and what is made for them all. What
  // follows the sums takes their place.
  void HoldWhatRunsOnce() {
    std::vector<bool> serves_all(program_.slots.size());
    for (auto step = program_.steps.rbegin(); step != program_.steps.rend();
         ++step) {
      for (const int slot : step->reads) {
        if (slot != kAbsent && !step->is_once) serves_all[slot] = true;
      }
      if (!step->is_once) continue;
      const int made = step->writes;
      if (step->kind == StepKind::kAccumulate) {
        const DType dtype = step->target.dtype();
        Hold(
            made,
            step->is_backward ? Footprint::kGradients : Footprint::kActivations,
            SaturatingMultiply(bytes_[made] / SizeOf(dtype), SumBytes(dtype)));
      }
      if (serves_all[made]) HoldThroughout(made, KindIfKept(made));
      bytes_[made] = 0;
    }
  }

  void HoldOperands(Optimizer optimizer,
                    const std::vector<std::string>& names) {
    for (const auto [slot, gradient] : holdings_.weights) {
      const DType dtype = program_.slots[slot].spec.dtype();
      if (gradient != kAbsent) {
        Hold(slot, Footprint::kOptimizer,
             SaturatingMultiply(bytes_[slot] / SizeOf(dtype),
                                StateBytes(optimizer, dtype)));
        Hold(gradient, Footprint::kGradients, bytes_[gradient]);
      }
      HoldThroughout(slot, Footprint::kWeights);
    }
    for (const int slot : program_.inputs) {
      if (slot != kAbsent) HoldThroughout(slot, Footprint::kActivations);
    }
    for (const auto [slot, gradient] : holdings_.weights) {
      if (gradient != kAbsent) bytes_[gradient] = 0;
    }
    for (size_t i = 0; i < names.size(); ++i) {
      const int slot = program_.outputs[i];
      if (slot != kAbsent && program_.slots[slot].across.varies() &&
          !names[i].empty())
        HoldThroughout(slot, Footprint::kActivations);
    }
  }

  // Each keeps what the backward pass reads, and what its stage has sent on.
  void HoldOtherMicrobatches() {
    std::vector<bool> is_sent(program_.slots.size());
    std::vector<const Step*> last_readers(program_.slots.size());
    std::vector<bool> trains(now_.size());
    for (const Step& step : program_.steps) {
      if (step.kind == StepKind::kTransfer) is_sent[step.reads[0]] = true;
      if (step.is_backward) trains[holdings_.stages[step.writes]] = true;
    }
    for (size_t s = 0; s < last_uses_.size(); ++s) {
      std::erase_if(last_uses_[s], [&](int slot) { return is_sent[slot]; });
      for (const int slot : last_uses_[s])
        last_readers[slot] = &program_.steps[s];
    }
    for (const Step& step : program_.steps) {
      const int slot = step.writes;
      const int stage = holdings_.stages[slot];
      const Step* last = last_readers[slot];
      if (step.is_backward || (last != nullptr && !last->is_backward) ||
          !trains[stage])
        continue;
      kinds_[slot] =
          last != nullptr ? KindIfKept(slot) : Footprint::kActivations;
      const double others = static_cast<double>(bytes_[slot]) *
                            (InFlight(program_.pipeline, stage) - 1);
      Hold(slot, kinds_[slot],
           static_cast<int64_t>(std::min(std::ceil(others), 0x1p62)));
    }
  }

  const Program& program_;
  const Holdings holdings_;
  std::vector<Footprint> now_;  // By stage.
  std::vector<std::vector<int>> last_uses_;
  // By slot. What is held throughout has no bytes here.
  std::vector<Footprint::Kind> kinds_;
  std::vector<int64_t> bytes_;
};

}  // namespace

Footprints::Footprints(const Plan& plan, Optimizer optimizer) {
  Store(plan, optimizer).Follow(*this);
}

double InFlight(const Pipeline& pipeline, int stage) {
  const auto& [stages, chunks, microbatches] = pipeline;
  const auto count = static_cast<double>(std::max<size_t>(stages.size(), 1));
  const double ahead =
      chunks == 1
          ? count - stage
          : (2 * (count - stage - 1) + (chunks - 1) * count + 1) / chunks;
  return std::clamp<double>(ahead, 1, microbatches);
}

}  // namespace shardwise
