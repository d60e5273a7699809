// What the backward pass may compute again rather than keep.
//
// The forward pass is cut into segments, such as a model's layers. A tensor
// that stays within its segment can be made again from what entered that.
#ifndef SHARDWISE_GRAPH_SEGMENTS_H_
#define SHARDWISE_GRAPH_SEGMENTS_H_

#include <string>
#include <vector>

#include "shardwise/graph/network.h"

namespace shardwise {

struct Segments {
  static absl::StatusOr<Segments> Create(const Flow& flow,
                                         const Recomputation& recomputation);

  // By forward node. Its states are kOnce, kAgain or both.
  std::vector<int> of_node;
  std::vector<States> states;
  // By tensor: the node that can make it again, or kAbsent.
  std::vector<int> remakers;
};

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_SEGMENTS_H_
