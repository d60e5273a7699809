// Links a network so that it says when each copy of a tensor is made and read,
// which is what memory depends on. On its way a tensor may pass through:
//
//   maker -> home -> kept -> hub -> forward readers
//                         -> hub -> readers that run again
//                                -> hub -> backward readers
//
// Only the kept copy lasts from one pass to the other. So a weight that is kept
// as it lies at home is gathered twice, and one that is kept whole, once. The
// kept copy may also be dropped, and made again.
//
// With micro-batches, a weight has one more copy after its home, which is made
// once and serves them all, and its gradient one in which their terms add up.
#ifndef SHARDWISE_GRAPH_SCHEDULE_H_
#define SHARDWISE_GRAPH_SCHEDULE_H_

#include "shardwise/graph/segments.h"

namespace shardwise {

// With `regather`, weights are kept as they lie.
absl::StatusOr<Network> Schedule(const Flow& flow,
                                 const PropagateOptions& options,
                                 bool forces_recomputation);

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_SCHEDULE_H_
