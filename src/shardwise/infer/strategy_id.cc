// Writes and reads the ids of strategies.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/strategy.h"

namespace shardwise {
namespace {

// "1", "1:4" or "1:32+16+16".
std::string CutText(int axis, Blocks blocks) {
  if (blocks.is_plain()) return absl::StrCat(axis);
  if (blocks.kind() == Blocks::kFactor)
    return absl::StrCat(axis, ":", blocks.factor());
  return absl::StrCat(axis, ":", absl::StrJoin(blocks.numbers(), "+"));
}

// It skips what it cannot read, so that the id no longer comes out the same.
AxisList ParseCuts(absl::string_view text, AxisSet axes, AxisBlocks& blocks) {
  AxisList order;
  for (const absl::string_view cut : absl::StrSplit(text, ',')) {
    std::vector<int64_t> numbers;
    for (const absl::string_view number :
         absl::StrSplit(cut, absl::ByAnyChar(":+"))) {
      if (!absl::SimpleAtoi(number, &numbers.emplace_back())) return order;
    }
    if (numbers[0] < 0 || numbers[0] >= kMaxMeshAxes) return order;
    const int axis = static_cast<int>(numbers[0]);
    if (!(axes - order.ToSet()).contains(axis)) return order;
    order.push_back(axis);
    blocks[axis] =
        Blocks::Create(numbers.size() > 2 ? Blocks::kSections : Blocks::kFactor,
                       absl::MakeSpan(numbers).subspan(1))
            .value_or(Blocks());
  }
  return order;
}

}  // namespace

std::string StrategySpace::Id(const Strategy& strategy) const {
  std::string id;
  for (int axis = 0; axis < mesh().num_axes(); ++axis) {
    absl::StrAppend(&id, axis > 0 ? "/" : "",
                    ChoiceName(declaration(), ChoiceOf(strategy, axis)));
  }
  for (int f = 0; f < std::ssize(strategy.orders); ++f) {
    const AxisBlocks blocks = BlocksOf(strategy, f);
    if (strategy.orders[f] == OrderLike(strategy, f, AxisList()) &&
        blocks == AxisBlocks())
      continue;
    absl::StrAppend(&id, ";", declaration().factors[f].name, "=");
    for (const int axis : strategy.orders[f])
      absl::StrAppend(&id, CutText(axis, blocks[axis]), ",");
    id.pop_back();
  }
  return id;
}

absl::StatusOr<Strategy> StrategySpace::Parse(absl::string_view id) const {
  const std::string context =
      absl::StrCat(call_.op->name, ": strategy ", Quoted(id));
  const std::vector<absl::string_view> parts = absl::StrSplit(id, ';');
  const std::vector<absl::string_view> picked = absl::StrSplit(parts[0], '/');
  if (std::ssize(picked) != mesh().num_axes()) {
    return Invalid(context, " has ", picked.size(), " choices, but mesh ",
                   mesh().ToString(), " has ", mesh().num_axes(),
                   " axes; take an id from strategies()");
  }
  std::vector<std::string> names;
  names.reserve(choices().size());
  for (const Choice& choice : choices()) {
    names.push_back(ChoiceName(declaration(), choice));
  }
  Strategy strategy;
  for (size_t axis = 0; axis < picked.size(); ++axis) {
    // Intermediates that a name does not reach are reduced to replicas.
    std::string name(picked[axis]);
    auto found = absl::c_find(names, name);
    for (size_t s = 1; s < declaration().stages.size() && found == names.end();
         ++s)
      found = absl::c_find(names, name += ">R");
    if (found == names.end()) {
      return WithContext(UnknownName("choice", picked[axis], names), context);
    }
    strategy.choices[axis] = found - names.begin();
  }
  SetDefaultOrders(strategy);
  for (size_t i = 1; i < parts.size(); ++i) {
    for (int f = 0; f < std::ssize(strategy.orders); ++f) {
      absl::string_view cuts = parts[i];
      if (!absl::ConsumePrefix(&cuts, declaration().factors[f].name + "="))
        continue;
      strategy.orders[f] = OrderLike(
          strategy, f,
          ParseCuts(cuts, strategy.orders[f].ToSet(), strategy.blocks));
    }
  }
  const std::string full = Id(strategy);
  if (absl::ClippedSubstr(full, full.find(';')) != id.substr(parts[0].size()) ||
      !IsValid(strategy)) {
    return Invalid(context, " does not exist for these shapes on mesh ",
                   mesh().ToString(), "; take an id from strategies()");
  }
  return strategy;
}

}  // namespace shardwise
