#include "shardwise/solve/blend.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/algorithm/container.h"

namespace shardwise {
namespace {

constexpr int kMaxBlendings = 4;
// Past this many, patches are not tried in pairs.
constexpr size_t kFewPatches = 400;

struct Patch {
  Terms before;
  Terms after;
  bool is_taken = false;

  void Flip(Terms& terms) {
    is_taken = !is_taken;
    for (size_t t = 0; t < terms.size(); ++t)
      terms[t] += is_taken ? after[t] - before[t] : before[t] - after[t];
  }
};

// Less is better.
std::pair<double, double> Merit(const Goal& goal, const Terms& terms) {
  return {goal.cap > 0 ? std::max(goal.Peak(terms) - goal.cap, 0.0) : 0,
          goal.Objective(terms)};
}

}  // namespace

void Splice(const Problem& problem, const Goal& goal, const Assignment& other,
            Assignment& values) {
  const auto depth = [&](int v) { return problem.variables[v].depth; };
  std::vector<int> order(values.size());
  absl::c_iota(order, 0);
  std::ranges::stable_sort(order, std::greater(), depth);
  std::vector<absl::InlinedVector<const Problem::Link*, 4>> links(
      values.size());
  for (const Problem::Link& link : problem.links) {
    const auto [a, b] = link.ends;
    links[a.variable].push_back(&link);
    if (b.variable != a.variable) links[b.variable].push_back(&link);
  }
  Assignment mixed = values;
  Terms terms = problem.TermsOf(values);
  Terms part(terms.size());
  int ruled_out = 0;
  const auto take_part = [&](int sign) {
    const bool counts =
        absl::c_all_of(part, [](double x) { return std::isfinite(x); });
    ruled_out += counts ? 0 : sign;
    for (size_t t = 0; t < part.size(); ++t)
      terms[t] += counts ? sign * part[t] : 0;
    absl::c_fill(part, 0);
  };
  const auto count = [&](int v, int sign) {
    Problem::Add(problem.variables[v], mixed[v], absl::MakeSpan(part));
    take_part(sign);
    for (const Problem::Link* link : links[v]) {
      problem.Add(*link, mixed, absl::MakeSpan(part));
      take_part(sign);
    }
  };
  auto best = Merit(goal, terms);
  size_t taken = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    const int v = order[i];
    if (mixed[v] == other[v]) continue;
    count(v, -1);
    mixed[v] = other[v];
    count(v, 1);
    const auto merit = Merit(goal, terms);
    if (ruled_out == 0 &&
        std::pair(merit.first, merit.second * (1 + 1e-9)) < best)
      std::tie(best, taken) = std::pair(merit, i + 1);
  }
  for (size_t i = 0; i < taken; ++i) values[order[i]] = other[order[i]];
}

void Blend(const Problem& problem, const Goal& goal, const Assignment& other,
           Assignment& values) {
  std::vector<int> parents(values.size());
  absl::c_iota(parents, 0);
  const auto root = [&](int v) {
    while (parents[v] != v) v = parents[v] = parents[parents[v]];
    return v;
  };
  const auto differs = [&](int v) { return values[v] != other[v]; };
  for (const Problem::Link& link : problem.links) {
    const auto [a, b] = link.ends;
    if (differs(a.variable) && differs(b.variable))
      parents[root(a.variable)] = root(b.variable);
  }
  std::map<int, Patch> patches;
  for (int v = 0; v < std::ssize(values); ++v) {
    if (!differs(v)) continue;
    Patch& patch = patches[root(v)];
    patch.before.resize(problem.num_terms);
    patch.after.resize(problem.num_terms);
    Problem::Add(problem.variables[v], values[v], absl::MakeSpan(patch.before));
    Problem::Add(problem.variables[v], other[v], absl::MakeSpan(patch.after));
  }
  for (const Problem::Link& link : problem.links) {
    const int v = link.ends[differs(link.ends[0].variable) ? 0 : 1].variable;
    if (!differs(v)) continue;
    Patch& patch = patches[root(v)];
    problem.Add(link, values, absl::MakeSpan(patch.before));
    problem.Add(link, other, absl::MakeSpan(patch.after));
  }
  Terms terms = problem.TermsOf(values);
  auto best = Merit(goal, terms);
  bool gains = true;
  const auto is_better = [&] {
    const auto now = Merit(goal, terms);
    if (std::pair(now.first, now.second * (1 + 1e-12)) >= best) return false;
    best = now;
    return gains = true;
  };
  for (int round = 0; round < kMaxBlendings && std::exchange(gains, false);
       ++round) {
    for (auto& [key, patch] : patches) {
      patch.Flip(terms);
      if (is_better()) continue;
      const auto helps = [&, own = key](auto& entry) {
        if (entry.first <= own) return false;
        entry.second.Flip(terms);
        if (is_better()) return true;
        entry.second.Flip(terms);
        return false;
      };
      if (round == 0 || patches.size() > kFewPatches ||
          std::none_of(patches.begin(), patches.end(), helps))
        patch.Flip(terms);
    }
    gains |= round == 0;
  }
  for (int v = 0; v < std::ssize(values); ++v) {
    if (differs(v) && patches[root(v)].is_taken) values[v] = other[v];
  }
}

}  // namespace shardwise
