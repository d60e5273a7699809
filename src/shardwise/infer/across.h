// How a tensor lies across the micro-batches of a step. They are to the batch
// what the ranks of a mesh with one axis would be, but take turns.
#ifndef SHARDWISE_INFER_ACROSS_H_
#define SHARDWISE_INFER_ACROSS_H_

#include <utility>

#include "shardwise/layout/geometry.h"

namespace shardwise {

// By default, all have the same values.
struct Across {
  // From a layout on such a mesh, in which a partial is a sum.
  static Across Of(const Layout& layout) {
    return {layout.DimOf(0), layout.blocks[0], !layout.partial.empty()};
  }
  // `within` a micro-batch, with the micro-batches as one more axis.
  Layout Over(Layout within, int axis) const {
    if (is_partial)
      within.SetPartial(within.partial | AxisSet::Of(axis), Reduce::kSum);
    if (dim < 0) return within;
    const AxisList inner = std::exchange(within.dims[dim], {});
    within.dims[dim].push_back(axis);
    within.dims[dim].Append(inner);
    within.SetBlocks(axis, blocks);
    return within;
  }

  bool varies() const { return dim >= 0 || is_partial; }
  // The batch's shape from a micro-batch's, and back.
  Shape Whole(Shape shape, int count) const {
    if (dim >= 0) shape[dim] *= count;
    return shape;
  }
  Shape Part(Shape shape, int count) const {
    if (dim >= 0) shape[dim] /= count;
    return shape;
  }

  bool operator==(const Across&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Across& across) {
    return H::combine(std::move(state), across.dim, across.blocks.bits(),
                      across.is_partial);
  }

  int dim = -1;  // Each has an equal part of it.
  Blocks blocks;
  bool is_partial = false;  // Each has a term of it.
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_ACROSS_H_
