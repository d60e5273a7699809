#include "shardwise/infer/phrases.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/reasons.h"
#include "shardwise/layout/placements.h"

namespace shardwise {

std::string WithCommas(int64_t number) {
  std::string text = absl::StrCat(number);
  for (int64_t at = std::ssize(text) - 3; at > (number < 0 ? 1 : 0); at -= 3) {
    text.insert(text.begin() + at, ',');
  }
  return text;
}

std::string BytesText(int64_t bytes) {
  return (bytes == kUnknown ? "unknown" : WithCommas(bytes)) + " bytes";
}

std::string StepText(const Step& step) {
  const std::string tensor = Printable(step.tensor);
  if (step.kind == StepKind::kKernel) {
    return absl::StrCat(
        "kernel ", Printable(step.kernel), " makes ", tensor, " as ",
        PlacementsText(step.target.layout(), step.target.mesh()),
        step.is_once ? ", once" : "");
  }
  std::string text = absl::StrCat(Name(step.kind), " ", tensor);
  if (!step.axes.empty()) {
    absl::StrAppend(&text, " over ", AxesText(step.target.mesh(), step.axes));
  }
  std::string from = PlacementsText(step.source.layout(), step.source.mesh());
  std::string to = PlacementsText(step.target.layout(), step.target.mesh());
  if (step.kind == StepKind::kAccumulate)
    return absl::StrCat(text, " over the micro-batches, as ", to);
  if (step.kind == StepKind::kTransfer) {
    const auto [one, another] =
        Contrast(step.source.mesh(), step.target.mesh());
    from += " on mesh " + one;
    to += " on mesh " + another;
  }
  absl::StrAppend(
      &text, ", ", from, " -> ", to, ": ",
      Communicates(step.kind) ? BytesText(step.comm_bytes) : "local");
  if (step.kind == StepKind::kDispatch)
    absl::StrAppend(&text, " if evenly routed, at worst ",
                    BytesText(step.worst_bytes()));
  if (step.is_once) text += ", once";
  if (step.comm_seconds > 0)
    absl::StrAppendFormat(&text, ", %.3g s", step.comm_seconds);
  return text;
}

std::string ArrangementText(const Plan& plan) {
  const std::vector<Mesh> stages = plan.stages();
  const bool are_alike = absl::c_all_of(stages, [&](const Mesh& mesh) {
    return mesh.ToString() == stages[0].ToString();
  });
  std::string text = "mesh " + stages[0].ToString();
  if (stages.size() > 1)
    text =
        absl::StrCat(stages.size(), " stages", are_alike ? " of " + text : "");
  if (plan.chunks() > 1)
    absl::StrAppend(&text, ", ", plan.chunks(), " chunks each");
  if (plan.microbatches() > 1)
    absl::StrAppend(&text, ", with ", plan.microbatches(), " micro-batches");
  return text;
}

std::string RoundBytes(int64_t bytes) {
  if (bytes < 100'000) return BytesText(bytes);
  double size = static_cast<double>(bytes) / 1e3;
  const char* unit = "kMGTPE";
  for (; size >= 999.95; size /= 1e3) ++unit;
  return absl::StrFormat("%.1f %cB", size, *unit);
}

std::string Counted(int64_t count, absl::string_view noun) {
  return absl::StrCat(WithCommas(count), " ", noun, count == 1 ? "" : "s");
}

}  // namespace shardwise
