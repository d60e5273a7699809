// The usual ways of sharding, to set beside the planner's own.
#ifndef SHARDWISE_PLANNER_SCHEMES_H_
#define SHARDWISE_PLANNER_SCHEMES_H_

#include <string>
#include <vector>

#include "shardwise/planner/step_problem.h"

namespace shardwise {

struct NamedScheme {
  std::string name;  // Those of one name differ in their meshes.
  Graph graph;
  Scheme scheme;
};

// Data parallelism, FSDP, and FSDP with tensor parallelism. They ignore the
// graph's annotations. The last takes the graph's mesh if that has two axes.
absl::StatusOr<std::vector<NamedScheme>> UsualSchemes(const Graph& graph,
                                                      const Cluster& cluster);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_SCHEMES_H_
