// A training step on one mesh, as a problem in seconds and bytes.
#ifndef SHARDWISE_PLANNER_STEP_PROBLEM_H_
#define SHARDWISE_PLANNER_STEP_PROBLEM_H_

#include <map>
#include <memory>

#include "shardwise/graph/placed_flow.h"
#include "shardwise/planner/autoshard.h"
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
  // The graph has a mesh.
  static absl::StatusOr<std::unique_ptr<StepProblem>> Create(
      const Graph& graph, const Cluster& cluster,
      const AutoshardOptions& options, const Scheme& scheme = {});

  const Problem& problem() const { return posed_->problem(); }
  Goal Fastest() const;
  Goal Smallest() const;
  Judge judge() {
    return [this](const Assignment& values) { return PeakOf(values); };
  }
  // In the seconds of an estimate, for a bound on Fastest().
  double BoundInSeconds(double bound) const;
  // No plan on any mesh of as many cards is faster.
  double ideal_seconds() const { return ideal_seconds_; }
  // Those of the products, as is usual for MFU: once forward, and twice back.
  double ModelFlops() const;

  std::shared_ptr<const GraphPlan> PlanOf(const Assignment& values) const;
  // For other solvers, which cannot ask for peaks one by one.
  absl::Status AddAllPeaks();

 private:
  StepProblem(Flow flow, Network network, Cluster cluster, Optimizer optimizer,
              const Fabric& fabric);

  absl::Status Pose(const Scheme& scheme);
  bool Starves(const Network::Variable& variable, int id) const;
  absl::Status PoseSeconds(std::vector<const Posed::Ids*> choices,
                           double penalty);
  absl::Status GiveWay(const std::vector<const Posed::Ids*>& choices);
  void AddSeconds();
  void SetDepths(int turn);
  double ComputeSeconds(const Flow::Call& call, const Strategy& strategy) const;
  absl::StatusOr<double> PeakOf(const Assignment& values);

  const Flow flow_;
  Network network_;
  const Cluster cluster_;
  const Optimizer optimizer_;
  const CostModel cost_;
  Catalog catalog_;
  double ideal_seconds_ = 0;
  double nudge_ = 0;
  std::map<std::pair<Catalog::Kind, bool>, Posed::Ids> lists_;
  std::unique_ptr<Posed> posed_;
  std::optional<Peaks> peaks_;
  // The last plan that was judged, which is mostly the best.
  std::shared_ptr<const GraphPlan> judged_;
  Assignment judged_values_;
};

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_STEP_PROBLEM_H_
