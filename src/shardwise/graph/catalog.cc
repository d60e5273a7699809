#include "shardwise/graph/catalog.h"

#include <algorithm>
#include <functional>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "shardwise/layout/reduction.h"
#include "shardwise/layout/spelling.h"

namespace shardwise {
namespace {

// `axes` with `axis` put in at `place`.
AxisList Inserted(AxisList axes, int axis, int place) {
  AxisList result = axes.First(place);
  result.push_back(axis);
  result.Append(axes.From(place));
  return result;
}

}  // namespace

Catalog::Catalog(const Flow& flow, const Network& network)
    : flow_(flow),
      network_(network),
      all_axes_(AxisSet::FirstN(flow.mesh.num_axes())) {
  for (const Layout& layout : network.fixed_layouts) Admit(layout.reduce);
  for (const Flow::Call& call : flow.calls) {
    for (const Choice& choice : call.space->choices()) {
      for (const auto& [made, used] : choice.tensors) {
        if (!choice.carried && used.is_partial()) Admit(used.reduce());
      }
    }
  }
  for (int call = 0; call < std::ssize(flow.calls); ++call) {
    const StrategySpace& space = *flow.calls[call].space;
    replicating_.push_back(Number(call, space.Unsplit()));
    num_choices_.push_back(static_cast<int>(absl::c_count_if(
        space.choices(),
        [&](const Choice& choice) { return IsOpen(space, choice); })));
  }
}

void Catalog::Admit(Reduce reduce) {
  if (!absl::c_linear_search(reductions_, reduce))
    reductions_.push_back(reduce);
}

// An op carries only reductions that are in play, on dtypes that have them.
bool Catalog::IsOpen(const StrategySpace& space, const Choice& choice) const {
  if (!choice.carried || choice.carried == Reduce::kSum) return true;
  for (size_t id = 0; id < choice.tensors.size(); ++id) {
    if (choice.tensors[id].made.is_partial() &&
        !HasReduction(space.declaration().tensors[id].dtype, *choice.carried)) {
      return false;
    }
  }
  return absl::c_linear_search(reductions_, *choice.carried);
}

int Catalog::Number(const Layout& layout) {
  const auto [entry, added] = layout_ids_.try_emplace(layout, layouts_.size());
  if (added) layouts_.push_back(layout);
  return entry->second;
}

int Catalog::Number(int call, const Strategy& strategy) {
  absl::InlinedVector<uint32_t, 16> key(
      strategy.choices.begin(),
      strategy.choices.begin() + flow_.mesh.num_axes());
  key.push_back(call);
  for (AxisList order : strategy.orders) key.push_back(order.bits());
  for (int axis = 0; !strategy.IsPlain() && axis < kMaxMeshAxes; ++axis)
    key.push_back(strategy.blocks[axis].bits());
  const auto [entry, added] =
      strategy_ids_.try_emplace(std::move(key), entries_.size());
  if (!added) return entry->second;
  const StrategySpace& space = *flow_.calls[call].space;
  TensorIds layouts;
  for (int id = 0; id < std::ssize(space.declaration().tensors); ++id)
    layouts.push_back(Number(space.Used(strategy, id)));
  entries_.push_back({call, strategy, std::move(layouts)});
  return entry->second;
}

int Catalog::Start(const Network::Variable& variable) {
  if (variable.call != kAbsent) {
    return variable.forced == kAbsent
               ? replicating_[variable.call]
               : Number(variable.call, network_.forced[variable.forced]);
  }
  return Number(variable.forced == kAbsent
                    ? Layout::Replicated(flow_.types[variable.type].num_dims())
                    : network_.fixed_layouts[variable.forced]);
}

int Catalog::Breadth(const Network::Variable& variable) const {
  return static_cast<int>(network_.offers[variable.offers].size()) +
         (variable.call != kAbsent ? num_choices_[variable.call]
                                   : flow_.types[variable.type].num_dims() + 1 +
                                         static_cast<int>(reductions_.size()));
}

Catalog::Kind Catalog::KindOf(const Network::Variable& variable, int current) {
  const auto wide = [](int number) { return static_cast<uint64_t>(number); };
  return {wide(variable.call),
          wide(variable.type),
          wide(variable.offers),
          wide(current),
          variable.unbounded.to_ullong(),
          variable.forced != kAbsent ? 2U
          : variable.arrives         ? 3U
          : variable.may_be_partial  ? 1U
                                     : 0U};
}

// Those in which `axis` may cut a factor or a dim, plain ones first.
absl::InlinedVector<Blocks, 8> Catalog::BlocksFor(
    const Network::Variable& variable, int index, int axis) const {
  absl::InlinedVector<Blocks, 8> all = {Blocks()};
  for (const Offer& offer : network_.offers[variable.offers]) {
    if (offer.factor == index && offer.axes.contains(axis))
      all.push_back(offer.blocks);
  }
  return all;
}

std::vector<int> Catalog::StrategiesAround(const Network::Variable& variable,
                                           int current, int axis) {
  const StrategySpace& space = *flow_.calls[variable.call].space;
  const Strategy before = entries_[current].strategy;
  std::vector<int> all;
  for (size_t c = 0; c < space.choices().size(); ++c) {
    const Choice& choice = space.choices()[c];
    if (!IsOpen(space, choice) ||
        MayMeetInfinity(space.declaration(), choice, variable.unbounded)) {
      continue;
    }
    Strategy strategy = before;
    strategy.choices[axis] = c;
    space.SetDefaultOrders(strategy);
    const int last =
        choice.second_factor() >= 0 ? choice.second_factor() : choice.factor;
    const int others = last < 0 ? 0 : strategy.orders[last].size() - 1;
    const int first = choice.factor;
    const int places =
        std::max(others, first < 0 ? 0 : strategy.orders[first].size() - 1);
    // Innermost first, as the default order has it when axes come in turn.
    for (int place = places; place >= 0; --place) {
      for (int f = 0; f < std::ssize(strategy.orders); ++f) {
        if (strategy.orders[f].size() < 2) continue;
        const AxisList rest =
            before.orders[f].Only(all_axes_ - AxisSet::Of(axis));
        strategy.orders[f] = space.OrderLike(
            strategy, f, Inserted(rest, axis, std::min(place, rest.size())));
      }
      for (const Blocks blocks : BlocksFor(variable, choice.factor, axis)) {
        strategy.blocks[axis] = blocks;
        if (!space.IsValid(strategy)) continue;
        const int id = Number(variable.call, strategy);
        if (absl::c_linear_search(all, id)) continue;
        all.insert(choice.replicates() ? all.begin() : all.end(), id);
      }
    }
  }
  std::ranges::stable_partition(all, [&](int id) {
    return absl::c_all_of(entries_[id].layouts, [&](int layout) {
      return !layouts_[layout].blocked.contains(axis);
    });
  });
  return all;
}

std::vector<int> Catalog::LayoutsAround(const Network::Variable& variable,
                                        int current, int axis) {
  const Shape& shape = flow_.types[variable.type].shape();
  const Layout rest = Restricted(shape, layouts_[current],
                                 all_axes_ - AxisSet::Of(axis), flow_.mesh);
  std::vector<int> all = {Number(rest)};
  std::vector<int> interleaved;
  for (int d = 0; d < rest.num_dims; ++d) {
    for (int place = rest.dims[d].size(); place >= 0; --place) {
      for (const Blocks blocks : BlocksFor(variable, d, axis)) {
        Layout layout = rest;
        layout.dims[d] = Inserted(rest.dims[d], axis, place);
        layout.SetBlocks(axis, blocks);
        if (!CheckBlocks(shape, layout, flow_.mesh).ok()) continue;
        (blocks.is_plain() ? all : interleaved)
            .push_back(Number(Canonical(shape, layout, flow_.mesh)));
      }
    }
  }
  for (Reduce reduce : reductions_) {
    if (!variable.may_be_partial ||
        (!rest.partial.empty() && rest.reduce != reduce))
      continue;
    Layout layout = rest;
    layout.SetPartial(rest.partial | AxisSet::Of(axis), reduce);
    all.push_back(Number(layout));
  }
  if (!layouts_[current].IsPlain()) interleaved.push_back(current);
  for (const int id : interleaved) {
    if (!absl::c_linear_search(all, id)) all.push_back(id);
  }
  return all;
}

std::vector<int> Catalog::Around(const Network::Variable& variable, int current,
                                 int axis) {
  if (variable.forced != kAbsent) return {current};
  return variable.call != kAbsent ? StrategiesAround(variable, current, axis)
                                  : LayoutsAround(variable, current, axis);
}

std::vector<int> Catalog::Around(const Network::Variable& variable, int current,
                                 absl::Span<const int> axes) {
  std::vector<int> all = {current};
  absl::flat_hash_set<int> known = {current};
  // In a compound dim, one axis's split can make another's possible.
  const bool goes_twice = axes.size() > 1 && variable.call != kAbsent &&
                          flow_.calls[variable.call].space->has_compound_dims();
  for (size_t turn = 0; turn < axes.size() * (goes_twice ? 2 : 1); ++turn) {
    for (const int start : std::vector(all)) {
      for (const int id : Around(variable, start, axes[turn % axes.size()])) {
        if (known.insert(id).second) all.push_back(id);
      }
    }
  }
  std::ranges::stable_partition(all, [&](int id) {
    const auto is_plain = [&](int layout) {
      return layouts_[layout].IsPlain();
    };
    return variable.call == kAbsent
               ? is_plain(id)
               : absl::c_all_of(entries_[id].layouts, is_plain);
  });
  return all;
}

Solution Catalog::SolutionOf(const std::vector<int>& values) const {
  Solution solution;
  absl::flat_hash_map<std::pair<bool, int>, int> places;
  for (size_t v = 0; v < values.size(); ++v) {
    const bool is_op = network_.variables[v].call != kAbsent;
    const auto [place, added] = places.try_emplace(
        {is_op, values[v]},
        is_op ? solution.strategies.size() : solution.layouts.size());
    if (added && is_op) solution.strategies.push_back(strategy(values[v]));
    if (added && !is_op) solution.layouts.push_back(layout(values[v]));
    solution.values.push_back(place->second);
  }
  return solution;
}

}  // namespace shardwise
