// The search for the layouts of one draft, stage by stage.
#ifndef SHARDWISE_PLANNER_CONTENDER_H_
#define SHARDWISE_PLANNER_CONTENDER_H_

#include <memory>
#include <vector>

#include "shardwise/planner/step_problem.h"

namespace shardwise {

// It refers to its cluster and options.
class Contender {
 public:
  // `effort` is about the seconds for which it may branch.
  Contender(Draft draft, const Cluster& cluster,
            const AutoshardOptions& options, const Scheme& scheme,
            double effort);

  // Both give up at a stage that does not fit, or that cannot beat `rival`. The
  // first gives about the least objective, from a few stages' relaxations.
  absl::StatusOr<double> Scout(double rival);
  absl::Status Explore(double rival);
  // For each stage. If that finds plans that fit after all, the
  // search for the fastest goes on from them.
  absl::Status FindSmallest(double rival_bytes);
  // After those, for a bound in seconds.
  absl::StatusOr<double> Prove();

  // kNever unless it fits.
  double objective() const;
  // As far as it is known, if memory were no limit.
  double uncapped() const;
  // Those of the first stage's problem, which measure its size.
  size_t num_prices() const { return attempts_[0].step->num_prices(); }
  // On the fullest stage, if FindSmallest has found a plan for each.
  double least_bytes() const;
  // By stage: how much slower than ideal it is, and more if it did not fit.
  std::vector<double> Drags() const;

  // The fastest, or where that is not known, the smallest.
  Plan PlanOf(PlanSource::Summary summary = {}) const;

 private:
  struct Attempt {
    bool fits() const { return fastest && !fastest->best().empty(); }

    std::unique_ptr<StepProblem> step;
    std::unique_ptr<Minimiser> fastest;
    Assignment smallest;  // If it was looked for.
    double least_bytes = kNever;
  };

  absl::Status Begin(int stage);
  // The first, the last, one in the middle, and then the others.
  std::vector<int> Order() const;
  // What is left of `rival` for a stage, if the others take `seconds`.
  double RivalOf(int stage, const std::vector<double>& seconds,
                 double rival) const;
  std::vector<double> Objectives() const;
  double Total(const std::vector<double>& seconds) const;

  const Draft draft_;
  const Cluster& cluster_;
  const AutoshardOptions& options_;
  const Scheme scheme_;
  const double effort_;            // For each stage.
  std::vector<Attempt> attempts_;  // By stage.
};

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_CONTENDER_H_
