// The elements that two shards have in common, as strided boxes.
#ifndef SHARDWISE_EXEC_OVERLAP_H_
#define SHARDWISE_EXEC_OVERLAP_H_

#include <array>

#include "absl/container/inlined_vector.h"
#include "shardwise/layout/geometry.h"

namespace shardwise {

struct Overlap {
  // The dense arrays that the elements lie in: the two shards, and one that has
  // nothing else.
  enum Side : uint8_t { kFirst, kSecond, kPacked };

  // Equal blocks make one piece, with a dim that runs over them.
  struct Piece {
    Shape shape;
    std::array<int64_t, 3> offsets{};  // By side, in elements.
    std::array<Shape, 3> strides;
  };

  Overlap(const Region& first, const Region& second);
  // Of two matrices with the same columns: only these rows, which ascend.
  Overlap(const Region& first, const Region& second,
          absl::Span<const int64_t> rows);

  int64_t size = 1;                      // In elements.
  absl::InlinedVector<Piece, 1> pieces;  // None is empty.
};

// All the indices of `shape`.
Region WholeOf(absl::Span<const int64_t> shape);

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_OVERLAP_H_
