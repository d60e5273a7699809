// The reshards that a strategy pays for, and a lower bound on their price
// while some axes have yet to choose.
#ifndef SHARDWISE_INFER_EDGE_H_
#define SHARDWISE_INFER_EDGE_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "shardwise/infer/order_sieve.h"
#include "shardwise/infer/strategy.h"
#include "shardwise/reshard/route.h"

namespace shardwise {

// How a tensor lies along one axis.
struct Placement {
  int16_t dim = -1;
  std::optional<Reduce> partial;

  bool operator==(const Placement&) const = default;
};

// A shard becomes a term where it lies, unless the reduction has no identity.
inline bool IsPadded(Placement from, Placement to) {
  return from.dim >= 0 && to.partial && to.partial != Reduce::kAvg;
}

inline bool Travels(Placement from, Placement to) {
  return (from.dim >= 0 || from.partial) && from != to && !IsPadded(from, to);
}

// What axes do to one reshard. Every bit can only add to the price, so `|`
// joins the effects of several axes, and `&` leaves what all of one axis's
// choices would do. Axes of size 1 count only as `changed`.
struct Effect {
  AxisSet changed;
  AxisSet uncut;    // They do not cut the target's shards.
  AxisSet copies;   // They stay partial, so each term is resharded in full.
  AxisSet reduced;  // They stop being partial.
  AxisSet lost;     // They stop cutting their dim.
  AxisSet moved;    // Those of `lost` that cut another.
  AxisSet kept;     // They go on cutting their dim.
  // They lie inside an axis that comes to their dim or leaves it.
  AxisSet displaced;
  AxisSet scattered;  // Those of `reduced` that cut a dim.
  AxisSet shifted;    // Those of `kept` that have another place on their dim.
  AxisSet padded;     // They become partial, and keep a fixed source's cut.
  AxisSet elsewhere;  // They do not end up on the dim of Edge::slowest.
  uint16_t dims_losing = 0;
  uint16_t dims_gaining = 0;

  // Whether some device holds nothing of what it wants, in whatever order the
  // other end has its axes.
  bool diverges() const {
    return (dims_losing & dims_gaining) != 0 ||
           !(((kept | padded) & displaced) | shifted).empty();
  }

  bool operator==(const Effect& other) const {
    return std::bit_cast<Words>(*this) == std::bit_cast<Words>(other);
  }
  size_t Digest() const {
    const auto [a, b] = std::bit_cast<Words>(*this);
    return (a + 3 * b) * 0x9e3779b97f4a7c15 >> 61;
  }

  Effect operator|(const Effect& other) const {
    const auto [a, b] = std::bit_cast<Words>(*this);
    const auto [c, d] = std::bit_cast<Words>(other);
    return std::bit_cast<Effect>(Words{a | c, b | d});
  }
  Effect operator&(const Effect& other) const {
    const auto [a, b] = std::bit_cast<Words>(*this);
    const auto [c, d] = std::bit_cast<Words>(other);
    return std::bit_cast<Effect>(Words{a & c, b & d});
  }

 private:
  using Words = std::array<uint64_t, 2>;
};

struct Edge;

// Never above Router::Price on even shards, for any order of the axes on a dim.
class PriceBound {
 public:
  PriceBound(const Mesh& mesh, const CostModel* cost);

  double operator()(const Effect& effect, const Edge& edge) const;

  // An axis that is slower than some other and faster than none, or -1.
  int slowest() const {
    return levels_.empty() ? -1 : *levels_[0].slow.begin();
  }

 private:
  // A bandwidth below the highest: the axes that are no faster, and how much
  // longer a byte takes there than at the next bandwidth up.
  struct Level {
    AxisSet slow;
    double lag;
  };

  double Count(AxisSet axes) const { return counts_[axes.bits()]; }
  double Share(AxisSet axes) const { return shares_[axes.bits()]; }

  // What the busiest device receives, in pieces: the parts of the tensor that
  // it would have if every axis cut it.
  double Receipt(const Effect& effect) const {
    const double wanted = Count(effect.uncut);
    const double nested = effect.diverges() ? 0 : 1;
    if (effect.reduced.empty()) {
      return wanted * (1 - nested * Share(effect.lost));
    }
    // It takes in each term of its own piece but one that it holds, and then
    // the other pieces of its shard.
    return wanted + Count(effect.copies) * (Count(effect.reduced) - 1 -
                                            nested * Share(effect.moved));
  }
  // The part of that which comes in steps that span one of `slow`.
  double SlowReceipt(const Effect& effect, AxisSet slow, bool slowest) const;
  // The same for the direct route alone.
  double DirectReceipt(const Effect& effect, const Edge& edge,
                       AxisSet slow) const;
  // Whether the slowest axis stays on its dim, but cannot keep its place.
  bool ShiftsSlowest(const Effect& effect, const Edge& edge) const;
  double Seconds(Effect effect, const Edge& edge, double piece) const;

  // By set of axes. Only the mesh's sets are filled in.
  std::array<double, 1 << kMaxMeshAxes> counts_;
  std::array<double, 1 << kMaxMeshAxes> shares_;
  std::array<double, 1 << kMaxMeshAxes> latencies_;
  double one_device_;
  AxisSet wide_;
  bool timed_;
  double byte_seconds_ = 0;  // At the highest bandwidth.
  absl::InlinedVector<Level, kMaxMeshAxes> levels_;  // The slowest first.
};

// One reshard of one tensor. A null end is the strategy's to choose: the source
// of an edge with two null ends is the tensor as its stage makes it.
struct Edge {
  int tensor = kAbsent;
  const Layout* source = nullptr;
  const Layout* target = nullptr;
  Shape shape;
  // Those of the whole tensor, less what uneven shards may save on the bound.
  double bytes = 0;
  uint64_t bit = 0;  // Higher for an edge that comes earlier in a tie.
  // Whether axes that diverge on a dim leave some largest shard with nothing.
  bool may_diverge = true;
  // Whether any axis can cut any dim evenly, and no shard is interleaved.
  bool is_even = false;
  AxisSet source_uncut;  // Of a fixed source.
  // Where the slowest axis cuts the fixed end, if the edge is even.
  struct {
    int dim = -1;
    AxisSet outer;
    AxisSet inner;
  } slowest;

  std::array<Placement, kMaxMeshAxes> fixed_along;
  // By factor, one more than the first dim that has it.
  std::array<int8_t, kMaxFactors> dim_after{};

  Placement PlacementOf(AxisState state) const {
    if (state.is_partial()) return {.partial = state.reduce()};
    return {.dim = static_cast<int16_t>(
                state.is_split() ? dim_after[state.factor()] - 1 : -1)};
  }
  const Layout* fixed() const { return source != nullptr ? source : target; }

  // Reads the fixed end, once `is_even` is set. `slowest_axis` may be -1.
  void Survey(const Mesh& mesh, int slowest_axis);
  Effect EffectOf(const Mesh& mesh, int axis, Placement from,
                  Placement to) const;

  // For an edge with one fixed end: its price with `chosen` at the other.
  double Price(const Router& router, const Layout& chosen) const {
    return source != nullptr ? router.Price(*source, chosen)
                             : router.Price(chosen, *target);
  }
  // The least of those over every order of the axes on each dim of `chosen`.
  // None is below `floor`. `sieve` is a fresh one, if one applies.
  double LeastOverOrders(const Router& router, Layout chosen, double floor,
                         const std::optional<OrderSieve>& sieve) const;
};

inline double PriceBound::operator()(const Effect& effect,
                                     const Edge& edge) const {
  const double piece = edge.bytes * one_device_;
  if (timed_) return Seconds(effect, edge, piece);
  return (effect.lost | effect.reduced).empty() ? 0 : piece * Receipt(effect);
}

}  // namespace shardwise

#endif  // SHARDWISE_INFER_EDGE_H_
