// A problem with a weight for each term, so that it has one cost, and the local
// moves that lower that.
#ifndef SHARDWISE_SOLVE_WEIGHING_H_
#define SHARDWISE_SOLVE_WEIGHING_H_

#include <vector>

#include "absl/status/status.h"
#include "shardwise/solve/problem.h"

namespace shardwise {

// For each value of each variable in turn. Empty if none is.
using Barred = std::vector<bool>;
using Shortlist = absl::InlinedVector<int, 6>;

class Weighing {
 public:
  // By the places of the source's state and of the target's.
  using Grid = std::array<std::array<double, kNumStates>, kNumStates>;
  struct Rates {
    Grid price{};  // kNever if the states do not go together.
    Grid rebate{};
  };

  // A link as one of its variables sees it.
  struct Arm {
    int link;
    int side;  // This variable's.
    int other;
  };

  // `weights` may be short.
  Weighing(const Problem& problem, const Terms& weights, const Barred& barred);

  const Problem& problem() const { return problem_; }
  // Where the values of `variable` start in a Barred. After the last, its size.
  size_t start(int variable) const { return starts_[variable]; }
  // They include the links that depend on this variable alone.
  absl::Span<const double> costs(int variable) const {
    return {&costs_[start(variable)], start(variable + 1) - start(variable)};
  }
  // The other links, where they matter.
  const absl::InlinedVector<Arm, 4>& arms(int variable) const {
    return arms_[variable];
  }
  const Rates& rates(int link) const { return rates_[link]; }
  void Bar(int variable, int value) {
    costs_[start(variable) + value] = kNever;
  }

  double LinkCost(int link, int from, int to) const;
  // Adds it for each value of the arm's variable, with the other at `fixed`.
  void AddLinkCosts(Arm arm, int fixed, absl::Span<double> costs) const;
  // Up to a constant.
  double Cost(const Assignment& values) const;

  // Takes the best mix of the shortlisted values, if that is better.
  absl::Status Mix(const std::vector<Shortlist>& lists,
                   Assignment& values) const;
  // Changes one variable at a time, until none can do better.
  void Settle(Assignment& values) const;

 private:
  void AddLink(int index, const Terms& weights);

  const Problem& problem_;
  std::vector<size_t> starts_ = {0};
  std::vector<double> costs_;
  std::vector<Rates> rates_;
  std::vector<absl::InlinedVector<Arm, 4>> arms_;
};

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_WEIGHING_H_
