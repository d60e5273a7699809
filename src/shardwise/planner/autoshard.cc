#include "shardwise/planner/autoshard.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/layout/placements.h"
#include "shardwise/planner/meshes.h"
#include "shardwise/planner/schemes.h"
#include "shardwise/planner/traffic.h"

namespace shardwise {
namespace {

// About the seconds for which a search may branch.
constexpr double kEffort = 2;
constexpr double kEffortOfAScheme = 0.05;
// A mesh is tried after those with fewer axes, and has to gain this much.
constexpr double kLeastGain = 1e-3;
constexpr size_t kMostNamed = 3;

// The search on one mesh.
struct Attempt {
  bool fits() const { return !fastest->best().empty(); }

  std::unique_ptr<StepProblem> step;
  std::unique_ptr<Minimiser> fastest;
  Assignment smallest;  // If it was looked for.
  double least_bytes = kNever;
};

absl::StatusOr<Attempt> Try(const Graph& graph, const Cluster& cluster,
                            const AutoshardOptions& options,
                            const Scheme& scheme, double effort, double rival) {
  Attempt attempt;
  SW_ASSIGN_OR_RETURN(attempt.step,
                      StepProblem::Create(graph, cluster, options, scheme));
  StepProblem& step = *attempt.step;
  attempt.fastest = std::make_unique<Minimiser>(step.problem(), step.Fastest(),
                                                effort, step.judge());
  SW_RETURN_IF_ERROR(attempt.fastest->Explore(rival));
  return attempt;
}

// On a problem of its own, so that the answer does not depend on the cap. If
// that plan fits after all, the search for the fastest goes on from it.
absl::Status FindSmallest(const Graph& graph, const Cluster& cluster,
                          const AutoshardOptions& options, const Scheme& scheme,
                          double effort, double rival, Attempt& attempt) {
  SW_ASSIGN_OR_RETURN(const auto step,
                      StepProblem::Create(graph, cluster, options, scheme));
  Minimiser minimiser(step->problem(), step->Smallest(), effort, step->judge());
  SW_RETURN_IF_ERROR(minimiser.Explore(rival));
  if (minimiser.best().empty()) return absl::OkStatus();
  attempt.smallest = minimiser.best();
  attempt.least_bytes = minimiser.objective();
  SW_RETURN_IF_ERROR(attempt.fastest->Offer(attempt.smallest));
  return attempt.fits() ? attempt.fastest->Explore() : absl::OkStatus();
}

// One that fits, or else the smallest.
absl::StatusOr<Attempt> BestOf(const std::vector<Graph>& graphs,
                               const Cluster& cluster,
                               const AutoshardOptions& options,
                               const Scheme& scheme, double effort) {
  std::optional<Attempt> best;
  const auto objective = [&] {
    return best ? best->fastest->objective() * (1 - kLeastGain) : kNever;
  };
  const auto bytes = [&] {
    return best ? best->least_bytes * (1 - kLeastGain) : kNever;
  };
  for (const bool is_desperate : {false, true}) {
    for (const Graph& graph : graphs) {
      if (best && objective() <= best->step->ideal_seconds()) break;
      absl::StatusOr<Attempt> attempt =
          is_desperate && graphs.size() == 1
              ? *std::exchange(best, std::nullopt)
              : Try(graph, cluster, options, scheme,
                    is_desperate                          ? 0
                    : best && graph.mesh().num_axes() > 2 ? effort / 8
                                                          : effort,
                    objective());
      if (best && absl::IsResourceExhausted(attempt.status())) continue;
      SW_RETURN_IF_ERROR(attempt.status());
      if (is_desperate && objective() == kNever)
        SW_RETURN_IF_ERROR(FindSmallest(graph, cluster, options, scheme, effort,
                                        bytes(), *attempt));
      if (!best || attempt->fastest->objective() < objective() ||
          (!best->fits() && attempt->least_bytes < bytes()))
        best = *std::move(attempt);
    }
    if (best->fits()) break;  // NOLINT(bugprone-unchecked-optional-access)
  }
  // NOLINTBEGIN(bugprone-unchecked-optional-access)
  if (best->fits() || !best->smallest.empty() || scheme.gives_way ||
      graphs[0].options().stationary.empty())
    return *std::move(best);
  // NOLINTEND(bugprone-unchecked-optional-access)
  Scheme lenient = scheme;
  lenient.gives_way = true;
  return BestOf(graphs, cluster, options, lenient, effort);
}

Plan PlanOf(const Attempt& attempt) {
  return Plan(attempt.step->PlanOf(attempt.fits() ? attempt.fastest->best()
                                                  : attempt.smallest));
}

absl::Status TooLittleMemory(const Plan& plan, const Cluster& cluster,
                             Optimizer optimizer) {
  SW_ASSIGN_OR_RETURN(const Estimate least,
                      EstimatePlan(plan, cluster, optimizer));
  const Program& program = plan.source().program();
  std::multimap<int64_t, std::string, std::greater<>> annotated;
  for (const GraphFact& fact : program.facts) {
    const TensorSpec& spec = program.slots[fact.slot].spec;
    if (!fact.is_annotated) continue;
    annotated.emplace(
        spec.LargestShardBytes(),
        absl::StrCat(Quoted(fact.tensor), " as ",
                     PlacementsText(spec.layout(), spec.mesh()), " (",
                     RoundBytes(spec.LargestShardBytes()), ")"));
  }
  std::vector<std::string> named;
  for (const auto& [bytes, text] : annotated) {
    if (named.size() < kMostNamed) named.push_back(text);
  }
  return Invalid("no plan fits in the ", RoundBytes(cluster.Capacity()),
                 " of a card. The least memory that would do is ",
                 RoundBytes(least.memory.total()), " (", least.memory.total(),
                 " bytes), on mesh ", plan.mesh().ToString(), ": ",
                 least.memory.ToString(),
                 named.empty()
                     ? ""
                     : ". Annotations bind it, and the largest are those of ",
                 absl::StrJoin(named, ", "));
}

absl::StatusOr<std::vector<Alternative>> Alternatives(
    const Graph& graph, const Cluster& cluster,
    const AutoshardOptions& options) {
  SW_ASSIGN_OR_RETURN(const std::vector<NamedScheme> schemes,
                      UsualSchemes(graph, cluster));
  std::vector<Alternative> found;
  for (auto scheme = schemes.begin(); scheme != schemes.end();) {
    const NamedScheme& first = *scheme;
    std::vector<Graph> graphs;
    for (; scheme != schemes.end() && scheme->name == first.name; ++scheme)
      graphs.push_back(scheme->graph);
    const absl::StatusOr<Attempt> attempt =
        BestOf(graphs, cluster, options, first.scheme, kEffortOfAScheme);
    if (absl::IsCancelled(attempt.status())) return attempt.status();
    if (!attempt.ok() || (!attempt->fits() && attempt->smallest.empty()))
      continue;
    const Plan plan = PlanOf(*attempt);
    SW_ASSIGN_OR_RETURN(const Estimate estimate,
                        EstimatePlan(plan, cluster, options.optimizer));
    found.push_back({first.name, plan.mesh(), estimate});
  }
  return found;
}

}  // namespace

absl::StatusOr<Plan> Autoshard(const Graph& graph, const Cluster& cluster,
                               const AutoshardOptions& options) {
  SW_RETURN_IF_ERROR(cluster.Check());
  if (!graph.has_mesh() && !graph.options().stationary.empty())
    return Invalid("stationary is for the axes of a mesh; give the graph one");
  std::vector<Graph> graphs;
  for (const Mesh& mesh :
       graph.has_mesh() ? std::vector{graph.mesh()} : MeshesFor(cluster)) {
    SW_ASSIGN_OR_RETURN(
        graphs.emplace_back(std::nullopt),
        graph.has_mesh() ? graph : graph.On(mesh, {}, graph.options()));
  }
  SW_ASSIGN_OR_RETURN(const Attempt attempt,
                      BestOf(graphs, cluster, options, {}, kEffort));
  if (!attempt.fits()) {
    if (!attempt.smallest.empty())
      return TooLittleMemory(PlanOf(attempt), cluster, options.optimizer);
    return Invalid(
        "no plan keeps to the graph's annotations and to its options strict "
        "and strategies");
  }
  SW_RETURN_IF_ERROR(attempt.fastest->Prove());
  const Plan plan = PlanOf(attempt);
  Planning planning{cluster, options.optimizer};
  SW_ASSIGN_OR_RETURN(planning.estimate,
                      EstimatePlan(plan, cluster, options.optimizer));
  planning.lower_bound = attempt.step->BoundInSeconds(attempt.fastest->bound());
  planning.model_flops = attempt.step->ModelFlops();
  SW_ASSIGN_OR_RETURN(planning.alternatives,
                      Alternatives(graph, cluster, options));
  PlanSource::Summary summary = plan.source().summary();
  summary.cost.reset();
  summary.planning = std::make_shared<const Planning>(std::move(planning));
  Program program = plan.source().program();
  for (Step& step : program.steps) step.comm_seconds = 0;
  return CheckFigures(MakePlan(std::move(summary), std::move(program)));
}

const Planning* PlanningOf(const Plan& plan) {
  return plan.source().summary().planning.get();
}

}  // namespace shardwise
