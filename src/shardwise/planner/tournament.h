// Picks among the meshes, stages, chunks and micro-batches of a graph.
#ifndef SHARDWISE_PLANNER_TOURNAMENT_H_
#define SHARDWISE_PLANNER_TOURNAMENT_H_

#include <memory>

#include "shardwise/planner/contender.h"

namespace shardwise {

struct Winner {
  // The fastest that fits, or else the smallest. Null if nothing keeps to the
  // graph's annotations and options.
  std::unique_ptr<Contender> contender;
  double model_flops = 0;
  absl::Status cuttable;  // As in Field.
};

// It gives up on what cannot beat `rival`. The winner refers to `cluster` and
// to `options`.
absl::StatusOr<Winner> HoldTournament(const Graph& graph,
                                      const Cluster& cluster,
                                      const AutoshardOptions& options,
                                      const Scheme& scheme, double effort,
                                      double rival = kNever);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_TOURNAMENT_H_
