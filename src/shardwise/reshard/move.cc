#include "shardwise/reshard/move.h"

#include <algorithm>
#include <array>
#include <vector>

#include "shardwise/base/arithmetic.h"

namespace shardwise {
namespace {

// What a device takes in when it wants `wanted` elements, in `terms` terms,
// and holds one term of `held` of them.
int64_t Receipt(int64_t wanted, int64_t held, int terms) {
  return SaturatingAdd(SaturatingMultiply(wanted, terms - 1), wanted - held);
}

// The other terms of its own chunk, then every other chunk.
int64_t AllReduceReceipt(int64_t elements, int terms, int index) {
  const int64_t chunk = Chunk({0, elements}, terms, index).size;
  return SaturatingAdd(SaturatingMultiply(chunk, terms - 1), elements - chunk);
}

// The largest shard of `to`, and the least that a device holds of its shard
// already. Where the axes of a dim diverge, some device holds none of it.
std::pair<int64_t, int64_t> WantedAndHeld(absl::Span<const int64_t> shape,
                                          const Mesh& mesh, const Layout& from,
                                          const Layout& to) {
  int64_t wanted = 1;
  int64_t held = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    const AxisList source = from.dims[d];
    const AxisList target = to.dims[d];
    const int64_t size =
        target.empty() ? shape[d] : CeilDiv(shape[d], mesh.Count(target));
    wanted *= size;
    if (target.StartsWith(source)) {
      held *= size;
    } else if (source.StartsWith(target)) {
      held *= FloorDiv(size, mesh.Count(source.From(target.size())));
    } else {
      held = 0;
    }
  }
  return {wanted, held};
}

// Finds the largest receipt on uneven shards, without visiting every rank. The
// move uses no axis of size 1.
class BusiestRank {
 public:
  BusiestRank(const TensorSpec& tensor, const Move& move)
      : tensor_(tensor), mesh_(tensor.mesh()), move_(move) {
    // A dim that both sides cut alike scales every receipt by the length of
    // the shard, which is greatest at coordinate 0. Only the others count.
    for (const Layout* layout : {&move.to, &move.from}) {
      for (int d = 0; d < layout->num_dims; ++d) {
        const AxisList source = move.from.dims[d];
        const AxisList target = move.to.dims[d];
        if (source == target) continue;
        nested_ &= source.StartsWith(target) || target.StartsWith(source);
        AddAxes(tensor.shape()[d], layout->dims[d]);
      }
    }
  }

  // Where the shards nest, a receipt depends on their lengths alone. Where they
  // do not, one of the same ranks nearly always holds none of a largest shard,
  // and the scan of all then ends at its first step.
  int64_t Find() {
    Visit(0, 0, /*every=*/false);
    if (!nested_) Visit(0, 0, /*every=*/true);
    return largest_;
  }

 private:
  // Notes the coordinates at which chunks get shorter.
  void AddAxes(int64_t size, AxisList axes) {
    std::vector<int64_t> lengths = {size};
    for (const int axis : axes) {
      std::vector<int>& coordinates = telling_[axis];
      if (coordinates.empty()) axes_.push_back(axis);
      const int parts = mesh_.size(axis);
      coordinates.insert(coordinates.end(), {0, 1, parts - 1});
      std::vector<int64_t> inner;
      for (const int64_t length : lengths) {
        if (length == 0) continue;
        const int64_t chunk = CeilDiv(length, parts);
        const int full = static_cast<int>(length / chunk);
        coordinates.insert(coordinates.end(), {std::min(full, parts - 1),
                                               std::min(full + 1, parts - 1)});
        inner.insert(inner.end(), {chunk, length % chunk});
      }
      lengths = Distinct(std::move(inner));
      coordinates = Distinct(std::move(coordinates));
    }
  }

  template <typename T>
  static std::vector<T> Distinct(std::vector<T> values) {
    std::ranges::sort(values);
    values.erase(std::unique(values.begin(), values.end()), values.end());
    return values;
  }

  // The axes from `depth` on are at 0, which gives the largest target shard.
  void Visit(int depth, int rank, bool every) {
    const int64_t most = SaturatingMultiply(
        NumElements(ShardBox(tensor_.shape(), move_.to, mesh_, rank)),
        int64_t{mesh_.Count(move_.reduced())} * SizeOf(tensor_.dtype()));
    if (depth == axes_.size()) {
      if (most <= largest_) return;
      largest_ = std::max(largest_, ReceivedBytes(tensor_, move_, rank));
      return;
    }
    const int axis = axes_[depth];
    const int64_t count = every ? mesh_.size(axis) : std::ssize(telling_[axis]);
    for (int i = 0; i < count && most > largest_; ++i) {
      const int coordinate = every ? i : telling_[axis][i];
      Visit(depth + 1, rank + coordinate * mesh_.stride(axis), every);
    }
  }

  const TensorSpec& tensor_;
  const Mesh& mesh_;
  const Move move_;
  AxisList axes_;  // The target's first, outermost first.
  std::array<std::vector<int>, kMaxMeshAxes> telling_;  // Coordinates by axis.
  bool nested_ = true;
  int64_t largest_ = 0;
};

}  // namespace

absl::string_view Name(StepKind kind) {
  static constexpr std::array<absl::string_view, 9> kNames = {
      "kernel",     "slice",          "make_partial",
      "all_gather", "reduce_scatter", "all_reduce",
      "all_to_all", "permute",        "exchange"};
  return kNames[static_cast<size_t>(kind)];
}

AxisSet SpannedAxes(const Layout& from, const Layout& to, const Mesh& mesh) {
  AxisSet axes = from.partial - to.partial;
  for (int d = 0; d < from.num_dims; ++d) {
    const AxisList source = from.dims[d];
    const AxisList target = to.dims[d];
    // An axis stays out of it if it cuts the same chunks on both sides.
    bool same_chunks = true;
    for (int i = 0; i < source.size(); ++i) {
      same_chunks = same_chunks && i < target.size() &&
                    mesh.size(source[i]) == mesh.size(target[i]);
      if (!same_chunks || source[i] != target[i]) axes.insert(source[i]);
    }
  }
  return axes;
}

double EstimateReceipt(absl::Span<const int64_t> shape, const Mesh& mesh,
                       const Layout& from, const Layout& to) {
  const auto [wanted, held] = WantedAndHeld(shape, mesh, from, to);
  const int terms = mesh.Count(from.partial - to.partial);
  const bool all_reduce = terms > 1 && from.dims == to.dims;
  return static_cast<double>(all_reduce ? AllReduceReceipt(wanted, terms, 0)
                                        : Receipt(wanted, held, terms));
}

int64_t ReceivedBytes(const TensorSpec& tensor, const Move& move, int rank) {
  if (!Communicates(move.kind)) return 0;
  const Mesh& mesh = tensor.mesh();
  const Box wanted = ShardBox(tensor.shape(), move.to, mesh, rank);
  const Box held = ShardBox(tensor.shape(), move.from, mesh, rank);
  const int terms = mesh.Count(move.reduced());
  const int64_t elements =
      move.kind == StepKind::kAllReduce
          ? AllReduceReceipt(NumElements(wanted), terms,
                             mesh.IndexInGroup(rank, move.axes))
          : Receipt(NumElements(wanted), NumElements(Intersect(wanted, held)),
                    terms);
  return SaturatingMultiply(elements, SizeOf(tensor.dtype()));
}

int64_t LargestReceipt(const TensorSpec& tensor, const Move& move) {
  if (!Communicates(move.kind)) return 0;
  if (move.kind == StepKind::kAllReduce) return ReceivedBytes(tensor, move, 0);
  const Mesh& mesh = tensor.mesh();
  const Layout from = move.from.Only(mesh.wide_axes());
  const Layout to = move.to.Only(mesh.wide_axes());
  for (int d = 0; d < from.num_dims; ++d) {
    const int64_t size = tensor.shape()[d];
    if (from.dims[d] != to.dims[d] &&
        !(Divides(mesh.Count(from.dims[d]), size) &&
          Divides(mesh.Count(to.dims[d]), size))) {
      return BusiestRank(tensor, {move.kind, from, to, move.axes}).Find();
    }
  }
  const auto [wanted, held] = WantedAndHeld(tensor.shape(), mesh, from, to);
  return SaturatingMultiply(
      Receipt(wanted, held, mesh.Count(from.partial - to.partial)),
      SizeOf(tensor.dtype()));
}

}  // namespace shardwise
