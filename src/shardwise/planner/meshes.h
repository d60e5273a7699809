// The meshes that are worth trying on some nodes of so many cards.
#ifndef SHARDWISE_PLANNER_MESHES_H_
#define SHARDWISE_PLANNER_MESHES_H_

#include <vector>

#include "shardwise/layout/mesh.h"

namespace shardwise {

// Those of up to three axes, fewest first, but for any that another with as
// many axes can stand in for.
std::vector<Mesh> MeshesFor(int64_t nodes, int64_t cards);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_MESHES_H_
