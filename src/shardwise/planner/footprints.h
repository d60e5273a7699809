// The memory that a plan holds as it runs. docs/planner.md has the model.
#ifndef SHARDWISE_PLANNER_FOOTPRINTS_H_
#define SHARDWISE_PLANNER_FOOTPRINTS_H_

#include <vector>

#include "shardwise/infer/program.h"
#include "shardwise/planner/estimate.h"

namespace shardwise {

struct Footprints {
  Footprints(const Plan& plan, Optimizer optimizer);

  std::vector<Footprint> by_step;  // On its own stage, while it runs.
  std::vector<Footprint> peaks;    // By stage.
};

// The most micro-batches that a stage has begun and not ended, under 1F1B.
double InFlight(const Pipeline& pipeline, int stage);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_FOOTPRINTS_H_
