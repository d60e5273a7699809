#include "shardwise/graph/solver.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <tuple>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/posed.h"
#include "shardwise/layout/spelling.h"
#include "shardwise/reshard/route.h"
#include "shardwise/solve/elimination.h"
#include "shardwise/solve/search.h"

namespace shardwise {
namespace {

// Costs are whole numbers, so that they add up exactly. The price comes first,
// and ties go to fewer collectives, then less work, then fewer local steps.
constexpr double kLocalStep = 1;
constexpr double kWholeWork = 0x1p8;
constexpr double kCollective = 0x1p12;
constexpr double kPriceUnit = 0x1p18;
constexpr double kDearestLink = 0x1p50;
constexpr int kPriceBits = 28;

constexpr int kMaxRounds = 4;
constexpr double kEffortOfAPair = 0.02;
constexpr size_t kLayoutsOfAPair = 160;
constexpr size_t kMaxKnownCosts = 1 << 20;

// How much more work the busiest device may get than under the best split.
constexpr double kImbalance = 1.1;

// The axes in an order that follows from their use, and not from their place in
// the mesh. An axis that no annotation uses stays replicated.
std::vector<int> AxesInTurn(const Flow& flow, const Network& network,
                            const CostModel* cost) {
  const auto traits = [&](int axis) {
    std::vector<double> found;
    for (const Layout& layout : network.fixed_layouts) {
      const int d = layout.DimOf(axis);
      found.push_back(
          d >= 0 ? d : kMaxDims + (layout.partial.contains(axis) ? 0 : 1));
      int place = 0;
      while (d >= 0 && layout.dims[d][place] != axis) ++place;
      found.push_back(place);
    }
    for (const Strategy& strategy : network.forced)
      found.push_back(strategy.choices[axis]);
    found.push_back(flow.mesh.size(axis));
    if (cost != nullptr)
      found.insert(found.end(), {cost->bandwidth[axis], cost->latency[axis]});
    return found;
  };
  std::vector<int> axes = network.annotated_axes.ToVector();
  std::ranges::stable_sort(axes, {}, traits);
  return axes;
}

class Solver {
 public:
  Solver(const Flow& flow, const Network& network, const CostModel* cost)
      : flow_(flow), network_(network), cost_(cost), catalog_(flow, network) {
    double largest = 1;
    for (const TensorSpec& type : flow.types) {
      largest = std::max(largest, static_cast<double>(type.LocalBytes(0)));
    }
    if (cost != nullptr) largest = cost->Seconds(largest);
    price_scale_ = std::ldexp(1, kPriceBits - std::ilogb(largest));
    breach_ = kDearestLink * static_cast<double>(network.links.size());
  }

  absl::StatusOr<Solution> Run() && {
    std::vector<int> sizes;
    std::vector<Scope> scopes;
    Start(sizes, scopes);
    Eliminator eliminator(sizes, std::move(scopes));
    const std::vector<int> axes = AxesInTurn(flow_, network_, cost_);
    SW_RETURN_IF_ERROR(GoRound(eliminator, axes));
    for (size_t second = 1; second < axes.size(); ++second) {
      for (size_t first = 0; first < second; ++first) {
        SW_ASSIGN_OR_RETURN(const bool changed,
                            ImproveBoth({axes[first], axes[second]}));
        if (changed) SW_RETURN_IF_ERROR(GoRound(eliminator, axes));
      }
    }
    return catalog_.SolutionOf(values_);
  }

 private:
  // The values open to a variable in one pass. The first is the plainest.
  struct Domain {
    std::vector<int> values;
    CostTable costs;
  };

  // What the solver knows of a strategy.
  struct Running {
    double cost = 0;
    double work = 0;  // On the busiest device.
  };

  void Start(std::vector<int>& sizes, std::vector<Scope>& scopes) {
    for (const Network::Variable& variable : network_.variables) {
      scopes.push_back({static_cast<int>(sizes.size())});
      values_.push_back(catalog_.Start(variable));
      sizes.push_back(catalog_.Breadth(variable));
    }
    for (const Network::Link& link : network_.links) {
      const auto [low, high] =
          std::minmax(link.from.variable, link.to.variable);
      scopes.emplace_back();
      if (low != kAbsent && low != high) scopes.back().push_back(low);
      if (high != kAbsent) scopes.back().push_back(high);
    }
  }

  absl::Status GoRound(Eliminator& eliminator, const std::vector<int>& axes) {
    size_t settled = 0;
    for (size_t pass = 0;
         pass < kMaxRounds * axes.size() && settled < axes.size(); ++pass) {
      SW_ASSIGN_OR_RETURN(const bool changed,
                          Improve(eliminator, axes[pass % axes.size()]));
      settled = changed ? 1 : settled + 1;
    }
    return absl::OkStatus();
  }

  double CostOf(double price) const {
    return price > 0
               ? std::ceil(price * price_scale_) * kPriceUnit + kCollective
               : kLocalStep;
  }

  double CostOf(const TensorSpec& type, const Layout& from,
                const Layout& to) const {
    return CostOf(
        Router(type.shape(), type.dtype(), flow_.mesh, cost_).Price(from, to));
  }

  Running RunningOf(int id) {
    const auto [entry, added] = running_.try_emplace(id);
    Running& running = entry->second;
    if (!added) return running;
    const Flow::Call& call = flow_.calls[catalog_.CallOf(id)];
    const StrategySpace& space = *call.space;
    const Strategy& strategy = catalog_.strategy(id);
    for (const double price :
         call.InnerPrices(strategy, cost_, flow_.pipeline.microbatches))
      running.cost += CostOf(price);
    const Strategy unsplit{
        .orders = decltype(strategy.orders)(strategy.orders.size())};
    double whole = 0;
    for (int s = 0; s < std::ssize(space.declaration().stages); ++s) {
      if (!call.IsLive(space.declaration().stages[s].output)) continue;
      running.work += space.StageWork(strategy, s);
      whole += space.StageWork(unsplit, s);
    }
    if (whole > 0)
      running.cost += std::round(kWholeWork * running.work / whole);
    return running;
  }

  std::vector<int> Around(const Network::Variable& variable, int current,
                          int axis) {
    std::vector<int> all = catalog_.Around(variable, current, axis);
    if (variable.brought[axis] != 0) KeepBusy(variable, axis, all);
    return all;
  }

  double OwnCost(const Network::Variable& variable, int value) {
    if (variable.call != kAbsent) return RunningOf(value).cost;
    if (!variable.arrives) return 0;
    const auto bytes =
        static_cast<double>(flow_.types[variable.type]
                                .WithLayout(catalog_.layout(value))
                                .LargestShardBytes());
    return CostOf(cost_ != nullptr ? cost_->Seconds(bytes) : bytes);
  }

  // Keeps the strategies in which `axis` splits the op as the annotations do,
  // or about as evenly as it can. Any other would idle devices to save bytes.
  void KeepBusy(const Network::Variable& variable, int axis,
                std::vector<int>& strategies) {
    const StrategySpace& space = *flow_.calls[variable.call].space;
    const auto factor_of = [&](int id) {
      return space.ChoiceOf(catalog_.strategy(id), axis).factor;
    };
    const auto repeats = [&](int id) {
      return factor_of(id) < 0 ||
             space.declaration().factors[factor_of(id)].size <= 1;
    };
    if (absl::c_all_of(strategies, repeats)) return;
    std::erase_if(strategies, repeats);
    double least = RunningOf(strategies[0]).work;
    for (int id : strategies) least = std::min(least, RunningOf(id).work);
    std::erase_if(strategies, [&](int id) {
      return RunningOf(id).work > kImbalance * least &&
             !HasFactor(variable.brought[axis], factor_of(id));
    });
  }

  // For each micro-batch.
  double ShareOf(const Network::Link& link) const {
    return link.is_once ? 1.0 / flow_.pipeline.microbatches : 1;
  }

  double LinkCost(const Network::Link& link, int from, int to) {
    if (from == to) return 0;
    if (link_costs_.size() >= kMaxKnownCosts) link_costs_.clear();
    const Layout& source = catalog_.layout(from);
    const Layout& target = catalog_.layout(to);
    const auto [entry, added] = link_costs_.try_emplace({link.type, from, to});
    if (added) entry->second = CostOf(flow_.types[link.type], source, target);
    return std::ceil(entry->second * ShareOf(link)) +
           breach_ * network_.Breaches(flow_, link, source, target);
  }

  int LayoutAt(const Network::End& end, int value) const {
    if (end.fixed != kAbsent) return fixed_[end.fixed];
    return end.tensor == kAbsent ? value : catalog_.LayoutOf(value, end.tensor);
  }

  // Over the link's variables, ascending. A null domain is a fixed end's.
  CostTable LinkTable(const Network::Link& link, const Domain* from,
                      const Domain* to) {
    static const std::vector<int> kOneValue = {0};
    const std::vector<int>& sources =
        from != nullptr ? from->values : kOneValue;
    const std::vector<int>& targets = to != nullptr ? to->values : kOneValue;
    if (link.from.variable == link.to.variable)
      return CostTable(sources.size());
    const bool forward = link.from.variable < link.to.variable;
    CostTable table(sources.size() * targets.size());
    for (size_t i = 0; i < sources.size(); ++i) {
      for (size_t j = 0; j < targets.size(); ++j) {
        table[forward ? i * targets.size() + j : j * sources.size() + i] =
            LinkCost(link, LayoutAt(link.from, sources[i]),
                     LayoutAt(link.to, targets[j]));
      }
    }
    return table;
  }

  double TotalCost(const std::vector<int>& values) {
    double total = 0;
    for (size_t v = 0; v < values.size(); ++v)
      total += OwnCost(network_.variables[v], values[v]);
    const auto layout = [&](const Network::End& end) {
      return LayoutAt(end, end.variable == kAbsent ? 0 : values[end.variable]);
    };
    for (const Network::Link& link : network_.links) {
      total += LinkCost(link, layout(link.from), layout(link.to));
    }
    return total;
  }

  // Whether it changed anything. Until an axis has had its first pass, the
  // annotations count as replicated along it.
  absl::StatusOr<bool> Improve(Eliminator& eliminator, int axis) {
    bool must_change = !active_.contains(axis);
    active_.insert(axis);
    fixed_.clear();
    for (size_t i = 0; i < network_.fixed_layouts.size(); ++i) {
      fixed_.push_back(catalog_.Number(
          Restricted(flow_.types[network_.fixed_types[i]].shape(),
                     network_.fixed_layouts[i], active_, flow_.mesh)));
    }
    std::deque<Domain> domain_store;
    absl::flat_hash_map<std::pair<Catalog::Kind, FactorSet>, const Domain*>
        known_domains;
    std::vector<const Domain*> domains;
    std::vector<int> sizes;
    std::vector<const CostTable*> tables;
    for (size_t v = 0; v < network_.variables.size(); ++v) {
      const Network::Variable& variable = network_.variables[v];
      const int current = values_[v];
      const Domain*& domain = known_domains[{Catalog::KindOf(variable, current),
                                             variable.brought[axis]}];
      if (domain == nullptr) {
        Domain& fresh =
            domain_store.emplace_back(Domain{Around(variable, current, axis)});
        // What the other axes do can leave this one no way but its present one.
        if (fresh.values.empty()) fresh.values = {current};
        for (const int value : fresh.values)
          fresh.costs.push_back(OwnCost(variable, value));
        domain = &fresh;
      }
      // Or rule its present one out.
      must_change |= !absl::c_linear_search(domain->values, current);
      domains.push_back(domain);
      sizes.push_back(static_cast<int>(domain->values.size()));
      tables.push_back(&domain->costs);
    }
    std::deque<CostTable> table_store;
    using EndKey = std::pair<const Domain*, int>;
    absl::flat_hash_map<std::tuple<EndKey, EndKey, int>, const CostTable*>
        known_tables;
    const auto key = [&](const Network::End& end) {
      return end.variable == kAbsent
                 ? EndKey(nullptr, end.fixed)
                 : EndKey(domains[end.variable], end.tensor);
    };
    for (const Network::Link& link : network_.links) {
      const EndKey from = key(link.from);
      const EndKey to = key(link.to);
      const int flags = (link.is_once ? 32 : 0) + (link.is_weight ? 16 : 0) +
                        (link.keeps_terms ? 8 : 0) + (link.asked ? 4 : 0) +
                        (link.from.variable < link.to.variable ? 2 : 0) +
                        (link.from.variable == link.to.variable ? 1 : 0);
      const CostTable*& table =
          known_tables[{from, to, link.type * 64 + flags}];
      if (table == nullptr) {
        table =
            &table_store.emplace_back(LinkTable(link, from.first, to.first));
      }
      tables.push_back(table);
    }
    SW_ASSIGN_OR_RETURN(std::vector<int> values,
                        eliminator.Minimise(sizes, std::move(tables)));
    for (size_t v = 0; v < values.size(); ++v)
      values[v] = domains[v]->values[values[v]];
    if (!must_change &&
        (values == values_ || TotalCost(values) >= TotalCost(values_))) {
      return false;
    }
    values_ = std::move(values);
    return true;
  }

  // Some gains take two axes at once, as when they swap their parts.
  absl::StatusOr<bool> ImproveBoth(std::array<int, 2> axes) {
    const double before = TotalCost(values_);
    if (before < kPriceUnit) return false;
    std::map<std::pair<Catalog::Kind, std::array<FactorSet, kMaxMeshAxes>>,
             Posed::Ids>
        lists;
    std::vector<const Posed::Ids*> choices;
    for (size_t v = 0; v < values_.size(); ++v) {
      const Network::Variable& variable = network_.variables[v];
      Posed::Ids& list =
          lists[{Catalog::KindOf(variable, values_[v]), variable.brought}];
      choices.push_back(&list);
      if (!list.empty()) continue;
      list = catalog_.Around(variable, values_[v], axes);
      std::erase_if(list, [&](int id) {
        return id != values_[v] &&
               absl::c_any_of(active_.ToVector(), [&](int axis) {
                 return variable.brought[axis] != 0 &&
                        !absl::c_linear_search(Around(variable, id, axis), id);
               });
      });
    }
    Tables tables;
    const auto made = Posed::Create(
        flow_, network_, catalog_, std::move(choices), tables,
        [&](const TensorSpec& type, const Layout& from, const Layout& to) {
          return CostOf(type, from, to);
        },
        breach_, kLayoutsOfAPair);
    if (absl::IsResourceExhausted(made.status())) return false;
    SW_RETURN_IF_ERROR(made.status());
    Posed& posed = **made;
    for (int v = 0; v < std::ssize(values_); ++v) {
      posed.problem().variables[v].charges = {
          {0, kAnyState, posed.Amounts(v, {}, [&](int id) {
             return OwnCost(network_.variables[v], id);
           })}};
    }
    for (size_t l = 0; l < network_.links.size(); ++l)
      posed.problem().links[l].tolls = {
          {.term = 0, .scale = ShareOf(network_.links[l])}};
    Minimiser minimiser(posed.problem(), {}, kEffortOfAPair);
    SW_RETURN_IF_ERROR(minimiser.Offer(posed.ValuesOf(values_)));
    SW_RETURN_IF_ERROR(minimiser.Explore());
    if (minimiser.objective() > before - kPriceUnit / 2) return false;
    values_ = posed.IdsOf(minimiser.best());
    return true;
  }

  const Flow& flow_;
  const Network& network_;
  const CostModel* cost_;
  Catalog catalog_;
  double price_scale_ = 1;
  double breach_ = 0;  // No saving on all the links together makes up for one.

  std::vector<int> values_;  // By variable, in the catalog.
  AxisSet active_;
  std::vector<int> fixed_;  // The fixed layouts on the active axes.
  absl::flat_hash_map<int, Running> running_;
  absl::flat_hash_map<std::array<int, 3>, double> link_costs_;
};

}  // namespace

absl::StatusOr<Solution> Solve(const Flow& flow, const Network& network,
                               const CostModel* cost) {
  return Solver(flow, network, cost).Run();
}

}  // namespace shardwise
