// A training step on one stage, as a problem in seconds and bytes.
#ifndef SHARDWISE_PLANNER_STEP_PROBLEM_H_
#define SHARDWISE_PLANNER_STEP_PROBLEM_H_

#include <map>
#include <memory>

#include "shardwise/graph/placed_flow.h"
#include "shardwise/planner/drafts.h"
#include "shardwise/planner/peaks.h"
#include "shardwise/solve/search.h"

namespace shardwise {

// What a named way of sharding asks of the weights.
struct Scheme {
  AxisSet split;  // Of those with several dims.
  AxisSet whole;
  bool regathers = false;
  // Stationary splits may be undone in the few places where that helps most.
  bool gives_way = false;
};

class StepProblem {
 public:
  // It refers to `draft`.
  static absl::StatusOr<std::unique_ptr<StepProblem>> Create(
      const Draft& draft, int stage, const Cluster& cluster,
      const AutoshardOptions& options, const Scheme& scheme = {});

  const Problem& problem() const { return posed_->problem(); }
  size_t num_prices() const { return posed_->num_prices(); }
  Goal Fastest() const;
  Goal Smallest() const;
  Judge judge() {
    return [this](const Assignment& values) { return PeakOf(values); };
  }
  // In the seconds of an estimate, for a bound on Fastest().
  double BoundInSeconds(double bound) const;

  std::shared_ptr<const GraphPlan> PlanOf(const Assignment& values) const;
  // For other solvers, which cannot ask for peaks one by one.
  absl::Status AddAllPeaks();

 private:
  StepProblem(const Draft& draft, Flow flow, Network network, Cluster cluster,
              Optimizer optimizer);

  absl::Status Pose(const Scheme& scheme);
  bool Starves(const Network::Variable& variable, int id) const;
  absl::Status PoseSeconds(std::vector<const Posed::Ids*> choices,
                           double penalty);
  absl::Status GiveWay(const std::vector<const Posed::Ids*>& choices);
  // The terms that a second goes to, each so many times.
  using Shares = absl::InlinedVector<std::pair<int, double>, 2>;
  Shares OfCompute() const;
  Shares OfTraffic(int tensor, bool is_once) const;
  void Charge(int variable, States states, const Shares& shares,
              const std::vector<double>* seconds);
  void AddSeconds();
  void AddSecondsOfOp(int variable);
  void AddSecondsOfSum(const Network::Event& event);
  void AddSecondsOfArrivals();
  void SetDepths(int turn);
  absl::StatusOr<double> PeakOf(const Assignment& values);

  const Draft& draft_;
  const Flow flow_;
  Network network_;
  const Cluster cluster_;
  const Optimizer optimizer_;
  const CostModel cost_;
  Catalog catalog_;
  const double ideal_seconds_;
  const double count_;  // Of micro-batches.
  const int num_times_;
  const double nudge_;
  std::map<std::pair<Catalog::Kind, bool>, Posed::Ids> lists_;
  std::unique_ptr<Posed> posed_;
  std::optional<Peaks> peaks_;
  // The last plan that was judged, which is mostly the best.
  std::shared_ptr<const GraphPlan> judged_;
  Assignment judged_values_;
};

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_STEP_PROBLEM_H_
