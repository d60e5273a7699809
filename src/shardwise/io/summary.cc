#include "shardwise/io/summary.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/overview.h"
#include "shardwise/io/stage_rows.h"

namespace shardwise {
namespace {

constexpr size_t kLayoutsOnAScreen = 20;
constexpr size_t kRecomputedOnAScreen = 6;

std::string TimeParts(const Estimate& estimate) {
  const auto& seconds = estimate.time.seconds;
  const double bubble = seconds[Timing::kBubble];
  return absl::StrCat(
      "products ", SecondsText(seconds[Timing::kProducts]), ", other kernels ",
      SecondsText(seconds[Timing::kOtherKernels]), ", recomputation ",
      SecondsText(seconds[Timing::kRecomputed]), ", traffic ",
      SecondsText(estimate.comm_seconds()), " and ",
      SecondsText(estimate.time.hidden), " hidden",
      bubble > 0 ? ", bubble " + SecondsText(bubble) : "");
}

std::string RecomputedLines(const Plan& plan) {
  const auto [rows, rest] = FoldedRecomputation(plan, kRecomputedOnAScreen);
  std::string text = rows.empty() ? "recomputed: nothing\n" : "recomputed:\n";
  for (const Folded::Row& row : rows)
    absl::StrAppend(&text, "  ", row.text, ": ", Counted(row.count, "op"),
                    ", making ", RoundBytes(row.bytes), "\n");
  if (rest.count > 0)
    absl::StrAppend(&text, "  and ", Counted(rest.count, "smaller op"), "\n");
  return text;
}

std::string AlternativeLines(const Plan& plan) {
  const std::vector<Alternative> all = WithAlternatives(plan);
  size_t width = 0;
  for (const Alternative& one : all)
    width = std::max(width, one.mesh.ToString().size());
  const auto line = [&](absl::string_view name, absl::string_view mesh,
                        auto... figures) {
    return absl::StrFormat("\n  %-22s  %-*s  %9s  %6s  %12s%s", name, width,
                           mesh, figures...);
  };
  std::string text =
      "beside it:" + line("", "mesh", "a step", "MFU", "memory", "");
  for (const auto& [name, mesh, estimate] : all) {
    text +=
        line(Printable(name), mesh.ToString(), SecondsText(estimate.seconds()),
             MfuText(*PlanningOf(plan), estimate.seconds()),
             RoundBytes(estimate.memory.total()),
             estimate.fits ? "" : "  does not fit");
  }
  return text;
}

}  // namespace

std::string SecondsText(double seconds) {
  if (seconds == 0) return "0 s";
  return seconds >= 999.5       ? absl::StrFormat("%.0f s", seconds)
         : seconds >= 0.9995    ? absl::StrFormat("%.3g s", seconds)
         : seconds >= 0.9995e-3 ? absl::StrFormat("%.3g ms", seconds * 1e3)
                                : absl::StrFormat("%.3g us", seconds * 1e6);
}

std::string Subject(const Plan& plan) {
  return absl::StrCat(Counted(plan.parameters(), "parameter"), " on ",
                      PlanningOf(plan)->cluster.ToString(), ", as ",
                      ArrangementText(plan));
}

// Ids, or vectors, along a batch and a sequence are tokens.
std::string Throughput(const Plan& plan, double seconds) {
  const Program& program = plan.source().program();
  for (const GraphFact& fact : program.facts) {
    const TensorSpec spec = program.BatchSpec(fact.slot);
    if (fact.role != Role::kInput || spec.num_dims() == 0 || seconds <= 0)
      continue;
    const bool has_tokens = spec.num_dims() == (IsFloat(spec.dtype()) ? 3 : 2);
    const double rate =
        static_cast<double>(spec.shape()[0] *
                            (has_tokens ? spec.shape()[1] : 1)) /
        seconds;
    return absl::StrCat(rate >= 100 && rate < 1e15
                            ? WithCommas(std::llround(rate))
                            : absl::StrFormat("%.3g", rate),
                        has_tokens ? " tokens" : " samples", " a second");
  }
  return "";
}

std::string MfuText(const Planning& planning, double seconds) {
  const double peak =
      planning.cluster.flops * static_cast<double>(planning.cluster.size());
  return absl::StrFormat(
      "%.1f%%", seconds > 0 ? 100 * planning.model_flops / peak / seconds : 0);
}

std::string GapText(const Planning& planning) {
  const double seconds = planning.estimate.seconds();
  return absl::StrFormat(
      "%.2f%%", seconds > 0 ? 100 * (1 - planning.lower_bound / seconds) : 0);
}

Folded FoldedRecomputation(const Plan& plan, size_t most) {
  const Program& program = plan.source().program();
  std::vector<int64_t> bytes(program.sites.size());
  for (const Step& step : program.steps) {
    if (step.kind != StepKind::kKernel) continue;
    const Site& site = program.sites[step.site];
    if (site.is_recomputed &&
        !site.space->declaration().stages[step.stage].is_view)
      bytes[step.site] =
          std::max(bytes[step.site], step.target.LargestShardBytes());
  }
  Folder folder;
  for (size_t site = 0; site < bytes.size(); ++site) {
    if (bytes[site] > 0)
      folder.Add("",
                 Printable(absl::StripSuffix(program.sites[site].name,
                                             kRecomputedSuffix)),
                 bytes[site]);
  }
  return folder.Largest(most);
}

std::vector<Alternative> WithAlternatives(const Plan& plan) {
  std::vector<Alternative> all = PlanningOf(plan)->alternatives;
  all.insert(all.begin(),
             {"this plan", plan.mesh(), PlanningOf(plan)->estimate});
  return all;
}

std::string Explain(const Estimate& estimate) {
  return absl::StrCat("a step: ", SecondsText(estimate.seconds()), "\n  ",
                      TimeParts(estimate),
                      "\nmemory: ", RoundBytes(estimate.memory.total()),
                      estimate.fits ? ", which fits" : ", which does not fit",
                      "\n  ", estimate.memory.ToString());
}

std::string Summarise(const Plan& plan) {
  const Planning& planning = *PlanningOf(plan);
  const Estimate& estimate = planning.estimate;
  const std::string rate = Throughput(plan, estimate.seconds());
  return absl::StrCat(
      Subject(plan),
      "\na step, as estimated: ", SecondsText(estimate.seconds()), ", ", rate,
      rate.empty() ? "" : ", ", "MFU ", MfuText(planning, estimate.seconds()),
      "\n  ", TimeParts(estimate), "\n  gap to the bound: ", GapText(planning),
      plan.source().program().pipeline == Pipeline()
          ? "; no plan on this mesh takes under "
          : "; no plan so arranged takes under ",
      SecondsText(planning.lower_bound),
      "\nmemory: ", RoundBytes(estimate.memory.total()), " of ",
      RoundBytes(planning.cluster.Capacity()), "\n  ",
      estimate.memory.ToString(), "\n", StageLines(plan),
      LayoutLines(plan, kLayoutsOnAScreen), RecomputedLines(plan),
      AlternativeLines(plan), planning.cluster.note.empty() ? "" : "\n",
      Printable(planning.cluster.note));
}

}  // namespace shardwise
