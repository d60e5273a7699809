#include "shardwise/infer/search.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/edge.h"
#include "shardwise/infer/plain_fit.h"
#include "shardwise/reshard/route.h"

namespace shardwise {
namespace {

// Bounds and prices round differently, so values this close are a tie.
constexpr double kTie = 1e-13;

// From here on, the orders of the axes are too many to price them all.
constexpr int kManyAxes = 4;
// On more axes than these, uneven shards are taken to save at most the rest of
// a bound, since a bound that holds for any would leave too much to search.
constexpr int kExactAxes = 4;
constexpr double kNearTie = 0.8;

int Compare(double a, double b) {
  return a > b * (1 + kTie) ? 1 : b > a * (1 + kTie) ? -1 : 0;
}

// The choices open to one axis, the preferred ones first.
using Candidates = absl::InlinedVector<uint16_t, 16>;
using Orders = absl::InlinedVector<AxisList, 8>;

// Orders strategies by price, then by work, then by which edges change their
// layout, then plain shards first, then by the places of their choices among
// the candidates.
//
// A node of the search leaves each axis some of its candidates. It drops those
// that cannot win whatever the other axes do, which sharpens the bound for the
// rest, and then branches on the axis that costs the most. It settles the sizes
// of the shards first, which decide most of the price, and only then which dims
// are cut.
class Search {
 public:
  Search(const StrategySpace& space, const CostModel* cost, bool count_work)
      : space_(space),
        mesh_(space.mesh()),
        cost_(cost),
        count_work_(count_work),
        num_axes_(mesh_.num_axes()),
        bound_(mesh_, cost) {}

  void AddEdge(int tensor, const Layout* source, const Layout* target) {
    const TensorDecl& declared = space_.declaration().tensors[tensor];
    Edge& edge = edges_.emplace_back();
    edge.tensor = tensor;
    edge.source = source;
    edge.target = target;
    for (int d = 0; d < std::ssize(declared.dims); ++d) {
      edge.shape.push_back(declared.dims[d].size);
      for (const int factor : declared.dims[d].factors()) {
        if (edge.dim_after[factor] == 0)
          edge.dim_after[factor] = static_cast<int8_t>(d + 1);
      }
    }
    edge.bit = uint64_t{1} << (64 - std::min<size_t>(edges_.size(), 64));
    edge.bytes =
        static_cast<double>(NumElements(edge.shape)) * SizeOf(declared.dtype);
    const bool is_even = absl::c_all_of(edge.shape, [&](int64_t size) {
      return Divides(mesh_.num_devices(), size);
    });
    may_be_uneven_ |= !is_even;
    edge.may_diverge =
        !space_.DerivesBlocks(tensor) && (is_even || num_axes_ > kExactAxes);
    const Layout* fixed = edge.fixed();
    edge.is_even = is_even && !edge.shape.empty() && declared.per_part < 0;
    if (fixed == nullptr || (is_even && fixed->IsPlain())) return;
    may_be_uneven_ = true;
    edge.is_even = false;
    space_.AddOffers(tensor, *fixed, offers_);
    edge.may_diverge &= fixed->IsPlain();
    // A device may hold more than its share, by as much as the shard is padded.
    double padding = 1;
    for (int d = 0; d < fixed->num_dims; ++d) {
      const AxisList axes = fixed->dims[d];
      if (axes.empty() || edge.shape[d] == 0) continue;
      const Indices held =
          ShardIndices(edge.shape[d], axes, fixed->blocks, mesh_, 0);
      padding *= static_cast<double>(held.size()) * mesh_.Count(axes) /
                 static_cast<double>(edge.shape[d]);
    }
    edge.bytes *= std::max(2 - padding, num_axes_ > kExactAxes ? kNearTie : 0);
  }

  // After the last edge.
  void Survey() {
    for (Edge& edge : edges_) {
      edge.may_diverge &= offers_.empty();
      edge.is_even &= edge.may_diverge;
      edge.Survey(mesh_, bound_.slowest());
    }
  }

  Candidates& candidates(int axis) { return candidates_[axis]; }

  // How many edges change along `axis` if it makes `choice`.
  int64_t Changes(int axis, const Choice& choice) const {
    return absl::c_count_if(edges_, [&](const Edge& edge) {
      const auto [from, to] = EndsOf(edge, axis, choice);
      return from != to;
    });
  }

  absl::StatusOr<Strategy> Run() {
    // The largest edge ends a sum soonest.
    if (num_axes_ >= kManyAxes)
      std::ranges::stable_sort(edges_, std::greater(), &Edge::bytes);
    FindRivals();
    if (!RunsForFree()) {
      Node root = Root();
      for (int axis = 0; axis < num_axes_; ++axis) {
        for (size_t place = 0; place < candidates_[axis].size(); ++place)
          AddOption(root, axis, place);
      }
      Descend(root);
    }
    if (!status_.ok()) return status_;
    return std::move(best_);
  }

 private:
  struct Score {
    double price = std::numeric_limits<double>::infinity();
    double work = 0;
    uint64_t changed = 0;  // A bit for each edge, the earliest highest.
    bool interleaves = false;
    std::array<uint16_t, kMaxMeshAxes> places{};
  };

  // A place among an axis's candidates, and the least price with it.
  struct Option {
    double price;
    uint16_t place;
    uint16_t kind;
    uint32_t effects;  // Where its run of `effects_` starts.
  };

  struct Rival {
    size_t edge;
    int factor;
    int place;
  };

  struct Node {
    AxisSet open;  // The axes that have yet to choose.
    // Each axis's run of `options_`, by ascending place.
    std::array<uint32_t, kMaxMeshAxes> first{};
    std::array<uint16_t, kMaxMeshAxes> count{};
    // By edge, what happens whichever of those are chosen.
    absl::InlinedVector<Effect, 8> effects;
  };

  // Without options so far.
  Node Root() {
    Node root{.open = AxisSet::FirstN(num_axes_)};
    root.effects.resize(edges_.size());
    effects_.clear();
    options_.clear();
    return root;
  }

  // They come by axis and place.
  void AddOption(Node& root, int axis, uint16_t place) {
    if (root.count[axis]++ == 0) root.first[axis] = options_.size();
    Option option{0, place, place, static_cast<uint32_t>(effects_.size())};
    for (const Edge& edge : edges_)
      effects_.push_back(EffectOf(edge, axis, CandidateAt(axis, place)));
    // Its kind is the first place that gives every edge shards of the same
    // size.
    const auto alike = [](const Effect& a, const Effect& b) {
      return a.uncut == b.uncut && a.copies == b.copies &&
             a.reduced == b.reduced;
    };
    for (size_t i = options_.size();
         num_axes_ >= kManyAxes && i-- > root.first[axis];) {
      const Effect* other = Effects(options_[i]);
      if (std::equal(other, other + edges_.size(), Effects(option), alike))
        option.kind = options_[i].place;
    }
    options_.push_back(option);
  }

  // Most calls in a model need move nothing, which few of the choices allow. So
  // those are searched first, and if that costs nothing, no other can win.
  bool RunsForFree() {
    std::array<uint64_t, kMaxMeshAxes> free{};
    for (int axis = 0; axis < num_axes_; ++axis) {
      const size_t count = candidates_[axis].size();
      if (count > 63) return false;
      free[axis] = (uint64_t{1} << count) - 1;
      for (const Edge& edge : edges_) {
        if (edge.bytes == 0 || mesh_.size(axis) == 1) continue;
        for (uint64_t rest = free[axis]; rest != 0; rest &= rest - 1) {
          const auto [from, to] =
              EndsOf(edge, axis, CandidateAt(axis, std::countr_zero(rest)));
          if (Travels(from, to)) free[axis] ^= rest & -rest;
        }
      }
      if (free[axis] == 0) return false;
    }
    Node root = Root();
    for (int axis = 0; axis < num_axes_; ++axis) {
      for (uint64_t rest = free[axis]; rest != 0; rest &= rest - 1)
        AddOption(root, axis, std::countr_zero(rest));
    }
    Descend(root);
    return best_score_.price == 0;
  }

  const Choice& CandidateAt(int axis, int place) const {
    return space_.choices()[candidates_[axis][place]];
  }

  static std::pair<Placement, Placement> EndsOf(const Edge& edge, int axis,
                                                const Choice& choice) {
    const auto [made, used] = choice.tensors[edge.tensor];
    if (edge.target != nullptr)
      return {edge.PlacementOf(used), edge.fixed_along[axis]};
    return {edge.source != nullptr ? edge.fixed_along[axis]
                                   : edge.PlacementOf(made),
            edge.PlacementOf(used)};
  }

  Effect EffectOf(const Edge& edge, int axis, const Choice& choice) const {
    const auto [from, to] = EndsOf(edge, axis, choice);
    return edge.EffectOf(mesh_, axis, from, to);
  }

  // By edge.
  const Effect* Effects(const Option& option) const {
    return effects_.data() + option.effects;
  }

  Router RouterOf(const Edge& edge) const {
    return {edge.shape, space_.declaration().tensors[edge.tensor].dtype, mesh_,
            cost_};
  }

  // The least work, if `axis` takes the candidate at `place`.
  double LeastWork(const Node& node, int axis, int place) const {
    if (!count_work_) return 0;
    const Declaration& declaration = space_.declaration();
    double total = 0;
    for (const Stage& stage : declaration.stages) {
      if (stage.optional) continue;
      double work = 1;
      for (FactorSet rest = stage.factors; rest != 0; rest &= rest - 1) {
        work *= static_cast<double>(
            declaration.factors[std::countr_zero(rest)].size);
      }
      const bool has_points = work > 0;
      for (int a = 0; a < num_axes_; ++a) {
        if (a == axis || node.count[a] == 1) {
          const Choice& choice =
              CandidateAt(a, a == axis ? place : options_[node.first[a]].place);
          if (!HasFactor(stage.factors, choice.factor) &&
              !HasFactor(stage.factors, choice.second_factor())) {
            continue;
          }
        }
        work /= mesh_.size(a);
      }
      total += has_points ? std::max(work, 1.0) : 0;
    }
    return total;
  }

  // Whether `axis` could still win with `option`.
  bool IsPromising(const Node& node, int axis, Option option) const {
    if (const int order = Compare(option.price, best_score_.price)) {
      return order < 0;
    }
    Score least{option.price, LeastWork(node, axis, option.place)};
    const Effect* effects = Effects(option);
    for (size_t e = 0; e < edges_.size(); ++e) {
      if (edges_[e].fixed() != nullptr &&
          !(node.effects[e] | effects[e]).changed.empty()) {
        least.changed |= edges_[e].bit;
      }
    }
    for (int a = 0; a < num_axes_; ++a) {
      least.places[a] =
          a == axis ? option.place : options_[node.first[a]].place;
    }
    return Beats(least, best_score_);
  }

  // Edges that have the slowest axis at different places on one factor cannot
  // all leave it there, and a step that shifts it is slow.
  void FindRivals() {
    if (cost_ == nullptr || space_.has_compound_dims() || space_.fetches())
      return;
    for (size_t e = 0; e < edges_.size(); ++e) {
      const auto& [d, outer, inner] = edges_[e].slowest;
      if (d >= 0)
        rivals_.push_back(
            {e, space_.declaration().tensors[edges_[e].tensor].dims[d].label(),
             outer.size()});
    }
    const auto all = rivals_;
    std::erase_if(rivals_, [&](const Rival& a) {
      return absl::c_none_of(all, [&](const Rival& b) {
        return a.factor == b.factor && a.place != b.place;
      });
    });
  }

  // What that adds to the bound at `node`, with `effects` too.
  double Rivalry(const Node& node, const Effect* effects) const {
    const AxisSet axis = AxisSet::Of(bound_.slowest());
    std::array<double, kMaxMeshAxes> by_place{};
    int factor = -1;
    for (const Rival& rival : rivals_) {
      Effect effect = node.effects[rival.edge] | effects[rival.edge];
      if ((effect.kept & axis).empty() ||
          (factor >= 0 && factor != rival.factor))
        continue;
      factor = rival.factor;
      by_place[rival.place] -= bound_(effect, edges_[rival.edge]);
      effect.shifted = axis;
      by_place[rival.place] += bound_(effect, edges_[rival.edge]);
    }
    *absl::c_max_element(by_place) = 0;
    return absl::c_accumulate(by_place, 0.0);
  }

  // Drops the options of `axis` that cannot win, and gives the least price of
  // the others.
  double Narrow(Node& node, int axis) {
    const size_t first = options_.size();
    const double limit = best_score_.price * (1 + kTie);
    double least = std::numeric_limits<double>::infinity();
    // Options mostly do the same to an edge as some earlier one.
    absl::InlinedVector<std::array<std::pair<Effect, double>, 8>, 8> known(
        cost_ != nullptr ? edges_.size() : 0);
    const auto bound = [&](size_t e, const Effect& own) {
      if (known.empty()) return bound_(node.effects[e] | own, edges_[e]);
      auto& [effect, price] = known[e][own.Digest() % known[e].size()];
      if (price == 0 || effect != own) {
        effect = own;
        price = bound_(node.effects[e] | own, edges_[e]);
      }
      return price;
    };
    for (size_t i = 0; i < node.count[axis]; ++i) {
      Option option = options_[node.first[axis] + i];
      option.price = 0;
      const Effect* effects = Effects(option);
      for (size_t e = 0; e < edges_.size() && option.price <= limit; ++e)
        option.price += bound(e, effects[e]);
      if (!rivals_.empty() && option.price <= limit)
        option.price += Rivalry(node, effects);
      if (!IsPromising(node, axis, option)) continue;
      options_.push_back(option);
      least = std::min(least, option.price);
    }
    node.first[axis] = first;
    node.count[axis] = options_.size() - first;
    if (node.count[axis] > 0) TakeInOptions(node, axis);
    return least;
  }

  // Adds to `node` what all the options of `axis` have in common.
  void TakeInOptions(Node& node, int axis) const {
    const Option* options = &options_[node.first[axis]];
    for (size_t e = 0; e < edges_.size(); ++e) {
      Effect certain = Effects(options[0])[e];
      for (size_t i = 1; i < node.count[axis]; ++i) {
        certain = certain & Effects(options[i])[e];
      }
      node.effects[e] = node.effects[e] | certain;
    }
    if (node.count[axis] == 1) node.open = node.open - AxisSet::Of(axis);
  }

  void Descend(Node& node) {
    if (++nodes_ % 256 == 0 && status_.ok()) status_ = CheckInterrupt();
    int chosen = -1;
    std::pair<bool, double> urgency;
    for (int axis : node.open) {
      const double least = Narrow(node, axis);
      if (node.count[axis] == 0) return;
      if (node.count[axis] == 1) continue;
      const auto first = options_.begin() + node.first[axis];
      const bool mixed = std::any_of(first, options_.end(), [&](Option option) {
        return option.kind != first->kind;
      });
      if (chosen < 0 || std::pair(mixed, least) > urgency) {
        chosen = axis;
        urgency = {mixed, least};
      }
    }
    if (chosen < 0) return PickOrders(node);
    Branch(node, chosen, urgency.first ? &Option::kind : &Option::place);
  }

  // Tries the options of `axis` in groups of equal `key`. The cheapest comes
  // first, since a good strategy found early prunes the most.
  void Branch(const Node& node, int axis, uint16_t Option::* key) {
    const size_t end = options_.size();
    const auto first = options_.begin() + node.first[axis];
    absl::InlinedVector<Option, 16> rest(first, first + node.count[axis]);
    while (!rest.empty() && status_.ok()) {
      const Option cheapest =
          *std::ranges::min_element(rest, {}, &Option::price);
      if (Compare(cheapest.price, best_score_.price) > 0) return;
      const auto takes = [&](const Option& option) {
        if (option.*key != cheapest.*key) return false;
        if (IsPromising(node, axis, option)) options_.push_back(option);
        return true;
      };
      rest.erase(std::remove_if(rest.begin(), rest.end(), takes), rest.end());
      if (options_.size() == end) continue;
      Node child = node;
      child.first[axis] = end;
      child.count[axis] = options_.size() - end;
      TakeInOptions(child, axis);
      Descend(child);
      options_.resize(end);
    }
  }

  // Every axis of `leaf` has chosen.
  void PickOrders(const Node& leaf) {
    for (int axis = 0; axis < num_axes_; ++axis) {
      places_[axis] = options_[leaf.first[axis]].place;
      strategy_.choices[axis] = candidates_[axis][places_[axis]];
    }
    space_.SetDefaultOrders(strategy_);
    floors_.resize(edges_.size());
    for (size_t e = 0; e < edges_.size(); ++e) {
      floors_[e] = bound_(leaf.effects[e], edges_[e]);
    }
    const bool bounded = num_axes_ >= kManyAxes && NeedsEveryOrder(leaf);
    if (bounded && !IsPromisingInSomeOrder(leaf)) return;
    absl::InlinedVector<std::pair<int, Orders>, kMaxMeshAxes> orders;
    for (int factor = 0; factor < std::ssize(strategy_.orders); ++factor) {
      if (strategy_.orders[factor].size() > 1)
        orders.emplace_back(factor, OrdersOf(leaf, factor));
    }
    PickOrder(leaf, orders);
  }

  bool IsPromisingAtFloors(const Node& leaf) const {
    Option option = options_[leaf.first[0]];
    option.price = absl::c_accumulate(floors_, 0.0);
    return IsPromising(leaf, 0, option);
  }

  // Whether the choices could win if each edge had the orders that suit it
  // best. Many strategies lay an operand alike, so those prices are kept.
  bool IsPromisingInSomeOrder(const Node& leaf) {
    for (size_t e = 0; e < edges_.size(); ++e) {
      const Edge& edge = edges_[e];
      if (edge.fixed() == nullptr) continue;
      const Layout used = space_.Used(strategy_, edge.tensor);
      if (!offers_.empty() || !used.IsPlain()) continue;
      const auto [known, fresh] = least_prices_.try_emplace({e, used});
      if (fresh) {
        known->second = edge.LeastOverOrders(
            RouterOf(edge), used, floors_[e] * (1 + kTie), SieveFor(edge));
      }
      floors_[e] = known->second;
      if (!IsPromisingAtFloors(leaf)) return false;
    }
    return true;
  }

  // An order usually matters only by starting as some given layout does. It can
  // matter in other ways where a route has several steps to choose between, or
  // where shards are interleaved or uneven.
  bool NeedsEveryOrder(const Node& leaf) const {
    if (cost_ != nullptr || space_.has_compound_dims() || !offers_.empty() ||
        (may_be_uneven_ && num_axes_ <= kExactAxes))
      return true;
    for (size_t e = 0; e < edges_.size(); ++e) {
      const Layout* pinned = edges_[e].target;
      if (pinned != nullptr &&
          (!pinned->partial.empty() || !leaf.effects[e].reduced.empty())) {
        return true;
      }
    }
    return false;
  }

  std::optional<OrderSieve> SieveFor(const Edge& edge) const {
    if (!edge.is_even || edge.target != nullptr ||
        mesh_.wide_axes().size() < num_axes_)
      return std::nullopt;
    return OrderSieve(mesh_, cost_);
  }

  // For all the edges at once.
  std::optional<OrderSieve> SieveFor(int factor) const {
    if (strategy_.orders[factor].size() < 3 || space_.has_compound_dims() ||
        space_.fetches())
      return std::nullopt;
    std::optional<OrderSieve> sieve;
    for (const Edge& edge : edges_) {
      const TensorDecl& tensor = space_.declaration().tensors[edge.tensor];
      if (!HasFactor(tensor.factors, factor)) continue;
      if (!SieveFor(edge)) return std::nullopt;
      if (!sieve) sieve.emplace(mesh_, cost_);
      const Layout used = space_.Used(strategy_, edge.tensor);
      if (!used.IsPlain()) return std::nullopt;
      const bool is_inner = edge.source == nullptr;
      const Layout from =
          is_inner ? space_.Made(strategy_, edge.tensor) : *edge.source;
      for (int d = 0; d < used.num_dims; ++d) {
        if (tensor.dims[d].label() == factor)
          sieve->Add(from, used, d, is_inner);
      }
    }
    return sieve;
  }

  // Those that are worth pricing, the preferred ones first.
  Orders OrdersOf(const Node& leaf, int factor) const {
    Orders orders;
    if (NeedsEveryOrder(leaf)) {
      std::optional<OrderSieve> sieve = SieveFor(factor);
      space_.ForEachOrder(strategy_, factor, [&](AxisList order) {
        if (!sieve || sieve->Passes(order)) orders.push_back(order);
      });
      return orders;
    }
    orders.push_back(space_.OrderLike(strategy_, factor, AxisList()));
    for (const Edge& edge : edges_) {
      const Dims& dims = space_.declaration().tensors[edge.tensor].dims;
      for (size_t d = 0; edge.fixed() != nullptr && d < dims.size(); ++d) {
        const AxisList model = edge.fixed()->dims[d];
        if (dims[d].label() != factor || model.empty()) continue;
        const AxisList order = space_.OrderLike(strategy_, factor, model);
        if (!absl::c_linear_search(orders, order)) orders.push_back(order);
      }
    }
    return orders;
  }

  // Tries each mix of `orders`, which go by factor. False once none can win.
  bool PickOrder(const Node& leaf,
                 absl::Span<const std::pair<int, Orders>> orders) {
    if (orders.empty()) {
      return space_.ForEachMix(strategy_, offers_, [&] {
        return !Evaluate(leaf) || IsPromisingAtFloors(leaf);
      });
    }
    return absl::c_all_of(orders[0].second, [&](AxisList order) {
      strategy_.orders[orders[0].first] = order;
      return PickOrder(leaf, orders.subspan(1)) && status_.ok();
    });
  }

  // Whether the present strategy has become the best.
  bool Evaluate(const Node& leaf) {
    if (++nodes_ % 256 == 0 && status_.ok()) status_ = CheckInterrupt();
    if (!space_.IsValid(strategy_)) return false;
    Score score{.price = 0, .places = places_};
    for (size_t e = 0; e < edges_.size(); ++e) {
      const Edge& edge = edges_[e];
      const Layout* fixed = edge.fixed();
      if (fixed == nullptr && leaf.effects[e].changed.empty()) continue;
      const Layout used = space_.Used(strategy_, edge.tensor);
      if (fixed != nullptr && *fixed == used) continue;
      if (fixed != nullptr) score.changed |= edge.bit;
      if (fixed != nullptr) {
        score.price += edge.Price(RouterOf(edge), used);
      } else {
        const Shape shape = space_.ShapeOf(strategy_, edge.tensor);
        score.price +=
            Router(shape, space_.declaration().tensors[edge.tensor].dtype,
                   mesh_, cost_)
                .Price(space_.Made(strategy_, edge.tensor), used);
      }
      const double least =
          std::accumulate(floors_.begin() + e + 1, floors_.end(), score.price);
      if (Compare(least, best_score_.price) > 0) return false;
    }
    score.interleaves = space_.Interleaves(strategy_);
    if (count_work_) score.price += space_.FetchPrice(strategy_, cost_);
    const int num_stages = static_cast<int>(space_.declaration().stages.size());
    for (int s = 0; count_work_ && s < num_stages; ++s) {
      score.work += space_.StageWork(strategy_, s);
    }
    if (!Beats(score, best_score_)) return false;
    best_score_ = score;
    best_ = strategy_;
    return true;
  }

  static bool Beats(const Score& a, const Score& b) {
    if (const int order = Compare(a.price, b.price)) return order < 0;
    if (const int order = Compare(a.work, b.work)) return order < 0;
    return std::tie(a.changed, a.interleaves, a.places) <
           std::tie(b.changed, b.interleaves, b.places);
  }

  const StrategySpace& space_;
  const Mesh& mesh_;
  const CostModel* cost_;
  const bool count_work_;
  const int num_axes_;
  const PriceBound bound_;

  absl::InlinedVector<Edge, 8> edges_;
  Offers offers_;
  std::vector<Rival> rivals_;
  bool may_be_uneven_ = false;
  std::array<Candidates, kMaxMeshAxes> candidates_;
  absl::InlinedVector<Effect, 256> effects_;  // By option and edge.
  absl::InlinedVector<Option, 128> options_;  // A stack.
  // For the present choices: no order takes an edge's price below these.
  absl::InlinedVector<double, 8> floors_;
  // By edge and layout, as Edge::LeastOverOrders gave them.
  absl::flat_hash_map<std::pair<size_t, Layout>, double> least_prices_;

  Strategy strategy_;
  std::array<uint16_t, kMaxMeshAxes> places_{};
  Strategy best_;
  Score best_score_;
  uint64_t nodes_ = 0;
  absl::Status status_;
};

AxisSet UsedAxes(const Specs& specs) {
  AxisSet axes;
  for (const auto& spec : specs) {
    if (spec) axes |= spec->layout().used_axes();
  }
  return axes;
}

AxisSet PartialAxes(const Specs& specs) {
  AxisSet axes;
  for (const auto& spec : specs) {
    if (spec) axes |= spec->layout().partial;
  }
  return axes;
}

// The factors along which some input arrives split by `axis`.
FactorSet ArrivingFactors(const Declaration& declaration, const Specs& inputs,
                          int axis) {
  FactorSet factors = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<TensorSpec>& input = inputs[i];
    const int d = input ? input->layout().DimOf(axis) : -1;
    if (d < 0) continue;
    for (int f : declaration.tensors[declaration.inputs[i]].dims[d].factors()) {
      factors |= FactorSet{1} << f;
    }
  }
  return factors;
}

// Whether `choice` leaves the caller a partial result that no input called for.
// A pinned result is exempt, since its reduction is in the price.
bool DefersAReduction(const Declaration& declaration, const Choice& choice,
                      const Specs& pinned, FactorSet arriving) {
  for (size_t i = 0; i < declaration.outputs.size(); ++i) {
    const int id = declaration.outputs[i];
    if (id == kAbsent || !choice.tensors[id].used.is_partial()) continue;
    if (i < pinned.size() && pinned[i]) continue;
    const int stage = declaration.tensors[id].producer;
    if (stage < 0 || (declaration.stages[stage].reduced & arriving) == 0) {
      return true;
    }
    // Nor is it worth further stages to make a partial of what arrives split.
    const auto runs = [&](const Stage& other) {
      return other.optional &&
             declaration.tensors[other.output].per_part == choice.factor;
    };
    if ((declaration.tensors[id].factors & arriving) != 0 &&
        absl::c_any_of(declaration.stages, runs))
      return true;
  }
  return false;
}

// Whether `choice` pads a split input with the identity of a maximum or
// minimum, and then adds something to that.
bool DisturbsPadding(const Declaration& declaration, const Choice& choice,
                     const Specs& inputs, int axis) {
  for (size_t i = 0; choice.carries_order() && i < inputs.size(); ++i) {
    const std::optional<TensorSpec>& input = inputs[i];
    if (input && input->layout().DimOf(axis) >= 0 &&
        choice.tensors[declaration.inputs[i]].used.is_partial()) {
      return MayMeetInfinity(declaration, choice, {});
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<Strategy> SearchForward(const StrategySpace& space,
                                       const Specs& inputs, const Specs& pinned,
                                       const CostModel* cost) {
  const Declaration& declaration = space.declaration();
  if (pinned.empty() && cost == nullptr) {
    if (std::optional<Strategy> fit = PlainFit(space, inputs))
      return *std::move(fit);
  }
  Search search(space, cost, /*count_work=*/true);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const auto& input = inputs[i]) {
      search.AddEdge(declaration.inputs[i], &input->layout(), nullptr);
    }
  }
  for (size_t i = 0; i < pinned.size(); ++i) {
    if (const auto& output = pinned[i]) {
      search.AddEdge(declaration.outputs[i], nullptr, &output->layout());
    }
  }
  for (const Stage& stage : declaration.stages) {
    const auto reduces = [&](const Choice& choice) {
      return !choice.dispatches() && choice.tensors[stage.output].made !=
                                         choice.tensors[stage.output].used;
    };
    if (absl::c_any_of(space.choices(), reduces)) {
      search.AddEdge(stage.output, nullptr, nullptr);
    }
  }
  search.Survey();
  const AxisSet used = UsedAxes(inputs) | UsedAxes(pinned);
  const AxisSet partial = PartialAxes(inputs);
  for (int axis = 0; axis < space.mesh().num_axes(); ++axis) {
    const FactorSet arriving = ArrivingFactors(declaration, inputs, axis);
    Candidates& candidates = search.candidates(axis);
    for (size_t i = 0; i < space.choices().size(); ++i) {
      const Choice& choice = space.choices()[i];
      if (choice.replicates() ||
          (used.contains(axis) &&
           !DisturbsPadding(declaration, choice, inputs, axis) &&
           (partial.contains(axis) ||
            !DefersAReduction(declaration, choice, pinned, arriving)))) {
        candidates.push_back(i);
      }
    }
  }
  return search.Run();
}

absl::StatusOr<Strategy> SearchBackward(const StrategySpace& space,
                                        const Specs& outputs,
                                        const CostModel* cost) {
  Search search(space, cost, /*count_work=*/false);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const auto& output = outputs[i]) {
      search.AddEdge(space.declaration().outputs[i], &output->layout(),
                     nullptr);
    }
  }
  search.Survey();
  const AxisSet used = UsedAxes(outputs);
  const AxisSet partial = PartialAxes(outputs);
  // Of the choices that cost the same, the answer is the one that keeps most of
  // the outputs' placements, and then the plainest.
  const auto fuss = [&](int axis, uint16_t index) {
    const Choice& choice = space.choices()[index];
    const auto reduces = [](auto& states) {
      return states.made != states.used;
    };
    return std::tuple(search.Changes(axis, choice), choice.carried.has_value(),
                      absl::c_count_if(choice.tensors, reduces),
                      !choice.replicates(), index);
  };
  for (int axis = 0; axis < space.mesh().num_axes(); ++axis) {
    Candidates& candidates = search.candidates(axis);
    for (size_t i = 0; i < space.choices().size(); ++i) {
      const Choice& choice = space.choices()[i];
      if (choice.replicates() ||
          (choice.carried ? partial : used).contains(axis)) {
        candidates.push_back(i);
      }
    }
    absl::c_sort(candidates, [&](uint16_t a, uint16_t b) {
      return fuss(axis, a) < fuss(axis, b);
    });
  }
  return search.Run();
}

}  // namespace shardwise
