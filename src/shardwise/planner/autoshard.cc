#include "shardwise/planner/autoshard.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/layout/placements.h"
#include "shardwise/planner/schemes.h"
#include "shardwise/planner/tournament.h"

namespace shardwise {
namespace {

// About the seconds for which a search may branch.
constexpr double kEffort = 2;
constexpr double kEffortOfAScheme = 0.05;
constexpr size_t kMostNamed = 3;

absl::Status TooLittleMemory(const Winner& winner, const Cluster& cluster,
                             Optimizer optimizer) {
  const Plan plan = winner.contender->PlanOf();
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
  return Invalid(
      "no plan fits in the ", RoundBytes(cluster.Capacity()),
      " of a card. The least memory that would do is ",
      RoundBytes(least.memory.total()), " (", least.memory.total(),
      " bytes), on ", ArrangementText(plan), ": ", least.memory.ToString(),
      named.empty() ? ""
                    : ". Annotations bind it, and the largest are those of ",
      absl::StrJoin(named, ", "),
      winner.cuttable.ok() ? "" : ". The batch stays whole, since this fails: ",
      winner.cuttable.message());
}

absl::StatusOr<std::vector<Alternative>> Alternatives(
    const Graph& graph, const Cluster& cluster, AutoshardOptions options) {
  options.stages = options.chunks = 1;
  options.microbatches = options.microbatches.value_or(1);
  SW_ASSIGN_OR_RETURN(const std::vector<NamedScheme> schemes,
                      UsualSchemes(graph, cluster));
  std::vector<Alternative> found;
  for (const auto& [name, bare, scheme] : schemes) {
    Alternative* known =
        found.empty() || found.back().name != name ? nullptr : &found.back();
    const bool has_rival = known != nullptr && known->estimate.fits;
    const absl::StatusOr<Winner> winner =
        HoldTournament(bare, cluster, options, scheme, kEffortOfAScheme,
                       has_rival ? known->estimate.seconds() : kNever);
    if (absl::IsCancelled(winner.status())) return winner.status();
    if (!winner.ok() || winner->contender == nullptr) continue;
    const Plan plan = winner->contender->PlanOf();
    SW_ASSIGN_OR_RETURN(const Estimate estimate,
                        EstimatePlan(plan, cluster, options.optimizer));
    if (known == nullptr) {
      found.push_back({name, plan.mesh(), estimate});
    } else if (estimate.fits ||
               estimate.memory.total() < known->estimate.memory.total()) {
      *known = {name, plan.mesh(), estimate};
    }
  }
  return found;
}

absl::Status CheckCounts(const AutoshardOptions& options) {
  if (const int stages = options.stages.value_or(1);
      stages < 1 || stages > kMaxStages)
    return Invalid("stages is ", stages, "; give 1 to ", kMaxStages);
  return CheckPipeline({.chunks = options.chunks.value_or(1),
                        .microbatches = options.microbatches.value_or(1)});
}

}  // namespace

absl::StatusOr<Plan> Autoshard(const Graph& graph, const Cluster& cluster,
                               const AutoshardOptions& given) {
  AutoshardOptions options = given;
  if (!options.microbatches && graph.options().microbatches != 1)
    options.microbatches = graph.options().microbatches;
  SW_RETURN_IF_ERROR(cluster.Check());
  SW_RETURN_IF_ERROR(CheckCounts(options));
  if (!graph.has_mesh() && !graph.options().stationary.empty())
    return Invalid("stationary is for the axes of a mesh; give the graph one");
  SW_ASSIGN_OR_RETURN(Winner winner,
                      HoldTournament(graph, cluster, options, {}, kEffort));
  if (winner.contender == nullptr) {
    return Invalid(
        "no plan keeps to the graph's annotations and to its options strict "
        "and strategies");
  }
  if (winner.contender->objective() == kNever)
    return TooLittleMemory(winner, cluster, options.optimizer);
  // The plan holds it, and its estimate needs the plan.
  const auto planning = std::make_shared<Planning>(
      Planning{cluster, options.optimizer, {}, 0, winner.model_flops});
  SW_ASSIGN_OR_RETURN(planning->lower_bound, winner.contender->Prove());
  const Plan plan = winner.contender->PlanOf({.planning = planning});
  winner.contender.reset();
  SW_ASSIGN_OR_RETURN(planning->estimate,
                      EstimatePlan(plan, cluster, options.optimizer));
  SW_ASSIGN_OR_RETURN(planning->alternatives,
                      Alternatives(graph, cluster, options));
  return CheckFigures(plan);
}

const Planning* PlanningOf(const Plan& plan) {
  return plan.source().summary().planning.get();
}

}  // namespace shardwise
