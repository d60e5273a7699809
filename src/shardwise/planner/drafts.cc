#include "shardwise/planner/drafts.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/segments.h"
#include "shardwise/graph/stages.h"
#include "shardwise/planner/cuts.h"
#include "shardwise/planner/traffic.h"

namespace shardwise {
namespace {

// By stage, for a step on one card.
std::vector<double> UnsplitSeconds(const Flow& flow, size_t stages,
                                   const Cluster& cluster) {
  const int count = flow.pipeline.microbatches;
  std::vector<std::optional<double>> by_call(flow.calls.size());
  std::vector<double> seconds(stages);
  for (const FlowNode& node : flow.nodes) {
    if (node.call == kAbsent) continue;
    const Flow::Call& call = flow.calls[node.call];
    std::optional<double>& own = by_call[node.call];
    if (!own) own = ComputeSeconds(call, call.space->Unsplit(), cluster, count);
    seconds[flow.StageOf(node)] += *own * count;
  }
  return seconds;
}

double ModelFlops(const Flow& flow) {
  std::array<double, 2> flops{};
  for (const FlowNode& node : flow.nodes) {
    if (node.call == kAbsent) continue;
    const Flow::Call& call = flow.calls[node.call];
    const Declaration& declaration = call.space->declaration();
    for (int s = 0; IsHeavy(declaration) && s < std::ssize(declaration.stages);
         ++s) {
      if (call.IsLive(declaration.stages[s].output))
        flops[node.is_backward ? 1 : 0] +=
            call.space->StageFlops(call.space->Unsplit(), s);
    }
  }
  return flops[0] + std::min(flops[1], 2 * flops[0]);
}

}  // namespace

double ComputeSeconds(const Flow::Call& call, const Strategy& strategy,
                      const Cluster& cluster, int microbatches) {
  const std::vector<Stage>& stages = call.space->declaration().stages;
  double seconds = 0;
  for (int s = 0; s < std::ssize(stages); ++s) {
    const int made = stages[s].output;
    if (!call.IsLive(made)) continue;
    const bool is_once =
        call.IsSettled(made) && !call.space->MadeAcross(made).varies();
    seconds += KernelSeconds(*call.space, strategy, s, cluster) /
               (is_once ? microbatches : 1);
    const StrategySpace& space = *call.space;
    if (space.MadeAcross(made) == space.UsedAcross(made) ||
        IsProduct(space.declaration(), s))
      continue;
    const TensorSpec term =
        space.SpecOf(strategy, made, space.Made(strategy, made));
    seconds += static_cast<double>(term.LargestShardBytes()) *
               AccumulationSeconds(term.dtype(), cluster);
  }
  return seconds;
}

absl::StatusOr<Drafter> Drafter::Create(const Graph& graph,
                                        const Cluster& cluster,
                                        const AutoshardOptions& options) {
  PropagateOptions own = graph.options();
  own.backward = options.optimizer != Optimizer::kNone;
  own.regather = false;
  own.cost.reset();
  Drafter drafter(graph.flow(), own, cluster);
  Flow& flow = drafter.forward_;
  DropUnused(flow, /*stages=*/false);
  SW_RETURN_IF_ERROR(drafter.Measure(/*finely=*/false, drafter.coarse_));
  if (options.stages.value_or(1) * options.chunks.value_or(1) >
      drafter.layers())
    SW_RETURN_IF_ERROR(drafter.Measure(/*finely=*/true, drafter.fine_));
  SW_RETURN_IF_ERROR(MarkSegments(flow, options.recompute));
  StageByAnnotations(flow);
  return drafter;
}

// With each unit as a stage, the backward pass falls to them by itself.
absl::Status Drafter::Measure(bool finely, Units& units) {
  units.of_node = Layers(forward_, finely);
  Flow flow = forward_;
  for (FlowTensor& tensor : flow.tensors) tensor.stage = 0;
  StageAs(flow, units.of_node);
  SW_RETURN_IF_ERROR(Complete(flow, options_));
  units.seconds = UnsplitSeconds(
      flow, units.of_node.empty() ? 1 : units.of_node.back() + 1, *cluster_);
  model_flops_ = ModelFlops(flow);
  return absl::OkStatus();
}

absl::Status Drafter::CheckMicrobatches(int count) const {
  Flow flow = forward_;
  SW_RETURN_IF_ERROR(Complete(flow, options_));
  return CutIntoMicrobatches(flow, count);
}

absl::Status Drafter::Cut(Arrangement& arrangement,
                          const std::vector<double>& drags) const {
  if (!given().stages.empty()) return absl::OkStatus();
  const std::vector<double>& seconds = UnitsFor(arrangement).seconds;
  const int count = arrangement.stages * arrangement.chunks;
  if (count > std::ssize(seconds)) {
    return Invalid("stages times chunks is ", count,
                   ", but the graph can be cut into only ",
                   std::max<size_t>(seconds.size(), layers()), " parts");
  }
  arrangement.cuts = EvenCuts(
      seconds, arrangement.chunks,
      drags.empty() ? std::vector<double>(arrangement.stages, 1) : drags);
  return absl::OkStatus();
}

double Drafter::IdealSeconds(const Arrangement& arrangement,
                             const std::vector<double>& drags) const {
  const auto& [mesh, stages, chunks, microbatches, cuts] = arrangement;
  if (!given().stages.empty())
    return absl::c_accumulate(coarse_.seconds, 0.0) /
           static_cast<double>(cluster_->size());
  std::vector<double> loads =
      Loads(UnitsFor(arrangement).seconds, cuts, stages);
  for (size_t stage = 0; stage < drags.size(); ++stage)
    loads[stage] *= drags[stage];
  return PipelineSeconds(loads, chunks, microbatches) / mesh.num_devices();
}

absl::StatusOr<Draft> Drafter::Make(const Arrangement& arrangement) {
  const auto& [mesh, stages, chunks, microbatches, cuts] = arrangement;
  Draft draft{forward_, options_};
  Flow& whole = draft.whole;
  if (given().stages.empty()) {
    whole.pipeline = {{stages == 1 ? mesh : mesh.From(0)}, chunks};
    for (int64_t stage = 1; stage < stages; ++stage)
      whole.pipeline.stages.push_back(mesh.From(stage * mesh.num_devices()));
    std::vector<int> of_node = UnitsFor(arrangement).of_node;
    for (int& unit : of_node)
      unit =
          static_cast<int>(absl::c_upper_bound(cuts, unit) - cuts.begin() - 1) %
          stages;
    if (stages > 1) StageAs(whole, of_node);
  }
  const std::vector<Mesh>& meshes = whole.pipeline.stages;
  SW_ASSIGN_OR_RETURN(draft.fabrics, cluster_->FabricsOf(meshes));
  SW_RETURN_IF_ERROR(Complete(whole, options_));
  SW_RETURN_IF_ERROR(WidenSums(whole, [](size_t) { return true; }).status());
  SW_RETURN_IF_ERROR(CutIntoMicrobatches(whole, microbatches));
  draft.hidden = HiddenTensors(whole);
  draft.ideals = UnsplitSeconds(whole, meshes.size(), *cluster_);
  if (tables_ == nullptr || last_.mesh != mesh ||
      last_.microbatches != microbatches)
    tables_ = std::make_shared<Tables>();
  last_ = arrangement;
  for (size_t stage = 0; stage < meshes.size(); ++stage) {
    draft.ideals[stage] /= meshes[stage].num_devices();
    const bool is_alike =
        meshes[stage].shape() == meshes[0].shape() &&
        draft.fabrics[stage].in_node == draft.fabrics[0].in_node;
    draft.tables.push_back(is_alike ? tables_ : std::make_shared<Tables>());
  }
  draft.node_seconds = absl::c_accumulate(coarse_.seconds, 0.0) /
                       static_cast<double>(cluster_->size()) *
                       static_cast<double>(meshes.size()) / microbatches /
                       static_cast<double>(forward_.nodes.size() + 1);
  return draft;
}

}  // namespace shardwise
