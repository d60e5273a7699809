#include "shardwise/planner/traffic.h"

#include "absl/algorithm/container.h"
#include "shardwise/infer/plan_source.h"

namespace shardwise {
namespace {

// The values of a flow or of a program, whatever their layouts.
class Wiring {
 public:
  struct Op {
    TensorIds inputs;
    TensorIds outputs;
    bool is_heavy;
  };

  explicit Wiring(size_t count)
      : roots(count),
        elements(count),
        is_of_weights(count),
        is_constant(count),
        fates_(count) {
    absl::c_iota(roots, 0);
  }

  void Leave(int value, bool is_gradient) {
    Meet(roots[value], is_gradient ? kToGradient : kElsewhere);
  }

  // A value is on its way to a gradient if all that follows is no product and
  // no reduction, such as a cast or a sum of shares.
  void Trace() {
    for (const Op& op : ops) {
      const bool all = absl::c_all_of(
          op.inputs, [&](int value) { return is_of_weights[value]; });
      const bool constant = absl::c_all_of(
          op.inputs, [&](int value) { return is_constant[value]; });
      for (const int value : op.outputs) {
        is_of_weights[value] = all;
        is_constant[value] = constant;
      }
    }
    for (auto op = ops.rbegin(); op != ops.rend(); ++op) {
      for (const int input : op->inputs) {
        const auto passes = [&](int output) {
          return fates_[output] == kUnused ||
                 (fates_[output] == kToGradient &&
                  elements[input] <= elements[output]);
        };
        const auto is_used = [&](int output) {
          return fates_[output] != kUnused;
        };
        Meet(input, !op->is_heavy && absl::c_all_of(op->outputs, passes) &&
                            absl::c_any_of(op->outputs, is_used)
                        ? kToGradient
                        : kElsewhere);
      }
    }
  }

  bool Hides(int value) const {
    return is_of_weights[roots[value]] || fates_[roots[value]] == kToGradient;
  }

  std::vector<int> roots;  // What each is a copy of.
  std::vector<int64_t> elements;
  std::vector<bool> is_of_weights;  // Or of constants.
  std::vector<bool> is_constant;
  std::vector<Op> ops;  // On roots.

 private:
  enum Fate : uint8_t { kUnused, kToGradient, kElsewhere };
  void Meet(int value, Fate fate) {
    fates_[value] = std::max(fates_[value], fate);
  }
  std::vector<Fate> fates_;
};

}  // namespace

Holdings::Holdings(const Plan& plan) {
  const Program& program = plan.source().program();
  Wiring wiring(program.slots.size());
  absl::flat_hash_map<std::string, int> gradients;
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (program.outputs[i] != kAbsent)
      gradients[plan.outputs().names[i]] = program.outputs[i];
  }
  absl::flat_hash_map<int, Role> roles;
  for (const GraphFact& fact : program.facts) {
    if (fact.role) roles[fact.slot] = *fact.role;
  }
  absl::flat_hash_map<Mesh, int> numbers;
  for (const Mesh& mesh : program.Stages())
    numbers.emplace(mesh, numbers.size());
  for (const Slot& slot : program.slots)
    stages.push_back(numbers[slot.spec.mesh()]);
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const int slot = program.inputs[i];
    if (slot == kAbsent) continue;
    const std::string& name = plan.given().names[i];
    const std::string gradient = absl::StrCat(name, kGradSuffix);
    // A plan of format version 1 has no roles.
    if (roles.contains(slot) ? roles[slot] == Role::kInput
                             : !gradients.contains(gradient))
      continue;
    const auto found = gradients.extract(gradient);
    weights.push_back({slot, found ? found.mapped() : kAbsent});
    wiring.is_of_weights[slot] = true;
  }
  // By step: whether it belongs to an op, and so always holds that up.
  std::vector<bool> is_inner(program.steps.size());
  std::optional<Layout> settled;
  int site = kAbsent;
  size_t first_of_site = 0;
  std::vector<size_t> makers(program.slots.size());
  for (size_t s = 0; s < program.steps.size(); ++s) {
    const Step& step = program.steps[s];
    makers[step.writes] = s + 1;
    if (step.kind != StepKind::kKernel) {
      wiring.roots[step.writes] = wiring.roots[step.reads[0]];
      is_inner[s] = settled || step.kind == StepKind::kDispatch ||
                    step.target.layout().HasWindows();
    } else {
      const Site& own = program.sites[step.site];
      const Declaration& declaration = own.space->declaration();
      if (std::exchange(site, step.site) != step.site) {
        wiring.ops.push_back({.is_heavy = IsHeavy(declaration)});
        first_of_site = s;
      }
      for (const int slot : step.reads) {
        if (slot != kAbsent && makers[wiring.roots[slot]] <= first_of_site)
          wiring.ops.back().inputs.push_back(wiring.roots[slot]);
      }
      wiring.ops.back().outputs.push_back(step.writes);
      settled =
          own.space->Used(own.strategy, declaration.stages[step.stage].output);
    }
    if (settled == step.target.layout()) settled.reset();
  }
  for (size_t slot = 0; slot < program.slots.size(); ++slot)
    wiring.elements[slot] = NumElements(program.slots[slot].spec.shape());
  for (const auto& [name, slot] : gradients) wiring.Leave(slot, false);
  for (const Weight& weight : weights) {
    if (weight.gradient != kAbsent) wiring.Leave(weight.gradient, true);
  }
  wiring.Trace();
  for (const int root : wiring.roots)
    is_of_weights.push_back(wiring.is_of_weights[root] &&
                            !wiring.is_constant[root]);
  for (size_t s = 0; s < program.steps.size(); ++s)
    hides.push_back(!is_inner[s] && wiring.Hides(program.steps[s].writes));
}

std::vector<bool> HiddenTensors(const Flow& flow) {
  Wiring wiring(flow.tensors.size());
  for (size_t i = 0; i < flow.given.size(); ++i)
    wiring.is_of_weights[flow.inputs[i]] = flow.given[i].role != Role::kInput;
  for (const FlowNode& node : flow.nodes) {
    if (node.call == kAbsent) {
      wiring.roots[node.outputs[0]] = wiring.roots[node.inputs[0]];
      continue;
    }
    Wiring::Op op{.is_heavy =
                      IsHeavy(flow.calls[node.call].space->declaration())};
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (flow.Reads(node, i))
        op.inputs.push_back(wiring.roots[node.inputs[i]]);
    }
    for (const int id : node.outputs) {
      if (id != kAbsent) op.outputs.push_back(id);
    }
    wiring.ops.push_back(std::move(op));
  }
  for (int id = 0; id < std::ssize(flow.tensors); ++id)
    wiring.elements[id] = NumElements(flow.TypeOf(id).shape());
  for (const int id : flow.outputs) {
    const int like = flow.tensors[id].like;
    wiring.Leave(id, like != kAbsent && wiring.is_of_weights[like]);
  }
  wiring.Trace();
  std::vector<bool> hidden;
  hidden.reserve(flow.tensors.size());
  for (int id = 0; id < std::ssize(flow.tensors); ++id)
    hidden.push_back(wiring.Hides(id));
  return hidden;
}

}  // namespace shardwise
