#include "shardwise/verify/wiring.h"

#include <map>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/flow.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/rule/gradient.h"

namespace shardwise {
namespace {

// A value goes by the slot in which it first stands.
class Ledger {
 public:
  explicit Ledger(const Plan& plan)
      : plan_(plan),
        program_(plan.source().program()),
        values_(program_.slots.size()),
        makers_(program_.slots.size(), kAbsent) {
    absl::c_iota(values_, 0);
    for (const Step& step : program_.steps) {
      if (step.kind != StepKind::kKernel) {
        values_[step.writes] = values_[step.reads[0]];
        continue;
      }
      const Site& site = program_.sites[step.site];
      sites_[site.name] = makers_[step.writes] = step.site;
      made_[{step.site, site.space->declaration().stages[step.stage].output}] =
          step.writes;
    }
  }

  std::optional<Failure> Audit() {
    for (int site = 0; site < std::ssize(program_.sites); ++site) Enter(site);
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      const std::vector<std::string>& names = plan_.outputs().names;
      const size_t output =
          absl::c_find(names,
                       absl::StrCat(plan_.given().names[i], kGradSuffix)) -
          names.begin();
      if (output < names.size())
        totals_[program_.inputs[i]] = program_.outputs[output];
    }
    for (const auto& [value, total] : totals_) {
      const std::map<int, int> counts = TermsOf(total);
      const auto& owed = owed_[value];
      for (const auto& [reader, share] : owed) {
        const int64_t count = (counts.contains(share) ? counts.at(share) : 0) -
                              absl::c_count(owed, std::pair(reader, share));
        // A reshard node may stop gradients, and leaves no step that says so.
        if (count == 0 || (share == kAbsent && IsCopied(value))) continue;
        const std::string& tensor = program_.slots[value].tensor;
        return Failure{
            .message = absl::StrCat(
                "the gradient of ", Quoted(tensor),
                count < 0 ? " lacks" : " repeats", " the share of ",
                Quoted(program_.sites[reader].name), ", which reads it"),
            .tensor = absl::StrCat(tensor, kGradSuffix)};
      }
    }
    return std::nullopt;
  }

 private:
  bool IsCopied(int value) const {
    return absl::c_any_of(program_.facts, [&](const GraphFact& fact) {
      return !fact.copy_of.empty() && values_[fact.slot] == value;
    });
  }

  // kAbsent if no step makes it.
  int ResultOf(int site, int index) const {
    const TensorIds& ids = program_.sites[site].space->declaration().outputs;
    if (index < 0 || index >= std::ssize(ids)) return kAbsent;
    const auto found = made_.find({site, ids[index]});
    return found == made_.end() ? kAbsent : found->second;
  }

  void Enter(int forward) {
    const Site& site = program_.sites[forward];
    const auto backward = sites_.find(site.name + ".backward");
    if (backward == sites_.end()) return;
    const Site& other = program_.sites[backward->second];
    const absl::StatusOr<GradientCall> gradient =
        GradientOf(site.space->whole().call());
    if (!gradient.ok() || gradient->op != other.space->call().op) return;
    for (size_t i = 0; i < site.inputs.size(); ++i) {
      if (site.inputs[i] == kAbsent || gradient->input_grads[i] == kAbsent)
        continue;
      owed_[values_[site.inputs[i]]].emplace_back(
          forward, ResultOf(backward->second, gradient->input_grads[i]));
    }
    for (size_t i = 0;
         i < std::min(gradient->inputs.size(), other.inputs.size()); ++i) {
      const GradientInput& input = gradient->inputs[i];
      if (input.kind == GradientInput::kOutputGrad &&
          other.inputs[i] != kAbsent)
        totals_[ResultOf(forward, input.index)] = other.inputs[i];
    }
  }

  // How often a sum of shares holds each.
  std::map<int, int> TermsOf(int slot) const {
    std::map<int, int> open = {{values_[slot], 1}};
    std::map<int, int> terms;
    while (!open.empty()) {
      const auto [value, count] = *open.rbegin();
      open.erase(value);
      const Site* site =
          makers_[value] == kAbsent ? nullptr : &program_.sites[makers_[value]];
      if (site == nullptr || site->space->call().op->name != kAccumulateOp) {
        terms[value] = count;
        continue;
      }
      for (const int term : site->inputs)
        open[values_[term]] =
            std::min(open[values_[term]] + count, kMaxOperands + 1);
    }
    return terms;
  }

  const Plan& plan_;
  const Program& program_;
  std::vector<int> values_;  // By slot.
  std::vector<int> makers_;
  absl::flat_hash_map<std::string, int> sites_;
  absl::flat_hash_map<std::pair<int, int>, int> made_;  // By site and tensor.
  // By value: its readers with their shares, and the slot of its gradient.
  absl::flat_hash_map<int, std::vector<std::pair<int, int>>> owed_;
  std::map<int, int> totals_;
};

}  // namespace

std::optional<Failure> FindLostShare(const Plan& plan) {
  return Ledger(plan).Audit();
}

}  // namespace shardwise
