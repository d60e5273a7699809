// Measures a cluster's figures by running plans on it.
#ifndef SHARDWISE_EXEC_CALIBRATE_H_
#define SHARDWISE_EXEC_CALIBRATE_H_

#include "shardwise/exec/communicator.h"
#include "shardwise/planner/cluster.h"

namespace shardwise {

// All the cards work at once, as they do in training. `memory` is a card's, and
// each timing takes about `seconds`. The rates are those attained, so every
// efficiency is 1. The note lists each collective's own figures. With one rank
// a process, all get the same answer.
absl::StatusOr<Cluster> Calibrate(const Backend& backend, int64_t nodes,
                                  int64_t cards, double memory, double seconds);

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_CALIBRATE_H_
