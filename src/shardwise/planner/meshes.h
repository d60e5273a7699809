// The meshes that are worth trying on a cluster.
#ifndef SHARDWISE_PLANNER_MESHES_H_
#define SHARDWISE_PLANNER_MESHES_H_

#include <vector>

#include "shardwise/planner/cluster.h"

namespace shardwise {

// Those of up to three axes, fewest first, but for any that another with as
// many axes can stand in for.
std::vector<Mesh> MeshesFor(const Cluster& cluster);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_MESHES_H_
