// From the programs of a pipeline's stages to one.
#include "shardwise/graph/stages.h"
#include "shardwise/infer/infer.h"

namespace shardwise {
namespace {

class Joiner {
 public:
  Joiner(const Flow& whole,
         const std::vector<std::shared_ptr<const GraphPlan>>& stages,
         const CostModel* cost)
      : whole_(whole), cost_(cost), rests_(whole.tensors.size()) {
    std::vector<int> sources(whole.tensors.size(), kAbsent);
    for (const FlowNode& node : whole.nodes) {
      if (whole.Crosses(node)) sources[node.outputs[0]] = node.inputs[0];
    }
    for (const std::shared_ptr<const GraphPlan>& stage : stages) {
      const Program& own = stage->program();
      Part& part =
          parts_.emplace_back(Part{own, std::vector(own.slots.size(), kAbsent),
                                   std::vector(own.sites.size(), kAbsent)});
      for (int id = 0; const FlowTensor& tensor : stage->flow().tensors) {
        const int slot = rests_[tensor.origin] = stage->notes().rests[id++];
        if (tensor.arrival) part.sources[slot] = sources[tensor.origin];
      }
    }
    program_.mesh = parts_[0].program.mesh;
    program_.pipeline = whole.pipeline;
    if (stages.size() == 1) program_.pipeline.stages.clear();
  }

  Program Run() && {
    for (const int id : whole_.inputs) {
      program_.inputs.push_back(
          AddSlot(parts_[whole_.tensors[id].stage], rests_[id]));
    }
    for (const bool is_backward : {false, true}) {
      for (size_t known = -1; std::exchange(known, program_.steps.size()) !=
                              program_.steps.size();) {
        for (Part& part : parts_) Advance(part, is_backward);
      }
    }
    for (const int id : whole_.outputs) program_.outputs.push_back(RestOf(id));
    for (const Part& part : parts_) {
      for (const GraphFact& fact : part.program.facts)
        program_.facts.emplace_back(fact).slot = part.slots[fact.slot];
    }
    return std::move(program_);
  }

 private:
  struct Part {
    const Program& program;
    std::vector<int> slots;  // Their numbers in the whole, once they are there.
    std::vector<int> sites;
    // By the slot in which a tensor arrives: the one of the flow that is sent.
    absl::flat_hash_map<int, int> sources;
    size_t next = 0;
  };

  int RestOf(int id) const {
    return parts_[whole_.tensors[id].stage].slots[rests_[id]];
  }

  int AddSlot(Part& part, int slot) {
    program_.slots.push_back(part.program.slots[slot]);
    return part.slots[slot] = static_cast<int>(program_.slots.size()) - 1;
  }

  // Until it waits for another stage.
  void Advance(Part& part, bool is_backward) {
    const auto renumber = [&](TensorIds& slots) {
      for (int& slot : slots) slot = slot == kAbsent ? slot : part.slots[slot];
    };
    for (; part.next < part.program.steps.size(); ++part.next) {
      if (part.program.steps[part.next].is_backward && !is_backward) return;
      Step step = part.program.steps[part.next];
      renumber(step.reads);
      if (step.kind == StepKind::kTransfer) {
        step.reads = {RestOf(part.sources.at(step.writes))};
        if (step.reads[0] == kAbsent) return;
        step.source = program_.slots[step.reads[0]].spec;
        step.comm_bytes = BytesOf(step, program_);
      }
      if (step.kind != StepKind::kKernel)
        step.comm_seconds = SecondsOf(step, program_, cost_);
      if (step.site >= 0 && part.sites[step.site] == kAbsent) {
        part.sites[step.site] = static_cast<int>(program_.sites.size());
        renumber(
            program_.sites.emplace_back(part.program.sites[step.site]).inputs);
      }
      if (step.site >= 0) step.site = part.sites[step.site];
      step.writes = AddSlot(part, step.writes);
      program_.steps.push_back(std::move(step));
    }
  }

  const Flow& whole_;
  const CostModel* cost_;
  std::vector<int> rests_;  // By tensor: a slot of its own stage.
  std::vector<Part> parts_;
  Program program_;
};

}  // namespace

Plan Join(const Flow& whole,
          const std::vector<std::shared_ptr<const GraphPlan>>& stages,
          PlanSource::Summary summary) {
  Program program =
      Joiner(whole, stages, summary.cost ? &*summary.cost : nullptr).Run();
  const auto operands = [&](const std::vector<int>& ids,
                            const std::vector<int>& slots) {
    Operands found;
    for (size_t i = 0; i < ids.size(); ++i) {
      found.names.push_back(whole.tensors[ids[i]].name);
      found.specs.emplace_back(program.BatchSpec(slots[i]));
    }
    return found;
  };
  summary.op = std::string(kGraphOp);
  summary.inputs = summary.given = operands(whole.inputs, program.inputs);
  summary.outputs = operands(whole.outputs, program.outputs);
  return MakePlan(std::move(summary), std::move(program));
}

}  // namespace shardwise
