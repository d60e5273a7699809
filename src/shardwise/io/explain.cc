#include "shardwise/io/explain.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/graph.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/infer/reasons.h"
#include "shardwise/io/overview.h"
#include "shardwise/io/stage_rows.h"
#include "shardwise/io/summary.h"
#include "shardwise/layout/placements.h"

namespace shardwise {
namespace {

std::string Placements(const TensorSpec& spec) {
  return PlacementsText(spec.layout(), spec.mesh());
}

std::string Heading(const Plan& plan) {
  std::vector<std::string> attrs;
  for (const auto& [name, value] : plan.attrs()) {
    attrs.push_back(absl::StrCat(Printable(name), "=", AttrText(value)));
  }
  return absl::StrCat(
      Printable(plan.op()),
      attrs.empty() ? "" : absl::StrCat("(", absl::StrJoin(attrs, ", "), ")"),
      " on mesh ", plan.mesh().ToString(), "\n");
}

// With the layout that the op needs, where `needed` has another.
std::string OperandLines(const Operands& operands, const Operands& needed) {
  size_t width = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i])
      width = std::max(width, Printable(operands.names[i]).size());
  }
  std::string text;
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::optional<TensorSpec>& spec = operands[i];
    const std::optional<TensorSpec>& goal = needed[i];
    if (!spec || !goal) continue;
    absl::StrAppendFormat(&text, "  %-*s  %s%s\n", width,
                          Printable(operands.names[i]), spec->ToString(),
                          *goal == *spec ? "" : " -> " + Placements(*goal));
  }
  return text;
}

}  // namespace

std::string Explain(const Plan& plan, bool full) {
  const Program& program = plan.source().program();
  const bool is_graph = plan.op() == kGraphOp;
  if (PlanningOf(plan) != nullptr && !full) return Summarise(plan);
  if (is_graph && !full) return Totals(plan) + Overview(plan);
  std::string text = is_graph ? Totals(plan) + StageLines(plan) : Heading(plan);
  if (plan.source().call() != nullptr) {
    absl::StrAppend(&text, "strategy ", plan.strategy(), ": ",
                    DescribeStrategy(program.sites[0]), "\n");
  }
  absl::StrAppend(&text, "inputs:\n", OperandLines(plan.given(), plan.inputs()),
                  "outputs:\n", OperandLines(plan.outputs(), plan.outputs()),
                  program.steps.empty() ? "steps: none\n" : "steps:\n");
  const std::vector<Mesh>& stages = program.pipeline.stages;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const Step& step = program.steps[i];
    if (!stages.empty() &&
        (i == 0 || step.target.mesh() != program.steps[i - 1].target.mesh()))
      absl::StrAppend(
          &text, " on stage ",
          std::ranges::find(stages, step.target.mesh()) - stages.begin(),
          ":\n");
    absl::StrAppend(&text, "  ", i + 1, ". ", StepText(step), "\n");
    if (!step.reason.empty()) {
      absl::StrAppend(&text, "     why: ", Printable(step.reason), "\n");
    }
  }
  const auto figure = [](const char* unit, int digits, double value) {
    return absl::StrCat(
        value < 0 ? "unknown" : absl::StrFormat("%.*g", digits, value), unit);
  };
  absl::StrAppend(&text, "a device: ", BytesText(plan.comm_bytes()),
                  " received");
  if (plan.cost())
    absl::StrAppend(&text, " in ", figure(" s", 3, plan.comm_seconds()));
  absl::StrAppend(&text, ", ", figure(" FLOPs", 4, plan.flops()), ", ",
                  MemoryText(plan, BytesText));
  return text;
}

}  // namespace shardwise
