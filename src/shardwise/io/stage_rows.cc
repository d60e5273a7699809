#include "shardwise/io/stage_rows.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/folder.h"
#include "shardwise/io/summary.h"
#include "shardwise/planner/autoshard.h"

namespace shardwise {
namespace {

constexpr size_t kStagesOnAScreen = 8;
constexpr size_t kModulesOfAStage = 4;

std::string DevicesOf(const Mesh& mesh) {
  const int64_t first = mesh.process_id(0);
  const int last = mesh.num_devices() - 1;
  if (last == 0) return absl::StrCat("process ", first);
  return absl::StrCat("processes ", first,
                      mesh.From(first) == mesh ? " to " : " ... ",
                      mesh.process_id(last));
}

// "model.layers.3" of "model.layers.3.mlp.up.weight", or else its own module.
std::string ModuleOfWeight(const std::string& name) {
  for (size_t end = 1; end < name.size(); ++end) {
    if (name[end] == '.' && absl::ascii_isdigit(name[end - 1]))
      return name.substr(0, end);
  }
  return name.substr(0, name.rfind('.'));
}

}  // namespace

std::vector<StageRow> StageRows(const Plan& plan) {
  const Program& program = plan.source().program();
  const std::vector<Mesh>& meshes = program.pipeline.stages;
  std::vector<Folder> folders(meshes.size());
  for (const GraphFact& fact : program.facts) {
    if (fact.role != Role::kWeight || meshes.empty()) continue;
    const TensorSpec& spec = program.slots[fact.slot].spec;
    folders[absl::c_find(meshes, spec.mesh()) - meshes.begin()].Add(
        "", Printable(ModuleOfWeight(fact.tensor)), NumElements(spec.shape()));
  }
  std::vector<Estimate> estimates;
  if (const Planning* planning = PlanningOf(plan);
      planning != nullptr && !meshes.empty())
    estimates = EstimateStages(plan, planning->cluster, planning->optimizer)
                    .value_or(std::vector<Estimate>());
  std::vector<StageRow> rows;
  for (size_t stage = 0; stage < meshes.size(); ++stage) {
    const auto [modules, rest] = folders[stage].Largest(kModulesOfAStage);
    std::vector<std::string> names;
    names.reserve(modules.size() + 1);
    for (const Folded::Row& row : modules) names.push_back(row.text);
    if (rest.count > 0) names.emplace_back("...");
    rows.push_back({DevicesOf(meshes[stage]),
                    names.empty() ? "no weights" : absl::StrJoin(names, ", ")});
    if (!estimates.empty()) rows.back().estimate = estimates[stage];
  }
  return rows;
}

std::string StageLines(const Plan& plan) {
  const std::vector<StageRow> rows = StageRows(plan);
  std::string text = rows.empty() ? "" : "stages:\n";
  for (size_t stage = 0; stage < rows.size(); ++stage) {
    if (stage + 1 >= kStagesOnAScreen && stage + 1 < rows.size()) {
      if (stage + 1 == kStagesOnAScreen) text += "  ...\n";
      continue;
    }
    const auto& [devices, modules, estimate] = rows[stage];
    absl::StrAppend(&text, "  ", stage, ", on ", devices);
    if (estimate)
      absl::StrAppend(&text, ", ", SecondsText(estimate->seconds()), " and ",
                      RoundBytes(estimate->memory.total()));
    absl::StrAppend(&text, ": ", modules, "\n");
  }
  return text;
}

}  // namespace shardwise
