#include "shardwise/solve/blend.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"

namespace shardwise {
namespace {

constexpr size_t kMostPatches = 4096;
// The annealing's flips, and its temperature as a part of the objective.
constexpr int kFlipsOfAPatch = 120;
constexpr int kMostFlips = 200'000;
constexpr double kHottest = 2e-2;
constexpr double kColdest = 2e-6;
// How the price of passing the cap rises meanwhile.
constexpr double kFirstFine = 1.5;
constexpr double kLastFine = 30;

// By variable.
using Links = std::vector<absl::InlinedVector<const Problem::Link*, 4>>;

Links LinksOf(const Problem& problem) {
  Links links(problem.variables.size());
  for (const Problem::Link& link : problem.links) {
    const auto [a, b] = link.ends;
    links[a.variable].push_back(&link);
    if (b.variable != a.variable) links[b.variable].push_back(&link);
  }
  return links;
}

// Less is better.
std::pair<double, double> Merit(const Goal& goal, const Terms& terms) {
  return {goal.cap > 0 ? std::max(goal.Peak(terms) - goal.cap, 0.0) : 0,
          goal.Objective(terms)};
}

// A solution, and patches for it: connected sets of variables with other
// values.
class Quilt {
 public:
  Quilt(const Problem& problem, Assignment& values)
      : problem_(problem),
        values_(values),
        links_(LinksOf(problem)),
        terms_(problem.TermsOf(values)),
        owners_(values.size(), -1) {}

  void AddPatches(const Assignment& other) {
    std::vector<bool> is_met(values_.size());
    for (int first = 0; first < std::ssize(values_); ++first) {
      if (is_met[first] || other[first] == values_[first]) continue;
      is_met[first] = true;
      Patch patch{{{first, other[first]}}};
      for (size_t i = 0; i < patch.values.size(); ++i) {
        const int v = patch.values[i].first;
        for (const Problem::Link* link : links_[v]) {
          const int next =
              link->ends[link->ends[0].variable == v ? 1 : 0].variable;
          if (other[next] == values_[next]) {
            patch.rim.push_back(next);
          } else if (!is_met[next]) {
            is_met[next] = true;
            patch.values.emplace_back(next, other[next]);
          }
        }
      }
      if (patches_.size() == kMostPatches) return;
      if (!known_.insert(patch.values).second) continue;
      patch.change = ChangeOf(patch, other);
      if (absl::c_all_of(patch.change,
                         [](double x) { return std::isfinite(x); }))
        patches_.push_back(std::move(patch));
    }
  }

  void Anneal(const Goal& goal, double credit) {
    const double unit = goal.Objective(terms_);
    if (patches_.empty() || !(unit > 0 && unit < kNever)) return;
    const int flips = std::min(
        kFlipsOfAPatch * static_cast<int>(patches_.size()), kMostFlips);
    const double cooling = std::pow(kColdest / kHottest, 1.0 / flips);
    const double rising = std::pow(kLastFine / kFirstFine, 1.0 / flips);
    double heat = kHottest * unit;
    double fine =
        goal.cap > 0 ? kFirstFine * std::max(credit, unit / 64) / goal.cap : 0;
    std::minstd_rand random;  // NOLINT(*-msc*): the answer must not vary.
    auto now = Merit(goal, terms_);
    auto best = now;
    std::vector<int> since_best;
    std::vector<int> flipped;
    for (int turn = 0; turn < flips; ++turn, heat *= cooling, fine *= rising) {
      flipped.clear();
      // A large patch may pay only in exchange for another.
      for (int count = 1 + turn % 2; count > 0; --count)
        Toggle(static_cast<int>(random() % patches_.size()), flipped);
      const auto merit = Merit(goal, terms_);
      const double rise =
          merit.second - now.second + fine * (merit.first - now.first);
      if (rise > -heat * std::log(static_cast<double>(random()) /
                                  std::minstd_rand::max())) {
        Undo(flipped);
        continue;
      }
      now = merit;
      since_best.insert(since_best.end(), flipped.begin(), flipped.end());
      if (std::pair(now.first, now.second * (1 + 1e-10)) >= best) continue;
      best = now;
      since_best.clear();
    }
    Undo(since_best);
    for (const Patch& patch : patches_) {
      for (const auto& [v, value] : patch.values) {
        if (patch.is_taken) values_[v] = value;
      }
    }
  }

 private:
  struct Patch {
    std::vector<std::pair<int, int>> values;  // With their variables.
    std::vector<int> rim;  // The variables next to those, which must stay.
    Terms change;
    bool is_taken = false;
  };

  Terms ChangeOf(const Patch& patch, const Assignment& other) const {
    std::array<Terms, 2> sums = {Terms(terms_.size()), Terms(terms_.size())};
    for (size_t side = 0; side < 2; ++side) {
      const Assignment& values = side == 0 ? values_ : other;
      for (const auto& [v, value] : patch.values) {
        Problem::Add(problem_.variables[v], values[v],
                     absl::MakeSpan(sums[side]));
        for (const Problem::Link* link : links_[v]) {
          const int source = link->ends[0].variable;
          if (source == v || other[source] == values_[source])
            problem_.Add(*link, values, absl::MakeSpan(sums[side]));
        }
      }
    }
    for (size_t t = 0; t < terms_.size(); ++t) sums[1][t] -= sums[0][t];
    return std::move(sums[1]);
  }

  void Flip(int index) {
    Patch& patch = patches_[index];
    patch.is_taken = !patch.is_taken;
    for (size_t t = 0; t < terms_.size(); ++t)
      terms_[t] += patch.is_taken ? patch.change[t] : -patch.change[t];
    for (const auto& [v, value] : patch.values)
      owners_[v] = patch.is_taken ? index : -1;
  }

  // One that is taken puts off those that it overlaps or touches.
  void Toggle(int index, std::vector<int>& flipped) {
    const auto clear = [&](int v) {
      if (owners_[v] >= 0) Flip(flipped.emplace_back(owners_[v]));
    };
    if (const Patch& patch = patches_[index]; !patch.is_taken) {
      for (const auto& [v, value] : patch.values) clear(v);
      absl::c_for_each(patch.rim, clear);
    }
    Flip(flipped.emplace_back(index));
  }

  void Undo(const std::vector<int>& flipped) {
    for (auto index = flipped.rbegin(); index != flipped.rend(); ++index)
      Flip(*index);
  }

  const Problem& problem_;
  Assignment& values_;
  const Links links_;
  Terms terms_;
  std::vector<Patch> patches_;
  absl::flat_hash_set<std::vector<std::pair<int, int>>> known_;
  std::vector<int> owners_;  // By variable: the patch that is taken there.
};

}  // namespace

void Splice(const Problem& problem, const Goal& goal, const Assignment& other,
            Assignment& values) {
  const auto depth = [&](int v) { return problem.variables[v].depth; };
  std::vector<int> order(values.size());
  absl::c_iota(order, 0);
  std::ranges::stable_sort(order, std::greater(), depth);
  const Links links = LinksOf(problem);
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

void Blend(const Problem& problem, const Goal& goal, double credit,
           absl::Span<const Assignment> others, Assignment& values) {
  Quilt quilt(problem, values);
  for (const Assignment& other : others) quilt.AddPatches(other);
  quilt.Anneal(goal, credit);
}

}  // namespace shardwise
