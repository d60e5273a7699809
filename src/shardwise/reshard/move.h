// One step from a layout to another.
#ifndef SHARDWISE_RESHARD_MOVE_H_
#define SHARDWISE_RESHARD_MOVE_H_

#include <cstdint>

#include "absl/strings/string_view.h"
#include "shardwise/layout/tensor_spec.h"

namespace shardwise {

enum class StepKind : uint8_t {
  kKernel,
  kSlice,
  kMakePartial,
  kAllGather,
  kReduceScatter,
  kAllReduce,
  kAllToAll,
  kPermute,
  kExchange,
  kTransfer,    // To another mesh.
  kDispatch,    // See infer/dispatch.h.
  kAccumulate,  // Adds up the terms of the micro-batches, where they lie.
};

absl::string_view Name(StepKind kind);

constexpr bool Communicates(StepKind kind) {
  return kind >= StepKind::kAllGather && kind != StepKind::kAccumulate;
}

// Two layouts fix what a step does, and its kind only names the pattern:
//
// - kMakePartial pads each shard with the identity. Along a new partial axis
//   that held replicas, only coordinate 0 keeps its values, unless the
//   reduction KeepsReplicas.
// - kAllReduce cuts each shard into flat chunks, one for each rank of the
//   group, which reduces that chunk and hands it to the others.
// - In every other kind a rank takes each term of its new shard from the rank
//   that holds it and that differs from itself only along `axes`.
// - A step to a window or from a spill changes nothing else. It is a kExchange,
//   or a kSlice if nothing travels.
struct Move {
  StepKind kind = StepKind::kSlice;
  Layout from;
  Layout to;
  AxisSet axes;

  // The partial axes that it reduces.
  AxisSet reduced() const { return from.partial - to.partial; }
};

// The axes along which data travels from one layout to the other.
AxisSet SpannedAxes(absl::Span<const int64_t> shape, const Mesh& mesh,
                    const Layout& from, const Layout& to);

// How the axes change in one step, between canonical layouts that use none of
// size 1.
struct Change {
  Change(absl::Span<const int64_t> shape, const Mesh& mesh, Layout from,
         Layout to);

  // Whether that kind of step, which adds no partial axis, can make it.
  bool IsA(StepKind kind) const;

  AxisSet reduced;
  bool permutes;       // Each shard goes whole to one device.
  bool nested = true;  // On each dim, one side cuts the other's shards further.
  AxisSet lost;        // If so, the axes by which they differ.
  AxisSet gained;
};

}  // namespace shardwise

#endif  // SHARDWISE_RESHARD_MOVE_H_
