// From a graph to its plan.
#include "shardwise/base/status.h"
#include "shardwise/graph/graph.h"
#include "shardwise/graph/solver.h"
#include "shardwise/graph/stages.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/infer/reasons.h"
#include "shardwise/layout/placements.h"

namespace shardwise {
namespace {

// A half-type sum stays partial only as far as its own annotation asks.
absl::StatusOr<PlacedFlow> Place(Flow flow, const PropagateOptions& options) {
  const auto asked = [](const Flow& in, size_t node) {
    return in.tensors[in.nodes[node].outputs[0]].annotation.value_or(Layout());
  };
  SW_RETURN_IF_ERROR(WidenSums(flow, [&](size_t node) {
                       return asked(flow, node).partial.empty();
                     }).status());
  Network network(flow);
  SW_RETURN_IF_ERROR(network.Constrain(flow, options));
  SW_ASSIGN_OR_RETURN(
      Solution solution,
      Solve(flow, network, options.cost ? &*options.cost : nullptr));
  PlacedFlow placed{std::move(flow), std::move(network), std::move(solution),
                    options.cost};
  SW_ASSIGN_OR_RETURN(const bool again,
                      WidenSums(placed.flow, [&](size_t node) {
                        return !placed.Left(node, 0)
                                    .ReducedFor(asked(placed.flow, node))
                                    .empty();
                      }));
  if (again) return Place(std::move(placed.flow), options);
  return placed;
}

absl::StatusOr<std::shared_ptr<const GraphPlan>> PlanOnOneMesh(
    Flow flow, const PropagateOptions& options) {
  const Mesh mesh = flow.mesh;
  SW_ASSIGN_OR_RETURN(PlacedFlow placed, Place(std::move(flow), options));
  auto source = std::make_shared<const GraphPlan>(std::move(placed));
  if (!options.strict) return source;
  const std::optional<Step>& step = source->notes().unasked;
  if (!step) return source;
  return Invalid(
      "strict mode: tensor ", Quoted(step->tensor), " needs ", Name(step->kind),
      " over ", AxesText(mesh, step->axes), " from ",
      PlacementsText(step->source.layout(), mesh), " to ",
      PlacementsText(step->target.layout(), mesh), ", which nothing asks for (",
      Printable(step->reason),
      "); put a reshard node before its reader, or if the tensor has no "
      "layout yet, annotate it: a gradient goes by '<tensor>.grad'");
}

// Between meshes of one shape a tensor arrives as it leaves, so that the
// annotations of one stage reach into the next.
absl::StatusOr<Plan> PlanPipeline(Flow whole, const PropagateOptions& options) {
  SW_RETURN_IF_ERROR(WidenSums(whole, [](size_t) { return true; }).status());
  SW_RETURN_IF_ERROR(CutIntoMicrobatches(whole, options.microbatches));
  if (whole.pipeline.stages.empty()) whole.pipeline.stages = {whole.mesh};
  std::vector<std::shared_ptr<const GraphPlan>> stages;
  std::vector<std::optional<TensorSpec>> sent(whole.tensors.size());
  for (const Mesh& mesh : whole.pipeline.stages) {
    const int stage = static_cast<int>(stages.size());
    for (const FlowNode& node : whole.nodes) {
      if (!whole.Crosses(node)) continue;
      const std::optional<TensorSpec>& spec = sent[node.inputs[0]];
      if (spec && spec->mesh().shape() == mesh.shape() &&
          spec->layout().partial.empty() &&
          whole.tensors[node.outputs[0]].stage == stage)
        whole.tensors[node.outputs[0]].annotation = spec->layout();
    }
    SW_ASSIGN_OR_RETURN(stages.emplace_back(),
                        PlanOnOneMesh(FlowOfStage(whole, stage, mesh),
                                      OptionsOfStage(whole, stage, options)));
    const GraphPlan& plan = *stages.back();
    for (size_t i = 0; i < plan.flow().outputs.size(); ++i)
      sent[plan.flow().tensors[plan.flow().outputs[i]].origin] =
          plan.outputs()[i];
  }
  return CheckFigures(Join(whole, stages, {.cost = options.cost}));
}

}  // namespace

absl::StatusOr<Plan> Propagate(const Graph& graph) {
  return Propagate(graph, graph.options());
}

absl::StatusOr<Plan> Propagate(const Graph& graph,
                               const PropagateOptions& options) {
  if (!graph.has_mesh()) return NoMesh("planning");
  return Propagate(graph.flow(), options);
}

absl::StatusOr<Plan> Propagate(Flow flow, const PropagateOptions& options) {
  StageByAnnotations(flow);
  SW_RETURN_IF_ERROR(Complete(flow, options));
  if (!flow.pipeline.stages.empty() || options.microbatches != 1)
    return PlanPipeline(std::move(flow), options);
  const Mesh mesh = flow.mesh;
  const double bytes = flow.BytesOfAll();
  SW_ASSIGN_OR_RETURN(const auto source,
                      PlanOnOneMesh(std::move(flow), options));
  return CheckFigures(Plan(source), mesh, bytes);
}

}  // namespace shardwise
