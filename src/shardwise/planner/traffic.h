// Which communication can hide behind work: that of weights, which can start
// early, and of their gradients, for which nothing waits.
#ifndef SHARDWISE_PLANNER_TRAFFIC_H_
#define SHARDWISE_PLANNER_TRAFFIC_H_

#include <vector>

#include "shardwise/graph/flow.h"
#include "shardwise/infer/plan.h"

namespace shardwise {

// What a plan's slots hold of the model.
struct Holdings {
  explicit Holdings(const Plan& plan);

  struct Weight {
    int slot;
    int gradient = kAbsent;
  };
  std::vector<Weight> weights;  // Buffers too.
  // By slot: whether it comes from those alone.
  std::vector<bool> is_of_weights;
  std::vector<bool> hides;  // By step.
  std::vector<int> stages;  // By slot.
};

// By tensor: whether its reshards hide.
std::vector<bool> HiddenTensors(const Flow& flow);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_TRAFFIC_H_
