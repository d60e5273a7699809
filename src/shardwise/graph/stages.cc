#include "shardwise/graph/stages.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "shardwise/base/arithmetic.h"

namespace shardwise {
namespace {

bool IsPinned(const FlowTensor& tensor) {
  return tensor.annotation || tensor.grad_annotation;
}

// Adds `nodes` to the flow's. Without `pins`, an annotation holds on whichever
// stage its tensor is. Inputs that are `sited` stay where they are.
void Connect(Flow& flow, std::vector<FlowNode> nodes,
             const std::vector<int>& of_node, bool pins,
             const std::vector<bool>& sited = {}) {
  const auto is_pinned = [&](int id) {
    return pins && IsPinned(flow.tensors[id]);
  };
  for (size_t n = nodes.size(); n-- > 0;) {
    for (const int id : nodes[n].inputs) {
      if (id != kAbsent && !is_pinned(id) && (sited.empty() || !sited[id]))
        flow.tensors[id].stage = of_node[n];
    }
  }
  absl::flat_hash_map<std::pair<int, int>, int> copies;
  const auto bring = [&](int id, int stage) {
    if (id == kAbsent || flow.tensors[id].stage == stage) return id;
    const auto [copy, added] = copies.try_emplace({id, stage});
    flow.stage = stage;
    if (added) copy->second = flow.AddCopy(id, flow.tensors[id].name);
    return copy->second;
  };
  for (size_t n = 0; n < nodes.size(); ++n) {
    FlowNode& node = nodes[n];
    for (int& id : node.inputs) id = bring(id, of_node[n]);
    const TensorIds results = node.outputs;
    flow.stage = of_node[n];
    for (int& id : node.outputs) {
      if (id == kAbsent) continue;
      if (is_pinned(id) && flow.tensors[id].stage != flow.stage)
        id = flow.AddTensor(flow.tensors[id].name, flow.tensors[id].type);
      flow.tensors[id].stage = flow.stage;
    }
    flow.nodes.push_back(node);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i] == node.outputs[i]) continue;
      const FlowTensor pinned = flow.tensors[results[i]];
      const int arrived = bring(node.outputs[i], pinned.stage);
      flow.nodes.push_back({kAbsent, pinned.name, {arrived}, {results[i]}});
    }
  }
}

// Works out where each op runs.
class Siting {
 public:
  explicit Siting(const Flow& flow)
      : flow_(flow),
        spots_(flow.tensors.size()),
        is_claimed_(flow.tensors.size()),
        of_node_(flow.nodes.size(), kAbsent) {
    for (size_t i = 0; i < flow.given.size(); ++i) {
      const int id = flow.inputs[i];
      Spot& spot = spots_[id];
      spot.is_fed = flow.given[i].role == Role::kInput;
      spot.is_learned = flow.given[i].role == Role::kWeight;
      if (!IsPinned(flow.tensors[id])) continue;
      if (spot.is_learned) spot.weight = id;
      if (spot.is_fed) spot.stage = flow.tensors[id].stage;
    }
    for (size_t n = 0; n < flow.nodes.size(); ++n) Follow(n);
    // The others run where their results are first read.
    std::vector<int> wanted(flow.tensors.size(), kAbsent);
    for (size_t n = flow.nodes.size(); n-- > 0;) {
      for (const int id : flow.nodes[n].outputs) {
        if (id != kAbsent && of_node_[n] == kAbsent) of_node_[n] = wanted[id];
      }
      if (of_node_[n] == kAbsent) of_node_[n] = 0;
      for (const int id : flow.nodes[n].inputs) {
        if (id != kAbsent) wanted[id] = of_node_[n];
      }
    }
  }

  std::vector<int>& of_node() { return of_node_; }
  // The stages in the order in which the activations reach them, and how often
  // those pass from one to another.
  const std::vector<int>& order() const { return order_; }
  int runs() const { return runs_; }

 private:
  struct Spot {
    bool is_fed = false;  // It comes from an input of the batch.
    bool is_learned = false;
    int stage = kAbsent;
    int run = 0;
    int weight = kAbsent;  // The annotated one that it is a form of.
  };

  void MoveTo(Spot& spot, int stage) {
    if (spot.stage != stage || spot.run == 0)
      runs_ = std::max(runs_, ++spot.run);
    spot.stage = stage;
    if (!absl::c_linear_search(order_, stage)) order_.push_back(stage);
  }

  void Follow(size_t n) {
    const FlowNode& node = flow_.nodes[n];
    Spot own;
    for (const int id : node.inputs) {
      if (id == kAbsent) continue;
      const Spot& spot = spots_[id];
      own.is_fed |= spot.is_fed;
      own.is_learned |= spot.is_learned;
      if (spot.stage != kAbsent && (own.stage == kAbsent || spot.run > own.run))
        std::tie(own.stage, own.run) = std::tie(spot.stage, spot.run);
      if (own.weight == kAbsent && spot.weight != kAbsent &&
          !is_claimed_[spot.weight])
        own.weight = spot.weight;
    }
    if (own.is_fed && own.weight != kAbsent) {
      is_claimed_[own.weight] = true;
      MoveTo(own, flow_.tensors[std::exchange(own.weight, kAbsent)].stage);
    } else if (own.is_fed && own.is_learned) {
      MoveTo(own, std::max(own.stage, 0));
    }
    of_node_[n] = own.stage;
    for (const int id : node.outputs) {
      if (id == kAbsent) continue;
      const FlowTensor& tensor = flow_.tensors[id];
      spots_[id] = own;
      if (!IsPinned(tensor)) continue;
      if (own.stage == kAbsent || node.call == kAbsent)
        of_node_[n] = tensor.stage;
      if (own.is_fed) {
        MoveTo(spots_[id], tensor.stage);
      } else {
        spots_[id].weight = id;
      }
    }
  }

  const Flow& flow_;
  std::vector<Spot> spots_;  // By tensor.
  std::vector<bool> is_claimed_;
  std::vector<int> of_node_;
  std::vector<int> order_;
  int runs_ = 1;
};

class Extractor {
 public:
  Extractor(const Flow& whole, int stage, const Mesh& mesh)
      : whole_(whole),
        flow_(mesh),
        ids_(whole.tensors.size(), kAbsent),
        calls_(whole.calls.size(), kAbsent) {
    flow_.pipeline = whole.pipeline;
    flow_.stage = stage;
  }

  Flow Run() && {
    std::vector<Role> roles(whole_.tensors.size(), Role::kInput);
    std::vector<bool> is_given(whole_.tensors.size());
    for (size_t i = 0; i < whole_.given.size(); ++i) {
      const int id = whole_.inputs[i];
      is_given[id] = true;
      if (whole_.given[i].role != Role::kInput) roles[id] = Role::kBuffer;
      if (!IsOwn(id)) continue;
      flow_.inputs.push_back(Tensor(id));
      flow_.given.push_back(whole_.given[i]);
    }
    std::vector<int> sent;
    for (const FlowNode& node : whole_.nodes) {
      if (!whole_.Crosses(node)) {
        if (whole_.StageOf(node) == flow_.stage) AddNode(node);
        continue;
      }
      const int source = node.inputs[0];
      const FlowTensor& tensor = whole_.tensors[source];
      if (IsOwn(source)) sent.push_back(Tensor(source));
      if (!IsOwn(node.outputs[0])) continue;
      flow_.inputs.push_back(Tensor(node.outputs[0]));
      flow_.given.push_back({roles[source], {}, 0});
      flow_.tensors[flow_.inputs.back()].arrival = {
          tensor.stage,
          whole_.pipeline.microbatches > 1 &&
              (tensor.is_settled ||
               (is_given[source] && !tensor.across.varies())),
          node.is_backward};
    }
    for (size_t i = whole_.given.size(); i < whole_.inputs.size(); ++i) {
      if (IsOwn(whole_.inputs[i]))
        flow_.inputs.push_back(Tensor(whole_.inputs[i]));
    }
    for (const int id : whole_.outputs) {
      if (IsOwn(id)) flow_.outputs.push_back(Tensor(id));
    }
    for (const int id : sent) {
      flow_.tensors[id].keeps_terms = false;
      if (absl::c_linear_search(flow_.outputs, id)) continue;
      flow_.tensors[id].is_only_sent = true;
      flow_.outputs.push_back(id);
    }
    return std::move(flow_);
  }

 private:
  bool IsOwn(int id) const { return whole_.tensors[id].stage == flow_.stage; }

  int Tensor(int id) {
    if (id == kAbsent) return id;
    if (ids_[id] != kAbsent) return ids_[id];
    FlowTensor tensor = whole_.tensors[id];
    tensor.type =
        flow_.AddType(whole_.TypeOf(id).shape(), whole_.TypeOf(id).dtype());
    tensor.like = Tensor(tensor.like);
    tensor.origin = id;
    flow_.tensors.push_back(std::move(tensor));
    return ids_[id] = static_cast<int>(flow_.tensors.size()) - 1;
  }

  void AddNode(FlowNode node) {
    for (int& id : node.inputs) id = Tensor(id);
    for (int& id : node.outputs) id = Tensor(id);
    if (node.call != kAbsent && calls_[node.call] == kAbsent) {
      calls_[node.call] = static_cast<int>(flow_.calls.size());
      Flow::Call& call = flow_.calls.emplace_back(whole_.calls[node.call]);
      if (call.space->mesh() != flow_.mesh)
        call.space =
            std::make_shared<const StrategySpace>(call.space->On(flow_.mesh));
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] != kAbsent)
          call.output_types[i] = flow_.tensors[node.outputs[i]].type;
      }
    }
    if (node.call != kAbsent) node.call = calls_[node.call];
    flow_.nodes.push_back(std::move(node));
  }

  const Flow& whole_;
  Flow flow_;
  std::vector<int> ids_;  // By the whole's numbers.
  std::vector<int> calls_;
};

}  // namespace

void StageByAnnotations(Flow& flow) {
  if (flow.pipeline.stages.empty()) return;
  DropUnused(flow, /*stages=*/false);
  Siting siting(flow);
  std::vector<int> order = siting.order();
  const auto place = [&](int& stage) {
    if (!absl::c_linear_search(order, stage)) order.push_back(stage);
    stage = static_cast<int>(absl::c_find(order, stage) - order.begin());
  };
  absl::c_for_each(siting.of_node(), place);
  for (FlowTensor& tensor : flow.tensors) {
    if (IsPinned(tensor)) place(tensor.stage);
  }
  const std::vector<Mesh> meshes = std::exchange(flow.pipeline.stages, {});
  for (const int stage : order) flow.pipeline.stages.push_back(meshes[stage]);
  flow.pipeline.chunks = static_cast<int>(
      std::min<int64_t>(CeilDiv(siting.runs(), std::ssize(order)), kMaxStages));
  flow.pins_stages = true;
  Connect(flow, std::exchange(flow.nodes, {}), siting.of_node(), /*pins=*/true);
}

void StageAs(Flow& flow, const std::vector<int>& of_node) {
  Connect(flow, std::exchange(flow.nodes, {}), of_node, /*pins=*/false);
}

void StageUpdates(Flow& flow) {
  if (flow.updates.empty()) return;
  std::vector<bool> sited(flow.tensors.size());
  for (const FlowNode& node : flow.nodes) {
    for (const TensorIds* ids : {&node.inputs, &node.outputs}) {
      for (const int id : *ids) {
        if (id != kAbsent) sited[id] = true;
      }
    }
  }
  std::vector<int> stages(flow.tensors.size(), kAbsent);
  for (const int id : flow.inputs) {
    if (flow.tensors[id].wants_grad) stages[id] = flow.tensors[id].stage;
  }
  for (size_t id = 0; id < stages.size(); ++id) {
    if (flow.tensors[id].like != kAbsent) stages[id] = flow.tensors[id].stage;
  }
  std::vector<int> of_node;
  for (const FlowNode& node : flow.updates) {
    const int* first = absl::c_find_if(node.inputs, [&](int id) {
      return id != kAbsent && stages[id] != kAbsent;
    });
    of_node.push_back(stages[*first]);
    for (const int id : node.outputs) {
      if (id != kAbsent)
        stages[id] = flow.pins_stages && IsPinned(flow.tensors[id])
                         ? flow.tensors[id].stage
                         : of_node.back();
    }
  }
  Connect(flow, std::exchange(flow.updates, {}), of_node, flow.pins_stages,
          sited);
}

Flow FlowOfStage(const Flow& whole, int stage, const Mesh& mesh) {
  return Extractor(whole, stage, mesh).Run();
}

PropagateOptions OptionsOfStage(const Flow& whole, int stage,
                                PropagateOptions options) {
  absl::flat_hash_set<absl::string_view> elsewhere;
  for (const FlowNode& node : whole.nodes) {
    if (!options.strategies.empty() && node.call != kAbsent &&
        whole.StageOf(node) != stage)
      elsewhere.insert(node.name);
  }
  std::erase_if(options.strategies, [&](const auto& entry) {
    return elsewhere.contains(entry.first);
  });
  return options;
}

}  // namespace shardwise
