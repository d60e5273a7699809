#include "shardwise/io/page.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/io/overview.h"
#include "shardwise/io/stage_rows.h"
#include "shardwise/io/summary.h"
#include "shardwise/planner/footprints.h"

namespace shardwise {
namespace {

constexpr size_t kRowsOnAPage = 200;
constexpr int kChartWidth = 900;
constexpr int kChartHeight = 220;

// They stay apart for the colour-blind.
constexpr std::array<absl::string_view, 6> kColours = {
    "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#999999"};

constexpr absl::string_view kPageStyle = R"(<style>
.shardwise{font:14px/1.45 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:1000px;margin:auto;padding:12px 20px}
.shardwise h1{font-size:19px;margin:6px 0 12px}
.shardwise h2{font-size:15px;margin:22px 0 6px}
.shardwise dl{display:flex;flex-wrap:wrap;gap:8px 32px;margin:0}
.shardwise dt,.shardwise small,.shardwise th{color:#59636e;font-weight:400}
.shardwise dd{font-size:20px;margin:0}
.shardwise table{border-collapse:collapse;width:100%}
.shardwise td,.shardwise th{text-align:left;vertical-align:top;padding:3px 14px 3px 0;border-bottom:1px solid #e4e8ec;overflow-wrap:anywhere}
.shardwise .figure{text-align:right;white-space:nowrap}
.shardwise .bar{display:flex;height:18px;min-width:260px}
.shardwise .key{display:inline-block;margin:4px 16px 0 0}
.shardwise .key i{display:inline-block;width:10px;height:10px;margin-right:5px}
.shardwise svg{width:100%;height:auto;font-size:12px}
.shardwise .short{color:#b42318}
</style>
)";

// Notebooks take text between dollars for a formula, unless tags part them.
std::string AsText(absl::string_view text) {
  return absl::StrReplaceAll(
      text,
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"$", "<span>$</span>"}});
}

std::string Cell(absl::string_view text) {
  return absl::StrCat("<td>", AsText(text));
}
std::string FigureCell(absl::string_view text) {
  return absl::StrCat("<td class=figure>", text);
}

std::string Key(size_t kind, absl::string_view name, absl::string_view amount) {
  return absl::StrFormat(
      "<span class=key><i style='background:%s'></i>%s %s</span>",
      kColours[kind], name, amount);
}

// The parts of a step that add up to it.
auto Exposed(const Estimate& estimate) {
  auto parts = estimate.time.seconds;
  parts[Timing::kWeightTraffic] -= estimate.time.hidden;
  return parts;
}

std::string Bar(const Estimate& estimate, double whole) {
  std::string html = "<div class=bar>";
  for (size_t kind = 0; whole > 0 && kind < kColours.size(); ++kind) {
    absl::StrAppendFormat(
        &html, "<div style='width:%.2f%%;background:%s'></div>",
        100 * Exposed(estimate)[kind] / whole, kColours[kind]);
  }
  return html + "</div>";
}

std::string Headline(const Plan& plan, const Planning& planning) {
  const double seconds = planning.estimate.seconds();
  const std::pair<std::string, std::string> rate =
      absl::StrSplit(Throughput(plan, seconds), absl::MaxSplits(' ', 1));
  std::string html = absl::StrCat("<h1>", AsText(Subject(plan)), "</h1>\n<dl>");
  for (const auto& [name, value] :
       std::vector<std::pair<std::string, std::string>>{
           {"a step, as estimated", SecondsText(seconds)},
           {rate.second, rate.first},
           {"MFU", MfuText(planning, seconds)},
           {"memory, of " + RoundBytes(planning.cluster.Capacity()),
            RoundBytes(planning.estimate.memory.total())},
           {"gap to the bound", GapText(planning)}}) {
    if (!name.empty())
      absl::StrAppend(&html, "<div><dt>", name, "<dd>", value, "</div>");
  }
  return absl::StrCat(html, "</dl>\n<small>",
                      AsText(Printable(planning.cluster.note)), "</small>\n");
}

// Each column shows the fullest moment in its share of the time. It follows one
// micro-batch through the fullest stage.
std::string MemoryChart(const Plan& plan, const Planning& planning,
                        const std::vector<StepTime>& all_times) {
  const Footprints all(plan, planning.optimizer);
  const size_t stage =
      std::ranges::max_element(all.peaks, {}, &Footprint::total) -
      all.peaks.begin();
  const Mesh mesh = plan.stages()[stage];
  std::vector<Footprint> footprints;
  std::vector<StepTime> times;
  size_t turn = 0;
  for (size_t s = 0; s < all_times.size(); ++s) {
    if (plan.steps()[s].target.mesh() != mesh) continue;
    footprints.push_back(all.by_step[s]);
    times.push_back(all_times[s]);
    if (!plan.steps()[s].is_backward) turn = times.size();
  }
  std::vector<double> starts = {0};
  for (const auto [kind, seconds, is_once] : times)
    starts.push_back(starts.back() +
                     (kind == Timing::kWeightTraffic ? 0 : seconds));
  const auto x = [&](size_t step) {
    if (starts.back() <= 0) return step == 0 ? 0 : kChartWidth - 1;
    return std::min(
        static_cast<int>(starts[step] / starts.back() * kChartWidth),
        kChartWidth - 1);
  };
  std::vector<Footprint> columns(
      kChartWidth, times.empty() ? all.peaks[stage] : Footprint());
  for (size_t step = 0; step < times.size(); ++step) {
    for (int column = x(step); column <= x(step + 1); ++column)
      columns[column] = std::ranges::max(columns[column], footprints[step], {},
                                         &Footprint::total);
  }
  const double peak =
      std::max(static_cast<double>(planning.estimate.memory.total()), 1.0);
  const bool shows_cap = planning.cluster.memory <= 2 * peak;
  const double top =
      1.08 * (shows_cap ? std::max(planning.cluster.memory, peak) : peak);
  const auto y = [&](double bytes) { return kChartHeight * (1 - bytes / top); };
  std::string html = absl::StrFormat(
      "<h2>Memory over %s%s</h2>\n<svg viewBox='0 0 %d %d' role=img "
      "aria-label='memory over the step'>",
      plan.microbatches() > 1 ? "a micro-batch" : "the step",
      all.peaks.size() > 1 ? absl::StrCat(", on stage ", stage) : "",
      kChartWidth, kChartHeight + 18);
  for (size_t kinds = Footprint::kNames.size(); kinds > 0; --kinds) {
    absl::StrAppendFormat(&html, "<path fill='%s' d='M0 %d",
                          kColours[kinds - 1], kChartHeight);
    for (const Footprint& column : columns) {
      absl::StrAppendFormat(
          &html, "V%.1fh1",
          y(std::accumulate(column.bytes.begin(), column.bytes.begin() + kinds,
                            0.0)));
    }
    absl::StrAppendFormat(&html, "V%dz'/>\n", kChartHeight);
  }
  const double level = shows_cap ? planning.cluster.memory : peak;
  absl::StrAppendFormat(
      &html,
      "<path d='M0 %1$.1fH%2$d' stroke='#b42318' stroke-dasharray='5 4'/>"
      "<text x=2 y='%1$.1f' dy=-4 fill='#b42318'>%3$s: %4$s</text><text x=2 "
      "y=%5$d>forward</text>",
      y(level), kChartWidth, shows_cap ? "a card" : "the peak",
      RoundBytes(static_cast<int64_t>(level)), kChartHeight + 14);
  if (turn < times.size()) {
    absl::StrAppendFormat(&html,
                          "<path d='M%1$d %2$dv16' stroke='#1b1f24'/><text "
                          "x=%1$d dx=5 y=%2$d dy=14>backward</text>",
                          x(turn), kChartHeight);
  }
  html += "</svg>\n<div><span class=key>At the peak:</span>";
  for (size_t kind = 0; kind < Footprint::kNames.size(); ++kind)
    html += Key(kind, Footprint::kNames[kind],
                RoundBytes(planning.estimate.memory.bytes[kind]));
  return html + "</div>\n";
}

std::string TimeChart(const Estimate& estimate) {
  std::string html = absl::StrCat("<h2>Time by kind</h2>\n",
                                  Bar(estimate, estimate.seconds()), "<div>");
  const auto parts = Exposed(estimate);
  for (size_t kind = 0; kind < parts.size(); ++kind) {
    if (kind == Timing::kBubble && parts[kind] == 0) continue;
    html += Key(kind, absl::StrReplaceAll(Timing::kNames[kind], {{"_", " "}}),
                SecondsText(parts[kind]));
  }
  return absl::StrCat(html, "</div><small>Another ",
                      SecondsText(estimate.time.hidden),
                      " of weight traffic hides behind the kernels.</small>\n");
}

std::string StageTable(const Plan& plan, const Planning& planning) {
  const std::vector<StageRow> rows = StageRows(plan);
  if (rows.empty()) return "";
  std::string html =
      "<h2>Stages</h2>\n<table><tr><th><th>weights<th><th class=figure>at "
      "work<th "
      "class=figure>memory\n";
  for (size_t stage = 0; stage < rows.size(); ++stage) {
    const Estimate own = rows[stage].estimate.value_or(Estimate());
    absl::StrAppend(&html, "<tr><td>", stage, "<br><small>",
                    rows[stage].devices, "</small>", Cell(rows[stage].modules),
                    "<td>", Bar(own, planning.estimate.seconds()),
                    FigureCell(SecondsText(own.seconds())),
                    FigureCell(RoundBytes(own.memory.total())), "\n");
  }
  return html + "</table>\n";
}

std::string AlternativeTable(const Plan& plan, const Planning& planning) {
  const std::vector<Alternative> all = WithAlternatives(plan);
  double slowest = 0;
  for (const Alternative& one : all)
    slowest = std::max(slowest, one.estimate.seconds());
  std::string html =
      "<h2>Alternatives</h2>\n<table><tr><th><th>mesh<th><th class=figure>a "
      "step<th class=figure>MFU<th class=figure>memory\n";
  for (const auto& [name, mesh, estimate] : all) {
    absl::StrAppend(
        &html, "<tr>", Cell(Printable(name)), Cell(mesh.ToString()), "<td>",
        Bar(estimate, slowest), FigureCell(SecondsText(estimate.seconds())),
        FigureCell(MfuText(planning, estimate.seconds())),
        FigureCell(RoundBytes(estimate.memory.total())),
        estimate.fits ? "\n" : "<span class=short>, does not fit</span>\n");
  }
  return html + "</table>\n";
}

template <typename Cells>
std::string FoldedTable(absl::string_view title, const Folded& folded,
                        Cells cells) {
  std::string html = absl::StrCat("<h2>", title, "</h2>\n<table>");
  for (const Folded::Row& row : folded.rows)
    absl::StrAppend(&html, "<tr>", cells(row), "\n");
  absl::StrAppend(&html, folded.rows.empty() ? "<tr><td>none" : "",
                  "</table>\n");
  if (folded.rest.count > 0)
    absl::StrAppend(&html, "<small>and ",
                    Counted(folded.rest.count, "smaller one"), "</small>\n");
  return html;
}

std::string Layers(const Plan& plan) {
  const auto amounts = [](const Folded::Row& row) {
    return FigureCell(WithCommas(row.count) + " x") +
           FigureCell(RoundBytes(row.bytes));
  };
  return FoldedTable("Layouts", FoldedLayouts(plan, kRowsOnAPage),
                     [](const Folded::Row& row) {
                       return Cell(row.text) + Cell(row.label);
                     }) +
         FoldedTable("Recomputed", FoldedRecomputation(plan, kRowsOnAPage),
                     [&](const Folded::Row& row) {
                       return Cell(row.text) + amounts(row);
                     }) +
         FoldedTable("Collectives", FoldedCollectives(plan, kRowsOnAPage),
                     [&](const Folded::Row& row) {
                       const std::pair<std::string, std::string> parts =
                           absl::StrSplit(row.text, '\n');
                       return absl::StrCat(Cell(parts.first), "<br><small>",
                                           AsText(parts.second), "</small>",
                                           Cell(row.label), amounts(row));
                     });
}

}  // namespace

absl::StatusOr<std::string> PageOf(const Plan& plan) {
  const Planning* planning = PlanningOf(plan);
  if (planning == nullptr)
    return Invalid("only a plan from autoshard has a page");
  SW_ASSIGN_OR_RETURN(const std::vector<StepTime> times,
                      StepTimes(plan, planning->cluster));
  return absl::StrCat(
      "<!doctype html>\n<meta charset=utf-8><meta name=viewport "
      "content='width=device-width'>"
      "<title>A plan by Shardwise</title>\n",
      kPageStyle, "<div class=shardwise>\n", Headline(plan, *planning),
      MemoryChart(plan, *planning, times), TimeChart(planning->estimate),
      StageTable(plan, *planning), AlternativeTable(plan, *planning),
      Layers(plan), "</div>\n");
}

}  // namespace shardwise
