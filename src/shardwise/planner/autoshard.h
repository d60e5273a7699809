// The fastest plan that fits a cluster. docs/planner.md has the method.
#ifndef SHARDWISE_PLANNER_AUTOSHARD_H_
#define SHARDWISE_PLANNER_AUTOSHARD_H_

#include <optional>
#include <string>
#include <vector>

#include "shardwise/graph/graph.h"
#include "shardwise/planner/estimate.h"

namespace shardwise {

struct AutoshardOptions {
  // Without one, it plans the forward pass.
  Optimizer optimizer = Optimizer::kAdamW;
  Recomputation recompute = {.where_it_pays = true};
  // It searches those that are not given. With several stages, the graph's mesh
  // is that of each.
  std::optional<int> stages;
  std::optional<int> chunks;
  std::optional<int> microbatches;
};

// A named way of sharding, at its best: the fastest plan that fits, or failing
// that the smallest.
struct Alternative {
  std::string name;
  Mesh mesh;
  Estimate estimate;

  bool operator==(const Alternative&) const = default;
};

// What Autoshard knows of its plan.
struct Planning {
  Cluster cluster;
  Optimizer optimizer = Optimizer::kAdamW;
  Estimate estimate;
  double lower_bound =
      0;  // In seconds, for its meshes, cuts and micro-batches.
  double model_flops = 0;  // Of a step, on all the cards.
  std::vector<Alternative> alternatives;

  bool operator==(const Planning&) const = default;
};

// It chooses the mesh too, unless the graph has one. Annotations bind it, and
// so do the graph's options `strict`, `stationary` and `strategies`.
absl::StatusOr<Plan> Autoshard(const Graph& graph, const Cluster& cluster,
                               const AutoshardOptions& given = {});

// Null for a plan that Autoshard did not make.
const Planning* PlanningOf(const Plan& plan);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_AUTOSHARD_H_
