// Makes a network's choices for the least communication. It takes one mesh axis
// at a time, finds the best choices on it for the whole graph with the other
// axes as they are, and goes round until none can do better. Then it takes the
// axes in pairs.
#ifndef SHARDWISE_GRAPH_SOLVER_H_
#define SHARDWISE_GRAPH_SOLVER_H_

#include "shardwise/graph/network.h"
#include "shardwise/reshard/cost_model.h"

namespace shardwise {

// `cost` may be null.
absl::StatusOr<Solution> Solve(const Flow& flow, const Network& network,
                               const CostModel* cost);

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_SOLVER_H_
