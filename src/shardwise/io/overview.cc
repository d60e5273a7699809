#include "shardwise/io/overview.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/infer/reasons.h"
#include "shardwise/io/stage_rows.h"
#include "shardwise/layout/placements.h"
#include "shardwise/planner/autoshard.h"
#include "shardwise/planner/footprints.h"

namespace shardwise {
namespace {

constexpr size_t kMostLayouts = 40;
constexpr size_t kMostCollectives = 16;

// By slot: the layout in which a kernel first reads it or a copy of it.
std::vector<const Layout*> FirstUses(const Program& program) {
  std::vector<const Layout*> uses(program.slots.size());
  for (auto step = program.steps.rbegin(); step != program.steps.rend();
       ++step) {
    for (const int slot : step->reads) {
      if (slot == kAbsent || step->kind == StepKind::kTransfer) continue;
      uses[slot] = step->kind == StepKind::kKernel
                       ? &program.slots[slot].spec.layout()
                       : uses[step->writes];
    }
  }
  return uses;
}

std::string CollectiveLines(const Plan& plan) {
  const auto [rows, rest] = FoldedCollectives(plan, kMostCollectives);
  std::string text = rows.empty() ? "collectives: none\n" : "collectives:\n";
  for (const Folded::Row& row : rows) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(row.text, '\n');
    absl::StrAppend(&text, "  ", parts.first, ": ",
                    row.count > 1 ? WithCommas(row.count) + " x " : "",
                    row.label, ": ", RoundBytes(row.bytes), "\n");
    if (!parts.second.empty())
      absl::StrAppend(&text, "      why: ", parts.second, "\n");
  }
  if (rest.count > 0) {
    absl::StrAppend(&text, "  and ", Counted(rest.count, "smaller one"), ": ",
                    RoundBytes(rest.bytes), "\n");
  }
  return text;
}

}  // namespace

Folded FoldedLayouts(const Plan& plan, size_t most) {
  const Program& program = plan.source().program();
  const bool is_planned = PlanningOf(plan) != nullptr;
  const std::vector<const Layout*> uses = FirstUses(program);
  Folder folder;
  const auto add = [&](const std::string& name, const TensorSpec& spec,
                       absl::string_view note) {
    folder.Add(absl::StrCat(spec.ToString(), note), Printable(name),
               NumElements(spec.shape()));
  };
  for (const GraphFact& fact : program.facts) {
    if (!fact.is_annotated &&
        (absl::EndsWith(fact.tensor, ".grad") || !fact.copy_of.empty()))
      continue;
    const TensorSpec spec = program.BatchSpec(fact.slot);
    std::string note;
    if (const Layout* use = uses[fact.slot];
        is_planned && use != nullptr && *use != spec.layout())
      note = ", used as " + PlacementsText(*use, spec.mesh());
    if (fact.is_annotated == is_planned)
      note += is_planned ? "  (annotated)" : "  (the planner's choice)";
    add(fact.tensor, spec, note);
  }
  // A plan of format version 1 does not say what was annotated.
  for (size_t i = 0; program.facts.empty() && i < plan.given().size(); ++i) {
    if (const auto& spec = plan.given()[i])
      add(plan.given().names[i], *spec, "");
  }
  return folder.Largest(most);
}

Folded FoldedCollectives(const Plan& plan, size_t most) {
  const Program& program = plan.source().program();
  Folder folder;
  for (const Step& step : program.steps) {
    if (step.comm_bytes == 0) continue;
    const Mesh& mesh = step.target.mesh();
    const bool is_transfer = step.kind == StepKind::kTransfer;
    folder.Add(
        absl::StrCat(Name(step.kind),
                     is_transfer ? "" : " over " + AxesText(mesh, step.axes),
                     ", ",
                     PlacementsText(step.source.layout(), step.source.mesh()),
                     " -> ", PlacementsText(step.target.layout(), mesh),
                     step.is_once ? ", once" : ""),
        absl::StrCat(Printable(step.tensor), "\n", Printable(step.reason)),
        SaturatingMultiply(step.comm_bytes, program.Repeats(step)));
  }
  return folder.Largest(most);
}

std::string LayoutLines(const Plan& plan, size_t most) {
  const auto [rows, rest] = FoldedLayouts(plan, most);
  size_t width = 0;
  for (const Folded::Row& row : rows) width = std::max(width, row.text.size());
  std::string text = "layouts:\n";
  for (const Folded::Row& row : rows)
    absl::StrAppendFormat(&text, "  %-*s  %s\n", width, row.text, row.label);
  if (rest.count > 0)
    absl::StrAppend(&text, "  and ", Counted(rest.count, "smaller tensor"),
                    "\n");
  return text;
}

std::string MemoryText(const Plan& plan, std::string (*format)(int64_t)) {
  const Planning* planning = PlanningOf(plan);
  const Optimizer optimizer =
      planning != nullptr ? planning->optimizer : Optimizer::kAdamW;
  const Footprint peak =
      plan.op() == kGraphOp
          ? std::ranges::max(Footprints(plan, optimizer).peaks, {},
                             &Footprint::total)
          : Footprint();
  return peak.bytes[Footprint::kGradients] == 0
             ? format(plan.memory_bytes()) + " of memory"
             : absl::StrCat(format(peak.total()), " of memory with ",
                            Name(optimizer));
}

std::string Totals(const Plan& plan) {
  const Program& program = plan.source().program();
  struct Traffic {
    int64_t bytes = 0;
    int64_t count = 0;
  };
  std::map<std::pair<std::vector<int>, std::string>, Traffic> by_axes;
  for (const Step& step : plan.steps()) {
    if (step.comm_bytes == 0) continue;
    Traffic& traffic =
        by_axes[{step.axes.ToVector(),
                 step.kind == StepKind::kTransfer
                     ? "between stages"
                     : "over " + AxesText(step.target.mesh(), step.axes)}];
    traffic.bytes += step.comm_bytes * program.Repeats(step);
    traffic.count += program.Repeats(step);
  }
  std::string text = absl::StrCat("graph on ", ArrangementText(plan), ": ",
                                  Counted(std::ssize(program.sites), "op"));
  if (const int64_t parameters = plan.parameters(); parameters > 0)
    absl::StrAppend(&text, ", ", Counted(parameters, "parameter"));
  absl::StrAppend(
      &text, "\na device: ", RoundBytes(plan.comm_bytes()), " received",
      program.pipeline.stages.empty() ? ""
                                      : " (a device of each stage, added up)");
  if (plan.cost())
    absl::StrAppendFormat(&text, " in %.3g s", plan.comm_seconds());
  absl::StrAppendFormat(&text, ", %.4g FLOPs, %s\n", plan.flops(),
                        MemoryText(plan, RoundBytes));
  for (const auto& [key, traffic] : by_axes) {
    absl::StrAppend(&text, "  ", key.second, ": ", RoundBytes(traffic.bytes),
                    " in ", Counted(traffic.count, "collective"), "\n");
  }
  AxisSet idle = plan.mesh().wide_axes();
  for (const Slot& slot : program.slots) {
    if (slot.spec.mesh() == plan.mesh())
      idle = idle - slot.spec.layout().used_axes();
  }
  if (!idle.empty()) {
    absl::StrAppend(&text, "  nothing is split over ",
                    AxesText(plan.mesh(), idle),
                    ", so all the work is repeated there\n");
  }
  return text;
}

std::string Overview(const Plan& plan) {
  std::string text = StageLines(plan) + LayoutLines(plan, kMostLayouts) +
                     CollectiveLines(plan);
  text.pop_back();
  return text;
}

}  // namespace shardwise
