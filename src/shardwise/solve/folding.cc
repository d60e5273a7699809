#include "shardwise/solve/folding.h"

#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"

namespace shardwise {
namespace {

// How many links away surroundings must agree. Fewer would tie different places
// in a layer, and more would set more layers at both ends apart.
constexpr int kReach = 3;

template <typename Key>
int Numbered(absl::flat_hash_map<Key, int>& numbers, const Key& key) {
  return numbers.try_emplace(key, numbers.size()).first->second;
}

template <typename List, typename Key>
void AddUp(List& list, const typename List::value_type& item, Key key) {
  for (auto& known : list) {
    if (key(known) != key(item)) continue;
    known.scale += item.scale;
    return;
  }
  list.push_back(item);
}

}  // namespace

Folding::Folding(const Problem& whole) : whole_(whole) {
  absl::flat_hash_map<std::pair<const Problem::Domain*, int>, int> kinds;
  for (const Problem::Variable& variable : whole.variables) {
    int states = 0;
    for (const int state : variable.states) states |= 1 << state;
    classes_.push_back(Numbered(kinds, {variable.domain, states}));
  }
  using Neighbour = std::array<int, 4>;
  for (int round = 0; round < kReach; ++round) {
    std::vector<std::vector<Neighbour>> around(classes_.size());
    for (const Problem::Link& link : whole.links) {
      for (const int side : {0, 1}) {
        const Problem::End own = link.ends[side];
        const Problem::End other = link.ends[1 - side];
        around[own.variable].push_back(
            {side, own.port, other.port, classes_[other.variable]});
      }
    }
    absl::flat_hash_map<std::vector<Neighbour>, int> numbers;
    for (size_t v = 0; v < classes_.size(); ++v) {
      absl::c_sort(around[v]);
      around[v].push_back({classes_[v]});
      classes_[v] = Numbered(numbers, around[v]);
    }
  }
  Refresh();
}

void Folding::Refresh() {
  folded_ = {.num_terms = whole_.num_terms};
  for (size_t v = 0; v < classes_.size(); ++v) {
    const Problem::Variable& variable = whole_.variables[v];
    if (classes_[v] == std::ssize(folded_.variables))
      folded_.variables.push_back({variable.domain, variable.states});
    for (const Problem::Charge& charge : variable.charges) {
      AddUp(folded_.variables[classes_[v]].charges, charge, [](const auto& c) {
        return std::tie(c.term, c.states, c.amounts);
      });
    }
  }
  absl::flat_hash_map<std::pair<const Problem::Table*, std::array<int, 6>>, int>
      places;
  link_places_.clear();
  for (const Problem::Link& link : whole_.links) {
    auto [from, to] = link.ends;
    from.variable = classes_[from.variable];
    to.variable = classes_[to.variable];
    const int place = link_places_.emplace_back(
        Numbered(places, {link.table,
                          {from.variable, from.port, to.variable, to.port,
                           link.when, link.needs}}));
    if (place == std::ssize(folded_.links))
      folded_.links.push_back({{from, to}, link.table, link.when, link.needs});
    for (const Problem::Toll& toll : link.tolls) {
      AddUp(folded_.links[place].tolls, toll, [](const auto& t) {
        return std::tie(t.term, t.states, t.is_rebate);
      });
    }
  }
}

bool Folding::Ties(const Assignment& whole) const {
  Assignment values(folded_.variables.size());
  for (size_t v = 0; v < whole.size(); ++v) values[classes_[v]] = whole[v];
  return Unfold(values) == whole;
}

Assignment Folding::Unfold(const Assignment& values) const {
  Assignment whole;
  whole.reserve(classes_.size());
  for (const int place : classes_) whole.push_back(values[place]);
  return whole;
}

}  // namespace shardwise
