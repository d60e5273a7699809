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

// For each node of a forward flow, its segment. They count up from 0. With
// `finely`, one ends after each product.
std::vector<int> Layers(const Flow& flow, bool finely = false);
// Sets FlowNode::segment in a forward flow, where it may run again.
absl::Status MarkSegments(Flow& flow, const Recomputation& recomputation);

struct Segments {
  // If it `is_forced`, a segment runs again whole.
  Segments(const Flow& flow, bool is_forced);

  // By forward node: kOnce, kAgain or both.
  std::vector<States> states;
  // By tensor: the node that can make it again, or kAbsent.
  std::vector<int> remakers;
};

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_SEGMENTS_H_
