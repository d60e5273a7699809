// Lays a flow over the stages of a pipeline. Each stage is then planned as a
// flow of its own, since what a transfer costs its receiver does not depend on
// how the sender holds the tensor.
#ifndef SHARDWISE_GRAPH_STAGES_H_
#define SHARDWISE_GRAPH_STAGES_H_

#include <memory>
#include <vector>

#include "shardwise/graph/placed_flow.h"

namespace shardwise {

// Both take a forward flow, and add the copies that cross between stages. The
// first goes by the meshes of its annotations, as docs/pipelines.md says.
void StageByAnnotations(Flow& flow);
// `of_node` has an index into the stages of the flow's pipeline.
void StageAs(Flow& flow, const std::vector<int>& of_node);

// Makes the updates nodes. Each runs with the first weight, gradient or result
// of an update that it reads, and an optimizer's state lies where it is read.
void StageUpdates(Flow& flow);

// What a complete flow has on one stage, whose mesh is `mesh`.
Flow FlowOfStage(const Flow& whole, int stage, const Mesh& mesh);
// Without the strategies that are for the other stages' nodes.
PropagateOptions OptionsOfStage(const Flow& whole, int stage,
                                PropagateOptions options);

// The stages' steps as one plan. `summary` has what its operands do not say.
Plan Join(const Flow& whole,
          const std::vector<std::shared_ptr<const GraphPlan>>& stages,
          PlanSource::Summary summary);

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_STAGES_H_
