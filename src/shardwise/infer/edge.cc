#include "shardwise/infer/edge.h"

#include <limits>

#include "absl/algorithm/container.h"

namespace shardwise {

void Edge::Survey(const Mesh& mesh, int slowest_axis) {
  if (fixed() == nullptr) return;
  const Layout& layout = *fixed();
  AxisSet uncut = mesh.wide_axes();
  for (int d = 0; d < layout.num_dims; ++d) {
    AxisSet outer;
    for (const int axis : layout.dims[d]) {
      fixed_along[axis].dim = static_cast<int16_t>(d);
      if (axis == slowest_axis && is_even) {
        const AxisSet wide = layout.dims[d].ToSet() & mesh.wide_axes();
        slowest = {d, outer & wide, wide - outer - AxisSet::Of(axis)};
      }
      outer.insert(axis);
    }
    uncut = uncut - outer;
  }
  for (const int axis : layout.partial)
    fixed_along[axis].partial = layout.reduce;
  if (source != nullptr) source_uncut = uncut;
}

Effect Edge::EffectOf(const Mesh& mesh, int axis, Placement from,
                      Placement to) const {
  const AxisSet self = AxisSet::Of(axis);
  Effect effect;
  if (from != to) effect.changed = self;
  if (mesh.size(axis) == 1) return effect;
  const bool is_padded = IsPadded(from, to);
  if ((is_padded ? from : to).dim != slowest.dim) effect.elsewhere = self;
  if (is_padded) {
    if (source == nullptr) return effect;
    effect.padded = self;
    // It goes inside any axis that comes, or else doubles what travels.
    effect.dims_losing = 1 << from.dim;
    return effect;
  }
  if (to.dim < 0) effect.uncut = self;
  if (from == to) {
    if (to.partial) effect.copies = self;
    if (to.dim >= 0) effect.kept = self;
    return effect;
  }
  if (from.partial) effect.reduced = self;
  if (from.partial && to.dim >= 0) effect.scattered = self;

  if (from.dim >= 0) {
    effect.lost = self;
    effect.dims_losing = 1 << from.dim;
    if (to.dim >= 0) effect.moved = self;
  }
  if (!may_diverge) return effect;
  if (to.dim >= 0) effect.dims_gaining = 1 << to.dim;
  for (const int d : {from.dim, to.dim}) {
    bool inside = false;
    for (int other :
         fixed() != nullptr && d >= 0 ? fixed()->dims[d] : AxisList()) {
      if (inside) effect.displaced.insert(other);
      inside |= other == axis;
    }
  }
  return effect;
}

// NOLINTNEXTLINE(*-member-init): filling whole tables would swamp small meshes.
PriceBound::PriceBound(const Mesh& mesh, const CostModel* cost)
    : one_device_(1.0 / mesh.num_devices()),
      wide_(mesh.wide_axes()),
      timed_(cost != nullptr) {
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
  const bool moves = !((effect.moved | effect.shifted) & slow).empty();
  if (!reduced.empty()) {
    // Only an all-reduce can leave the rest of the exchange to faster axes.
    const bool exchanges =
        moves || (slowest && !(reduced - effect.uncut).empty());
    const double held = exchanges ? nested * Share(effect.moved) : 1;
    return wanted + Count(effect.copies) * (Count(reduced) - 1 - held);
  }
  if (moves) return wanted * (1 - nested * Share(effect.moved | lost));
  return wanted * (1 - Share(lost));
}

double PriceBound::DirectReceipt(const Effect& effect, const Edge& edge,
                                 AxisSet slow) const {
  const AxisSet crossing = (effect.lost | effect.shifted) & slow;
  const bool is_one_step =
      edge.source != nullptr && (edge.source->partial - effect.copies).empty();
  if (is_one_step) return crossing.empty() ? 0 : Receipt(effect);
  const double terms = Count(effect.copies | effect.reduced);
  if (!((effect.moved | effect.shifted | effect.scattered) & slow).empty()) {
    // The first step, which takes in the terms, spans a slow axis.
    return terms *
           (1 -
            (effect.diverges() ? 0 : Share(effect.moved | effect.scattered)));
  }
  // Either that one does, or the last, which gathers the shard.
  return (crossing & effect.uncut).empty()
             ? 0
             : std::min(terms, Count(effect.uncut) / 2);
}

bool PriceBound::ShiftsSlowest(const Effect& effect, const Edge& edge) const {
  const auto& [dim, outer, inner] = edge.slowest;
  const AxisSet staying = effect.kept | effect.padded;
  if (dim < 0 || edge.source == nullptr || !staying.contains(slowest()))
    return false;
  // A padded axis goes inside the target's, unless it can be padded first.
  const AxisSet there = wide_ - effect.elsewhere;
  if (effect.kept.contains(slowest()))
    return (there - effect.padded).size() <= outer.size();
  if (there.size() <= outer.size()) return true;
  return (outer - staying).empty() && (!(inner & effect.kept).empty() ||
                                       ((effect.dims_gaining >> dim & 1) != 0 &&
                                        !(inner & effect.lost).empty()));
}

// Bounds each route of Router::Transfer by itself, where all can be taken.
double PriceBound::Seconds(Effect effect, const Edge& edge,
                           double piece) const {
  if (ShiftsSlowest(effect, edge)) effect.shifted = AxisSet::Of(slowest());
  const AxisSet spanned = effect.lost | effect.reduced | effect.shifted;
  if (spanned.empty() || piece == 0) return 0;
  const double receipt = Receipt(effect);
  double any = receipt * byte_seconds_;
  // What the direct route, and the best by fast axes, take beyond that.
  double direct = 0;
  double by_fast = std::numeric_limits<double>::infinity();
  for (const Level& level : levels_) {
    const double slow =
        SlowReceipt(effect, level.slow, &level == levels_.data());
    any += level.lag * slow;
    if (!edge.is_even) continue;
    direct += level.lag *
              std::max(DirectReceipt(effect, edge, level.slow) - slow, 0.0);
    // It scatters the source's whole shard, before any axis slices that.
    Effect rest = effect;
    rest.reduced = effect.reduced & level.slow;
    const double scatter =
        Count((edge.fixed() != nullptr ? edge.source_uncut : effect.uncut) |
              effect.reduced | effect.copies) *
        (1 - Share(effect.reduced - level.slow));
    // Then one step does all that the fast axes cannot.
    const AxisSet lost = effect.lost & level.slow;
    const double middle =
        lost.empty()
            ? 0
            : Count((effect.uncut & level.slow) | effect.copies) *
                  (1 - (effect.diverges() ? 0 : Share(effect.moved | lost)));
    by_fast =
        std::min(by_fast, std::max(scatter + Receipt(rest) - receipt, 0.0) *
                                  byte_seconds_ +
                              level.lag * std::max(middle - slow, 0.0));
  }
  return latencies_[spanned.bits()] + piece * (any + std::min(direct, by_fast));
}

double Edge::LeastOverOrders(const Router& router, Layout chosen, double floor,
                             const std::optional<OrderSieve>& sieve) const {
  absl::InlinedVector<absl::InlinedVector<AxisList, 8>, 4> orders(
      chosen.num_dims);
  for (int d = 0; d < chosen.num_dims; ++d) {
    std::optional<OrderSieve> own =
        chosen.dims[d].size() > 1 ? sieve : std::nullopt;
    if (own) own->Add(*source, chosen, d, /*lays_both=*/false);
    absl::InlinedVector<int, kMaxMeshAxes> axes;
    for (const int axis : chosen.dims[d].ToSet()) axes.push_back(axis);
    do {
      AxisList order;
      for (const int axis : axes) order.push_back(axis);
      if (!own || own->Passes(order)) orders[d].push_back(order);
    } while (absl::c_next_permutation(axes));
  }
  double least = std::numeric_limits<double>::infinity();
  for (size_t mix = 0; least > floor; ++mix) {
    size_t rest = mix;
    for (int d = 0; d < chosen.num_dims; ++d) {
      chosen.dims[d] = orders[d][rest % orders[d].size()];
      rest /= orders[d].size();
    }
    if (rest > 0) break;
    least = std::min(least, Price(router, chosen));
  }
  return least;
}

}  // namespace shardwise
