// A step that moves a tensor, as one rank carries it out with at most one of a
// framework's collectives. docs/training.md has the table.
#ifndef SHARDWISE_TRAIN_PASSAGE_H_
#define SHARDWISE_TRAIN_PASSAGE_H_

#include <optional>
#include <vector>

#include "shardwise/infer/step.h"

namespace shardwise {

// Between two flat buffers, in elements.
struct StridedCopy {
  Shape shape;
  std::array<int64_t, 2> offsets;  // The source's, and the target's.
  std::array<Shape, 2> strides;
};

// The shard is packed, the collective turns that into what is received, and
// this is unpacked into terms, which are then reduced.
struct Passage {
  // kAllGather, kReduceScatter, kAllReduce or kAllToAll.
  std::optional<StepKind> collective;
  AxisSet axes;
  // By member of the group. Those of a gather or a scatter are all the largest.
  std::vector<int64_t> sent;
  std::vector<int64_t> received;
  std::vector<StridedCopy> packed;
  std::vector<StridedCopy> unpacked;
  std::vector<StridedCopy> kept;  // From the shard straight to the terms.
  int terms = 1;
  double fill = 0;  // Where no copy reaches.
};

// Not for a kernel, a dispatch, a transfer or a sum over micro-batches.
Passage PassageOf(const Step& step, int rank);

}  // namespace shardwise

#endif  // SHARDWISE_TRAIN_PASSAGE_H_
