#include "shardwise/infer/edge.h"

#include <limits>

#include "absl/algorithm/container.h"

namespace shardwise {

Placement Placement::Of(const Layout& layout, int axis) {
  if (layout.partial.contains(axis)) return {.partial = layout.reduce};
  return {.dim = layout.DimOf(axis)};
}

Placement Placement::Of(const TensorDecl& tensor, AxisState state) {
  if (state.is_partial()) return {.partial = state.reduce()};
  if (!state.is_split()) return {};
  for (int d = 0; d < std::ssize(tensor.dims); ++d) {
    for (const int factor : tensor.dims[d].factors()) {
      if (factor == state.factor()) return {.dim = d};
    }
  }
  return {};
}

Effect Effect::Of(const Mesh& mesh, int axis, Placement from, Placement to,
                  const Layout* fixed) {
  const AxisSet self = AxisSet::Of(axis);
  Effect effect;
  if (from != to) effect.changed = self;
  if (mesh.size(axis) == 1) return effect;
  const bool padded = from.dim >= 0 && to.partial && to.partial != Reduce::kAvg;
  if (padded) return effect;
  if (to.dim < 0) effect.uncut = self;
  if (from == to) {
    if (to.partial) effect.copies = self;
    if (to.dim >= 0) effect.kept = self;
    return effect;
  }
  if (from.partial) effect.reduced = self;
  if (to.dim >= 0) effect.dims_gaining = 1 << to.dim;
  if (from.dim >= 0) {
    effect.lost = self;
    effect.dims_losing = 1 << from.dim;
    if (to.dim >= 0) effect.moved = self;
  }
  for (const int d : {from.dim, to.dim}) {
    bool inside = false;
    for (int other : fixed != nullptr && d >= 0 ? fixed->dims[d] : AxisList()) {
      if (inside) effect.displaced.insert(other);
      inside |= other == axis;
    }
  }
  return effect;
}

// NOLINTNEXTLINE(*-member-init): filling whole tables would swamp small meshes.
PriceBound::PriceBound(const Mesh& mesh, const CostModel* cost)
    : one_device_(1.0 / mesh.num_devices()), timed_(cost != nullptr) {
  counts_[0] = shares_[0] = 1;
  latencies_[0] = 0;
  for (unsigned set = 1; set < 1U << mesh.num_axes(); ++set) {
    const int axis = std::countr_zero(set);
    const unsigned rest = set & (set - 1);
    counts_[set] = counts_[rest] * mesh.size(axis);
    shares_[set] = 1 / counts_[set];
    if (timed_)
      latencies_[set] = std::max(latencies_[rest], cost->latency[axis]);
  }
  if (!timed_) return;
  std::vector<int> axes = mesh.wide_axes().ToVector();
  absl::c_sort(axes, [&](int a, int b) {
    return cost->bandwidth[a] < cost->bandwidth[b];
  });
  AxisSet slow;
  for (const int axis : axes) {
    const double seconds = 1 / cost->bandwidth[axis];
    if (seconds < byte_seconds_) {
      levels_.push_back({slow, byte_seconds_ - seconds});
    }
    byte_seconds_ = seconds;
    slow.insert(axis);
  }
}

double PriceBound::SlowReceipt(const Effect& effect, AxisSet slow,
                               bool slowest) const {
  const AxisSet lost = effect.lost & slow;
  const AxisSet reduced = effect.reduced & slow;
  // At best the other axes cut the tensor while it crosses the slow ones.
  const double wanted = Count((effect.uncut & slow) | effect.copies);
  const double nested = effect.diverges() ? 0 : 1;
  const bool moves = !(effect.moved & slow).empty();
  if (!reduced.empty()) {
    // Only an all-reduce can leave the rest of the exchange to faster axes.
    const bool exchanges =
        moves || (slowest && !(reduced - effect.uncut).empty());
    const double held = exchanges ? nested * Share(effect.moved) : 1;
    return wanted + Count(effect.copies) * (Count(reduced) - 1 - held);
  }
  if (lost.empty()) return 0;
  if (moves) return wanted * (1 - nested * Share(effect.moved | lost));
  return wanted * (1 - Share(lost));
}

double PriceBound::Seconds(const Effect& effect, double piece) const {
  if (piece == 0) return 0;
  double seconds = Receipt(effect) * byte_seconds_;
  for (const Level& level : levels_) {
    seconds +=
        level.lag * SlowReceipt(effect, level.slow, &level == levels_.data());
  }
  return latencies_[(effect.lost | effect.reduced).bits()] + piece * seconds;
}

double Edge::LeastOverOrders(const Router& router, Layout chosen, double floor,
                             int first_dim) const {
  int d = first_dim;
  while (d < chosen.num_dims && chosen.dims[d].size() < 2) ++d;
  if (d == chosen.num_dims) return Price(router, chosen);
  absl::InlinedVector<int, kMaxMeshAxes> axes;
  for (int axis : chosen.dims[d].ToSet()) axes.push_back(axis);
  double least = std::numeric_limits<double>::infinity();
  do {
    chosen.dims[d] = AxisList();
    for (int axis : axes) chosen.dims[d].push_back(axis);
    least = std::min(least, LeastOverOrders(router, chosen, floor, d + 1));
  } while (least > floor && absl::c_next_permutation(axes));
  return least;
}

}  // namespace shardwise
