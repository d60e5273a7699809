#include "shardwise/train/likeness.h"

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/flow.h"
#include "shardwise/infer/plan_source.h"

namespace shardwise {
namespace {

constexpr size_t kMostShown = 200;

// What each name stands for, in words that tell any two things apart.
class Account {
 public:
  void AddInput(const std::string& name, Role role, const TensorSpec& spec,
                bool wants_grad) {
    Add(name,
        wants_grad == (role == Role::kWeight) ? ""
        : wants_grad                          ? "trained "
                                              : "frozen ",
        Name(role), " ", Name(spec.dtype()), ShapeText(spec.shape()));
  }
  void AddCopy(const std::string& name, const std::string& source) {
    if (name != source) sources_[name] = source;
  }
  // A plan may have chosen to reduce a sum in float32.
  void AddCall(const std::string& name, const OpCall& call,
               const std::vector<std::string>& inputs) {
    std::vector<std::string> parts;
    parts.reserve(inputs.size());
    for (const std::string& input : inputs) parts.push_back(Original(input));
    for (const auto& [key, value] :
         WithFloat32Terms(call).value_or(call.attrs)) {
      const auto* words = std::get_if<std::string>(&value);
      parts.push_back(
          absl::StrCat(key, "=", words != nullptr ? *words : AttrText(value)));
    }
    Add(name, call.op->name, "(", absl::StrJoin(parts, ", "), ")");
  }
  void AddOutput(const std::string& name) {
    Add("output " + name, Original(name));
  }

  std::optional<std::string> FirstNotIn(const Account& other,
                                        absl::string_view own,
                                        absl::string_view theirs) const {
    for (const std::string& name : order_) {
      const std::string& text = texts_.at(name);
      const auto found = other.texts_.find(name);
      if (found != other.texts_.end() && found->second == text) continue;
      return absl::StrCat(
          Quoted(name), " is ", Shown(text), " in the ", own, ", but ",
          found == other.texts_.end() ? "missing" : Shown(found->second),
          " in the ", theirs);
    }
    return std::nullopt;
  }

 private:
  static std::string Shown(const std::string& text) {
    return Printable(
        text.size() > kMostShown ? text.substr(0, kMostShown) + "..." : text);
  }
  std::string Original(std::string name) const {
    for (size_t left = sources_.size(); left > 0 && sources_.contains(name);
         --left)
      name = sources_.at(name);
    return name;
  }
  template <typename... Parts>
  void Add(const std::string& name, const Parts&... parts) {
    if (texts_.emplace(name, absl::StrCat(parts...)).second)
      order_.push_back(name);
  }

  std::map<std::string, std::string> sources_;
  std::map<std::string, std::string> texts_;
  std::vector<std::string> order_;
};

Account AccountOf(Flow flow) {
  DropUnused(flow, /*stages=*/false);
  Account account;
  for (size_t i = 0; i < flow.given.size(); ++i) {
    const FlowTensor& input = flow.tensors[flow.inputs[i]];
    account.AddInput(input.name, flow.given[i].role, flow.types[input.type],
                     input.wants_grad);
  }
  for (const FlowNode& node : flow.nodes) {
    std::vector<std::string> inputs;
    for (const int id : node.inputs) {
      if (id != kAbsent) inputs.push_back(flow.tensors[id].name);
    }
    if (node.call == kAbsent) {
      account.AddCopy(flow.tensors[node.outputs[0]].name, inputs[0]);
    } else {
      account.AddCall(node.name, flow.calls[node.call].space->call(), inputs);
    }
  }
  for (const int id : flow.outputs) account.AddOutput(flow.tensors[id].name);
  return account;
}

Account AccountOf(const Plan& plan) {
  const Program& program = plan.source().program();
  Account account;
  for (const GraphFact& fact : program.facts) {
    if (fact.role && !absl::EndsWith(fact.tensor, kGradSuffix))
      account.AddInput(fact.tensor, *fact.role, program.BatchSpec(fact.slot),
                       fact.wants_grad);
    if (!fact.copy_of.empty()) account.AddCopy(fact.tensor, fact.copy_of);
  }
  for (const Step& step : program.steps) {
    if (step.kind != StepKind::kKernel || step.is_backward) continue;
    const Site& site = program.sites[step.site];
    std::vector<std::string> inputs;
    for (const int slot : site.inputs) {
      if (slot != kAbsent) inputs.push_back(program.slots[slot].tensor);
    }
    account.AddCall(site.name, site.space->whole().call(), inputs);
  }
  for (const std::string& name : plan.outputs().names) {
    if (!absl::EndsWith(name, kGradSuffix)) account.AddOutput(name);
  }
  return account;
}

}  // namespace

std::optional<std::string> FindDifference(const Plan& plan,
                                          const Graph& model) {
  const Account planned = AccountOf(plan);
  const Account actual = AccountOf(model.flow());
  const std::optional<std::string> found =
      actual.FirstNotIn(planned, "model", "plan");
  return found ? found : planned.FirstNotIn(actual, "plan", "model");
}

}  // namespace shardwise
