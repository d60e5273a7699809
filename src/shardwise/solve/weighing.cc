#include "shardwise/solve/weighing.h"

#include <cmath>
#include <deque>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/solve/elimination.h"

namespace shardwise {
namespace {

constexpr double kMaxMixEntries = 1 << 11;
constexpr int kMaxSettlings = 8;

double WeightOf(const Terms& weights, int term) {
  return term < std::ssize(weights) ? weights[term] : 0;
}

double Rated(const Problem::Table& table, double price, double rebate, int from,
             int to) {
  if (price == kNever) return kNever;
  if (from == to) return -rebate * table.bytes[to];
  return price == 0 ? 0 : price * table.prices[from * table.size + to];
}

// Elimination subtracts costs, so it needs a number in the place of kNever.
void MakeFinite(std::deque<CostTable>& tables) {
  double total = 0;
  for (const CostTable& table : tables) {
    double most = 0;
    for (const double cost : table)
      most = cost == kNever ? most : std::max(most, std::abs(cost));
    total += most;
  }
  for (CostTable& table : tables)
    absl::c_replace(table, kNever, total > 0 ? 4 * total : 1);
}

}  // namespace

Weighing::Weighing(const Problem& problem, const Terms& weights,
                   const Barred& barred)
    : problem_(problem),
      rates_(problem.links.size()),
      arms_(problem.variables.size()) {
  for (const Problem::Variable& variable : problem.variables)
    starts_.push_back(starts_.back() + variable.size());
  costs_.resize(starts_.back());
  for (size_t v = 0; v < problem.variables.size(); ++v) {
    const Problem::Variable& variable = problem.variables[v];
    for (const Problem::Charge& charge : variable.charges) {
      const double weight = charge.scale * WeightOf(weights, charge.term);
      if (weight == 0) continue;
      double* costs = &costs_[starts_[v]];
      for (const int state : variable.states) {
        const int count =
            HasState(charge.states, state) ? variable.domain->size : 0;
        for (int c = 0; c < count; ++c)
          costs[c] += weight * (*charge.amounts)[c];
        costs += variable.domain->size;
      }
    }
  }
  for (size_t i = 0; i < barred.size(); ++i) {
    if (barred[i]) costs_[i] = kNever;
  }
  for (int l = 0; l < std::ssize(problem.links); ++l) AddLink(l, weights);
}

void Weighing::AddLink(int index, const Terms& weights) {
  const Problem::Link& link = problem_.links[index];
  const int a = link.ends[0].variable;
  const int b = link.ends[1].variable;
  const Problem::Variable& source = problem_.variables[a];
  const Problem::Variable& target = problem_.variables[b];
  bool matters = false;
  for (size_t i = 0; i < source.states.size(); ++i) {
    for (size_t j = 0; j < target.states.size(); ++j) {
      double& price = rates_[index].price[i][j];
      double& rebate = rates_[index].rebate[i][j];
      for (const Problem::Toll& toll : link.tolls) {
        if (HasState(toll.states[0], source.states[i]) &&
            HasState(toll.states[1], target.states[j])) {
          (toll.is_rebate ? rebate : price) +=
              toll.scale * WeightOf(weights, toll.term);
        }
      }
      if (!link.Allows(source.states[i], target.states[j])) price = kNever;
      matters |= price != 0 || rebate != 0;
    }
  }
  if (!matters) return;
  const auto own = [&](int v) {
    return absl::MakeSpan(&costs_[start(v)], start(v + 1) - start(v));
  };
  if (a == b) {
    for (int x = 0; x < source.size(); ++x) own(a)[x] += LinkCost(index, x, x);
  } else if (source.size() == 1) {
    AddLinkCosts({index, 1, a}, 0, own(b));
  } else if (target.size() == 1) {
    AddLinkCosts({index, 0, b}, 0, own(a));
  } else {
    arms_[a].push_back({index, 0, b});
    arms_[b].push_back({index, 1, a});
  }
}

double Weighing::LinkCost(int link, int from, int to) const {
  const auto [a, b] = problem_.links[link].ends;
  const int i = from / problem_.variables[a.variable].domain->size;
  const int j = to / problem_.variables[b.variable].domain->size;
  return Rated(*problem_.links[link].table, rates_[link].price[i][j],
               rates_[link].rebate[i][j], problem_.LayoutAt(a, from),
               problem_.LayoutAt(b, to));
}

void Weighing::AddLinkCosts(Arm arm, int fixed,
                            absl::Span<double> costs) const {
  const Problem::Link& link = problem_.links[arm.link];
  const std::vector<int>& layouts = problem_.LayoutsAt(link.ends[arm.side]);
  const int theirs = problem_.LayoutAt(link.ends[1 - arm.side], fixed);
  const size_t state = fixed / problem_.variables[arm.other].domain->size;
  const Rates& rates = rates_[arm.link];
  for (size_t s = 0, x = 0; x < costs.size(); ++s) {
    const size_t i = arm.side == 0 ? s : state;
    const size_t j = arm.side == 0 ? state : s;
    const double price = rates.price[i][j];
    const double rebate = rates.rebate[i][j];
    for (const int own : layouts) {
      costs[x++] += arm.side == 0
                        ? Rated(*link.table, price, rebate, own, theirs)
                        : Rated(*link.table, price, rebate, theirs, own);
    }
  }
}

double Weighing::Cost(const Assignment& values) const {
  double total = 0;
  for (int v = 0; v < std::ssize(values); ++v) {
    total += costs(v)[values[v]];
    for (const Arm arm : arms_[v]) {
      if (arm.side == 0)
        total += LinkCost(arm.link, values[v], values[arm.other]);
    }
  }
  return total;
}

absl::Status Weighing::Mix(const std::vector<Shortlist>& lists,
                           Assignment& values) const {
  std::vector<int> sizes;
  std::vector<Scope> scopes;
  std::deque<CostTable> store;
  for (int v = 0; v < std::ssize(lists); ++v) {
    sizes.push_back(static_cast<int>(lists[v].size()));
    if (lists[v].size() == 1) continue;
    scopes.push_back({v});
    CostTable& own = store.emplace_back();
    for (const int x : lists[v]) own.push_back(costs(v)[x]);
    for (const Arm arm : arms_[v]) {
      const Shortlist& others = lists[arm.other];
      if (others.size() > 1 && arm.other < v) continue;
      CostTable table;
      for (const int x : lists[v]) {
        for (const int y : others) {
          table.push_back(arm.side == 0 ? LinkCost(arm.link, x, y)
                                        : LinkCost(arm.link, y, x));
        }
      }
      if (others.size() == 1) {
        for (size_t i = 0; i < own.size(); ++i) own[i] += table[i];
      } else {
        scopes.push_back({v, arm.other});
        store.push_back(std::move(table));
      }
    }
  }
  MakeFinite(store);
  std::vector<const CostTable*> tables;
  tables.reserve(store.size());
  for (const CostTable& table : store) tables.push_back(&table);
  SW_ASSIGN_OR_RETURN(Assignment mixed,
                      Eliminator(sizes, std::move(scopes), kMaxMixEntries)
                          .Minimise(sizes, std::move(tables)));
  for (size_t v = 0; v < mixed.size(); ++v) mixed[v] = lists[v][mixed[v]];
  if (Cost(mixed) < Cost(values)) values = std::move(mixed);
  return absl::OkStatus();
}

void Weighing::Settle(Assignment& values) const {
  std::vector<bool> stale(values.size(), true);
  std::vector<double> given;
  for (int round = 0; round < kMaxSettlings; ++round) {
    for (int v = 0; v < std::ssize(values); ++v) {
      if (!stale[v]) continue;
      stale[v] = false;
      given.assign(costs(v).begin(), costs(v).end());
      for (const Arm arm : arms_[v])
        AddLinkCosts(arm, values[arm.other], absl::MakeSpan(given));
      const auto best = absl::c_min_element(given) - given.begin();
      if (best == values[v] || given[best] == kNever) continue;
      values[v] = static_cast<int>(best);
      for (const Arm arm : arms_[v]) stale[arm.other] = true;
    }
  }
}

}  // namespace shardwise
