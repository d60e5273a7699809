#include "shardwise/planner/estimate.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/planner/traffic.h"

namespace shardwise {
namespace {

constexpr std::array<absl::string_view, 3> kOptimizers = {"none", "sgd",
                                                          "adamw"};

}  // namespace

absl::string_view Name(Optimizer optimizer) {
  return kOptimizers[static_cast<size_t>(optimizer)];
}

absl::StatusOr<Optimizer> ParseOptimizer(absl::string_view name) {
  const auto* found = absl::c_find(kOptimizers, name);
  if (found == kOptimizers.end())
    return UnknownName("optimizer", name,
                       {kOptimizers.begin(), kOptimizers.end()});
  return static_cast<Optimizer>(found - kOptimizers.begin());
}

int StateBytes(Optimizer optimizer, DType dtype) {
  if (optimizer != Optimizer::kAdamW) return 0;
  return SizeOf(dtype) < 4 ? 12 : 2 * SizeOf(dtype);
}

int64_t Footprint::total() const {
  return absl::c_accumulate(bytes, int64_t{0}, SaturatingAdd);
}

std::string Footprint::ToString() const {
  std::string text;
  for (size_t kind = 0; kind < bytes.size(); ++kind)
    absl::StrAppend(&text, kind > 0 ? ", " : "", kNames[kind], " ",
                    RoundBytes(bytes[kind]));
  return text;
}

double Estimate::compute_seconds() const {
  return time.seconds[Timing::kProducts] + time.seconds[Timing::kOtherKernels] +
         time.seconds[Timing::kRecomputed];
}

double Estimate::comm_seconds() const {
  return time.seconds[Timing::kActivationTraffic] +
         std::max(time.seconds[Timing::kWeightTraffic] - compute_seconds(),
                  0.0);
}

double KernelSeconds(const StrategySpace& space, const Strategy& strategy,
                     int stage, const Cluster& cluster) {
  const Stage* running = space.Running(strategy, stage);
  if (running == nullptr || running->is_view) return 0;
  const Dispatch dispatch(space, strategy);
  const auto bytes = [&](int id, const Layout& layout) {
    if (dispatch.Moves(id))
      return static_cast<double>(dispatch.Room(
          space.SpecOf(strategy, id, layout).LargestShardBytes()));
    return static_cast<double>(
        space.SpecOf(strategy, id, layout).LargestShardBytes());
  };
  const double written =
      bytes(running->output, space.Made(strategy, running->output));
  double moved = written;
  int width = 0;
  for (const int id : running->inputs) {
    if (id == kAbsent) continue;
    const double read = bytes(id, space.Read(strategy, id));
    // A kernel without arithmetic picks what it needs, as a lookup does.
    moved += running->flops > 0 ? read : std::min(read, written);
    if (width == 0) width = SizeOf(space.declaration().tensors[id].dtype);
  }
  const double rate = cluster.flops * cluster.flops_efficiency *
                      (width <= 2 ? 1 : cluster.float32_share * 4 / width);
  return std::max(
      space.StageFlops(strategy, stage) / rate,
      moved / (cluster.memory_bandwidth * cluster.memory_efficiency));
}

absl::StatusOr<std::vector<StepTime>> StepTimes(const Plan& plan,
                                                const Cluster& cluster) {
  const Program& program = plan.source().program();
  SW_RETURN_IF_ERROR(CheckSizesKnown(program, "an estimate"));
  if (!Places(program).has_one_mesh())
    return Invalid("an estimate needs a plan that keeps to one mesh");
  SW_ASSIGN_OR_RETURN(const Fabric fabric, cluster.FabricOf(program.mesh));
  const Holdings holdings(plan);
  std::vector<StepTime> times;
  for (const Step& step : program.steps) {
    if (step.kind != StepKind::kKernel) {
      const auto bytes = static_cast<double>(step.comm_bytes);
      times.push_back(
          {holdings.hides[times.size()] ? Timing::kWeightTraffic
                                        : Timing::kActivationTraffic,
           step.kind == StepKind::kDispatch
               ? fabric.Seconds(step.axes, {}, bytes)
               : fabric.Seconds(step.source.layout(), step.target.layout(),
                                step.axes, bytes)});
      continue;
    }
    const Site& site = program.sites[step.site];
    const Declaration& declaration = site.space->declaration();
    const bool is_product =
        declaration.stages[step.stage].flops > 0 && IsHeavy(declaration);
    times.push_back(
        {site.is_recomputed ? Timing::kRecomputed
         : is_product       ? Timing::kProducts
                            : Timing::kOtherKernels,
         KernelSeconds(*site.space, site.strategy, step.stage, cluster)});
  }
  return times;
}

// Inputs, and the gradients of weights, have their memory throughout. Any other
// shard has it from the step that makes it to its last use.
std::vector<Footprint> Footprints(const Plan& plan, Optimizer optimizer) {
  const Program& program = plan.source().program();
  const Holdings holdings(plan);
  std::vector<int64_t> bytes;
  bytes.reserve(program.slots.size());
  for (const Slot& slot : program.slots)
    bytes.push_back(slot.spec.LargestShardBytes());
  for (const Step& step : program.steps) {
    if (step.kind != StepKind::kDispatch) continue;
    const Site& site = program.sites[step.site];
    int64_t& served = bytes[step.sends_rows() ? step.writes : step.reads[0]];
    served = Dispatch(*site.space, site.strategy).Room(served);
  }
  Footprint now;
  const auto hold = [&](Footprint::Kind kind, int64_t size) {
    now.bytes[kind] = SaturatingAdd(now.bytes[kind], size);
  };
  for (const auto [slot, gradient] : holdings.weights) {
    hold(Footprint::kWeights, bytes[slot]);
    if (gradient == kAbsent) continue;
    const DType dtype = program.slots[slot].spec.dtype();
    hold(Footprint::kGradients, bytes[gradient]);
    hold(Footprint::kOptimizer,
         SaturatingMultiply(bytes[slot] / SizeOf(dtype),
                            StateBytes(optimizer, dtype)));
  }
  for (const auto [slot, gradient] : holdings.weights) bytes[slot] = 0;
  for (const int slot : program.inputs) {
    if (slot != kAbsent)
      hold(Footprint::kActivations, std::exchange(bytes[slot], 0));
  }
  for (const auto [slot, gradient] : holdings.weights) {
    if (gradient != kAbsent) bytes[gradient] = 0;
  }
  const std::vector<std::vector<int>> last_uses = program.LastUses();
  std::vector<Footprint::Kind> kinds(bytes.size(), Footprint::kTransient);
  for (size_t s = holdings.turn; s < last_uses.size(); ++s) {
    for (const int slot : last_uses[s])
      kinds[slot] = holdings.is_of_weights[slot] ? Footprint::kWeights
                                                 : Footprint::kActivations;
  }
  std::vector<Footprint> all;
  for (size_t s = 0; s < last_uses.size(); ++s) {
    const int made = program.steps[s].writes;
    if (s >= holdings.turn) kinds[made] = Footprint::kTransient;
    hold(kinds[made], bytes[made]);
    all.push_back(now);
    if (const Step& step = program.steps[s]; step.kind == StepKind::kKernel) {
      const Site& site = program.sites[step.site];
      int64_t& transient = all.back().bytes[Footprint::kTransient];
      transient = SaturatingAdd(
          transient, ScratchBytes(*site.space, site.strategy, step.stage));
    }
    for (const int slot : last_uses[s]) now.bytes[kinds[slot]] -= bytes[slot];
  }
  if (all.empty()) all.push_back(now);
  return all;
}

absl::StatusOr<Estimate> EstimatePlan(const Plan& plan, const Cluster& cluster,
                                      Optimizer optimizer) {
  SW_ASSIGN_OR_RETURN(const std::vector<StepTime> times,
                      StepTimes(plan, cluster));
  Estimate estimate{.memory = std::ranges::max(Footprints(plan, optimizer), {},
                                               &Footprint::total)};
  for (const auto [kind, seconds] : times)
    estimate.time.seconds[kind] += seconds;
  estimate.fits =
      static_cast<double>(estimate.memory.total()) <= cluster.memory;
  return estimate;
}

}  // namespace shardwise
