#include "shardwise/planner/estimate.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/planner/footprints.h"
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
         (time.seconds[Timing::kWeightTraffic] - time.hidden);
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
  if (program.pipeline.stages.empty() && !Places(program).has_one_mesh())
    return Invalid("an estimate needs a plan that keeps to one mesh");
  SW_ASSIGN_OR_RETURN(const std::vector<Fabric> fabrics,
                      cluster.FabricsOf(program.Stages()));
  const Holdings holdings(plan);
  std::vector<StepTime> times;
  std::vector<bool> is_product(program.slots.size());
  for (const Step& step : program.steps) {
    if (step.kind == StepKind::kAccumulate) {
      const auto bytes = static_cast<double>(
          is_product[step.reads[0]] ? 0 : step.source.LargestShardBytes());
      times.push_back(
          {Timing::kOtherKernels,
           bytes * AccumulationSeconds(step.source.dtype(), cluster), false});
      continue;
    }
    if (step.kind != StepKind::kKernel) {
      const Fabric& fabric = fabrics[holdings.stages[step.writes]];
      const auto bytes = static_cast<double>(step.comm_bytes);
      times.push_back(
          {holdings.hides[times.size()] ? Timing::kWeightTraffic
                                        : Timing::kActivationTraffic,
           step.kind == StepKind::kTransfer
               ? cluster.TransferSeconds(
                     fabrics[holdings.stages[step.reads[0]]], fabric, bytes)
           : step.kind == StepKind::kDispatch
               ? fabric.Seconds(step.axes, {}, bytes)
               : fabric.Seconds(step.source.layout(), step.target.layout(),
                                step.axes, bytes),
           step.is_once});
      continue;
    }
    const Site& site = program.sites[step.site];
    is_product[step.writes] = IsProduct(site.space->declaration(), step.stage);
    times.push_back(
        {site.is_recomputed        ? Timing::kRecomputed
         : is_product[step.writes] ? Timing::kProducts
                                   : Timing::kOtherKernels,
         KernelSeconds(*site.space, site.strategy, step.stage, cluster),
         step.is_once});
  }
  return times;
}

// It reads the term and the sum, and writes the sum.
double AccumulationSeconds(DType dtype, const Cluster& cluster) {
  return (1 + 2.0 * SumBytes(dtype) / SizeOf(dtype)) /
         (cluster.memory_bandwidth * cluster.memory_efficiency);
}

bool IsProduct(const Declaration& declaration, int stage) {
  return declaration.stages[stage].flops > 0 && IsHeavy(declaration);
}

absl::StatusOr<std::vector<Estimate>> EstimateStages(const Plan& plan,
                                                     const Cluster& cluster,
                                                     Optimizer optimizer) {
  SW_ASSIGN_OR_RETURN(const std::vector<StepTime> times,
                      StepTimes(plan, cluster));
  const std::vector<Mesh> meshes = plan.stages();
  // By stage: one micro-batch's, and that of what runs once.
  std::vector<std::array<Estimate, 2>> parts(meshes.size());
  for (size_t s = 0; s < times.size(); ++s) {
    const size_t stage =
        absl::c_find(meshes, plan.steps()[s].target.mesh()) - meshes.begin();
    const auto [kind, seconds, is_once] = times[s];
    parts[stage][is_once ? 1 : 0].time.seconds[kind] += seconds;
  }
  std::vector<Estimate> stages;
  for (const Footprint& peak : Footprints(plan, optimizer).peaks) {
    const auto& [each, once] = parts[stages.size()];
    Estimate& stage = stages.emplace_back(
        Estimate{.memory = peak,
                 .fits = static_cast<double>(peak.total()) <= cluster.memory});
    auto& [seconds, hidden] = stage.time;
    for (size_t kind = 0; kind < seconds.size(); ++kind)
      seconds[kind] = each.time.seconds[kind] * plan.microbatches() +
                      once.time.seconds[kind];
    const double traffic = seconds[Timing::kWeightTraffic];
    const double late =
        (each.time.seconds[Timing::kWeightTraffic] - each.compute_seconds()) *
            HidingWindow(plan.source().program().pipeline) +
        once.time.seconds[Timing::kWeightTraffic];
    hidden = std::min(stage.compute_seconds(), traffic - std::max(late, 0.0));
  }
  return stages;
}

double HidingWindow(const Pipeline& pipeline) {
  const auto& [stages, chunks, microbatches] = pipeline;
  const double group =
      std::clamp<double>(static_cast<double>(stages.size()), 1, microbatches);
  return 1 + (group - 1) * (chunks - 1) / chunks;
}

double PipelineSeconds(absl::Span<const double> stages, int chunks,
                       int microbatches) {
  const double slowest = std::ranges::max(stages);
  if (stages.size() == 1 || std::isinf(slowest)) return slowest;
  const double all = absl::c_accumulate(stages, 0.0);
  // The second is for so few micro-batches that they never fill it.
  return std::max(slowest + (all - slowest) / microbatches / chunks,
                  (all + slowest * (microbatches - 1) / chunks) / microbatches);
}

absl::StatusOr<Estimate> EstimatePlan(const Plan& plan, const Cluster& cluster,
                                      Optimizer optimizer) {
  SW_ASSIGN_OR_RETURN(const std::vector<Estimate> stages,
                      EstimateStages(plan, cluster, optimizer));
  std::vector<double> seconds;
  seconds.reserve(stages.size());
  for (const Estimate& stage : stages) seconds.push_back(stage.seconds());
  Estimate estimate = std::ranges::max(
      stages, {}, [](const Estimate& stage) { return stage.memory.total(); });
  estimate.time = std::ranges::max(stages, {}, &Estimate::seconds).time;
  estimate.time.seconds[Timing::kBubble] =
      PipelineSeconds(seconds, plan.chunks(), plan.microbatches()) -
      estimate.seconds();
  return estimate;
}

}  // namespace shardwise
