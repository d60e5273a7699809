// Finds the best solution of a problem, with a bound on how good any can be.
//
// Multipliers turn the goal into one cost, which the relaxation bounds and
// rounds. The solutions so far give the next multipliers, and their blends come
// close to the cap. It branches while a gap remains and its budget lasts. The
// budget counts work and not time, so the answer is the same on any machine.
#ifndef SHARDWISE_SOLVE_SEARCH_H_
#define SHARDWISE_SOLVE_SEARCH_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "shardwise/solve/folding.h"
#include "shardwise/solve/goal.h"

namespace shardwise {

// A solution's true peak, which none of the problem's passes. It may add peaks
// to the problem, and links for them.
using Judge = std::function<absl::StatusOr<double>(const Assignment&)>;

class Minimiser {
 public:
  // `effort` is about the seconds of work for which it may branch.
  Minimiser(const Problem& problem, Goal goal, double effort, Judge judge = {});
  ~Minimiser();
  Minimiser(const Minimiser&) = delete;
  Minimiser& operator=(const Minimiser&) = delete;

  // Keeps it if it is the best so far.
  absl::Status Offer(const Assignment& values);
  // About the least objective, from the relaxation alone. It stops at `rival`.
  absl::StatusOr<double> Scout(double rival);
  // With repeated layers tied. It gives up on what cannot beat `rival`.
  absl::Status Explore(double rival = kNever);
  // After that, so that the bound holds with every layer free.
  absl::Status Prove();

  // Empty, and kNever, if it has found none that keeps the cap.
  const Assignment& best() const { return best_; }
  double objective() const { return objective_; }
  double bound() const;
  // The least objective that it has met, whether or not that kept the cap.
  double uncapped() const { return uncapped_; }

 private:
  class Tree;

  const Problem& problem_;
  const Goal goal_;
  const double effort_;
  const Judge judge_;
  Folding folding_;
  std::unique_ptr<Tree> tied_;  // Null unless tying saves much.
  std::unique_ptr<Tree> free_;
  absl::flat_hash_map<Assignment, double> peaks_;  // As the judge found them.
  Assignment best_;
  double objective_ = kNever;
  double uncapped_ = kNever;
};

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_SEARCH_H_
