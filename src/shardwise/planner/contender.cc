#include "shardwise/planner/contender.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/stages.h"

namespace shardwise {
namespace {

// The first has the most micro-batches under way, and the last has the loss.
constexpr size_t kSampledStages = 3;
constexpr double kDragOfAMisfit = 1.25;

}  // namespace

Contender::Contender(Draft draft, const Cluster& cluster,
                     const AutoshardOptions& options, const Scheme& scheme,
                     double effort)
    : draft_(std::move(draft)),
      cluster_(cluster),
      options_(options),
      scheme_(scheme),
      effort_(effort / static_cast<double>(draft_.ideals.size())),
      attempts_(draft_.ideals.size()) {}

absl::Status Contender::Begin(int stage) {
  Attempt& attempt = attempts_[stage];
  if (attempt.fastest != nullptr) return absl::OkStatus();
  SW_ASSIGN_OR_RETURN(attempt.step, StepProblem::Create(draft_, stage, cluster_,
                                                        options_, scheme_));
  attempt.fastest = std::make_unique<Minimiser>(attempt.step->problem(),
                                                attempt.step->Fastest(),
                                                effort_, attempt.step->judge());
  return absl::OkStatus();
}

std::vector<int> Contender::Order() const {
  const int count = static_cast<int>(attempts_.size());
  std::vector<int> order(count);
  absl::c_iota(order, 0);
  const auto ideals = draft_.ideals.begin();
  const int64_t middle =
      std::max_element(ideals + count / 3, ideals + count - count / 3) - ideals;
  std::ranges::stable_partition(order, [&](int stage) {
    return stage == 0 || stage == middle || stage == count - 1;
  });
  return order;
}

double Contender::RivalOf(int stage, const std::vector<double>& seconds,
                          double rival) const {
  const Pipeline& pipeline = draft_.whole.pipeline;
  const double others = absl::c_accumulate(seconds, -seconds[stage]);
  return rival - others / pipeline.microbatches / pipeline.chunks;
}

// A stage that is passed over is as much slower than ideal as the middle one.
absl::StatusOr<double> Contender::Scout(double rival) {
  std::vector<double> seconds = draft_.ideals;
  double drag = 1;
  for (size_t turn = 0; const int stage : Order()) {
    if (turn++ >= kSampledStages) {
      seconds[stage] *= drag;
      continue;
    }
    SW_RETURN_IF_ERROR(Begin(stage));
    SW_ASSIGN_OR_RETURN(const double own, attempts_[stage].fastest->Scout(
                                              RivalOf(stage, seconds, rival)));
    if (turn == 2 && seconds[stage] > 0) drag = own / seconds[stage];
    seconds[stage] = own;
    if (Total(seconds) >= rival * (1 - 1e-3)) break;
  }
  return Total(seconds);
}

absl::Status Contender::Explore(double rival) {
  std::vector<double> seconds = draft_.ideals;
  for (const int stage : Order()) {
    SW_RETURN_IF_ERROR(Begin(stage));
    Minimiser& fastest = *attempts_[stage].fastest;
    SW_RETURN_IF_ERROR(fastest.Explore(RivalOf(stage, seconds, rival)));
    seconds[stage] = fastest.objective();
    if (Total(seconds) >= rival) break;
  }
  return absl::OkStatus();
}

absl::Status Contender::FindSmallest(double rival_bytes) {
  for (int stage = 0; stage < std::ssize(attempts_); ++stage) {
    Attempt& attempt = attempts_[stage];
    SW_RETURN_IF_ERROR(Begin(stage));
    // On a problem of its own, so that the answer does not depend on the cap.
    SW_ASSIGN_OR_RETURN(
        const auto step,
        StepProblem::Create(draft_, stage, cluster_, options_, scheme_));
    Minimiser minimiser(step->problem(), step->Smallest(), effort_,
                        step->judge());
    SW_RETURN_IF_ERROR(minimiser.Explore(rival_bytes));
    if (minimiser.best().empty()) break;
    attempt.smallest = minimiser.best();
    attempt.least_bytes = minimiser.objective();
    SW_RETURN_IF_ERROR(attempt.fastest->Offer(attempt.smallest));
    if (attempt.least_bytes >= rival_bytes) break;
  }
  if (!absl::c_all_of(attempts_, std::mem_fn(&Attempt::fits)))
    return absl::OkStatus();
  for (Attempt& attempt : attempts_)
    SW_RETURN_IF_ERROR(attempt.fastest->Explore());
  return absl::OkStatus();
}

absl::StatusOr<double> Contender::Prove() {
  std::vector<double> bounds;
  for (Attempt& attempt : attempts_) {
    SW_RETURN_IF_ERROR(attempt.fastest->Prove());
    bounds.push_back(attempt.step->BoundInSeconds(attempt.fastest->bound()));
  }
  return Total(bounds);
}

std::vector<double> Contender::Objectives() const {
  std::vector<double> seconds;
  seconds.reserve(attempts_.size());
  for (const Attempt& attempt : attempts_)
    seconds.push_back(attempt.fastest ? attempt.fastest->objective() : kNever);
  return seconds;
}

double Contender::Total(const std::vector<double>& seconds) const {
  const Pipeline& pipeline = draft_.whole.pipeline;
  return PipelineSeconds(seconds, pipeline.chunks, pipeline.microbatches);
}

double Contender::objective() const { return Total(Objectives()); }

double Contender::uncapped() const {
  std::vector<double> seconds = draft_.ideals;
  for (size_t stage = 0; stage < attempts_.size(); ++stage) {
    if (const auto& fastest = attempts_[stage].fastest)
      seconds[stage] = fastest->uncapped();
  }
  return Total(seconds);
}

double Contender::least_bytes() const {
  return std::ranges::max_element(attempts_, {}, &Attempt::least_bytes)
      ->least_bytes;
}

std::vector<double> Contender::Drags() const {
  std::vector<double> drags = Objectives();
  const bool fits = Total(drags) < kNever;
  for (size_t stage = 0; stage < drags.size(); ++stage) {
    const Attempt& attempt = attempts_[stage];
    drags[stage] =
        !fits ? (attempt.fastest && !attempt.fits() ? kDragOfAMisfit : 1)
        : draft_.ideals[stage] > 0 ? drags[stage] / draft_.ideals[stage]
                                   : 1;
  }
  return drags;
}

Plan Contender::PlanOf(PlanSource::Summary summary) const {
  const bool fits = absl::c_all_of(attempts_, std::mem_fn(&Attempt::fits));
  std::vector<std::shared_ptr<const GraphPlan>> stages;
  stages.reserve(attempts_.size());
  for (const Attempt& attempt : attempts_)
    stages.push_back(attempt.step->PlanOf(fits ? attempt.fastest->best()
                                               : attempt.smallest));
  return Join(draft_.whole, stages, std::move(summary));
}

}  // namespace shardwise
