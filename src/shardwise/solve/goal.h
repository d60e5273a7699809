// What to make of a problem's terms, and the weights under which known
// solutions leave the highest bound on it.
#ifndef SHARDWISE_SOLVE_GOAL_H_
#define SHARDWISE_SOLVE_GOAL_H_

#include <vector>

#include "shardwise/solve/problem.h"

namespace shardwise {

// The terms that `weights` leaves out are peaks.
struct Goal {
  double Objective(const Terms& terms) const;
  double Peak(const Terms& terms) const;
  bool IsPeak(int term) const { return term >= std::ssize(weights); }
  // Whether it is one of those of which the largest is added.
  bool Competes(int term) const;

  Terms weights = {1};
  std::vector<int> competing;
  // With a cap, no peak may pass it. Without one, the peaks compete.
  double cap = 0;
};

// Lagrange's multipliers. No solution that keeps the cap has a lower objective
// than its weighted terms, less the credit.
struct Multipliers {
  explicit Multipliers(const Goal& goal, int num_terms);
  double Value(const Terms& terms) const;

  Terms weights;
  double credit = 0;
};

struct Balance {
  Multipliers multipliers;
  double value;  // The least Value of the solutions under them.
  // By solution: the mix of them whose terms have that objective.
  std::vector<double> shares;
};

// Among those whose credit is at most `most_credit`.
Balance BestMultipliers(const Goal& goal, const std::vector<Terms>& solutions,
                        double most_credit);

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_GOAL_H_
