#include "shardwise/graph/network.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "shardwise/graph/blocks.h"
#include "shardwise/reshard/route.h"

namespace shardwise {
namespace {

// For each dim of a tensor, the mesh axes that annotations upstream put on it.
using Reach = std::array<AxisSet, kMaxDims>;

// Carries the reach of `node`'s inputs to its outputs. Returns, for each axis,
// the factors that it reaches and can split.
std::array<FactorSet, kMaxMeshAxes> Spread(const Declaration& declaration,
                                           const FlowNode& node,
                                           std::vector<Reach>& reach) {
  std::array<AxisSet, kMaxFactors> on_factor{};
  std::array<FactorSet, kMaxMeshAxes> reached{};
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i] == kAbsent) continue;
    const Dims& dims = declaration.tensors[declaration.inputs[i]].dims;
    for (size_t d = 0; d < dims.size(); ++d) {
      const int factor = dims[d].label();
      if (factor < 0 || declaration.factors[factor].whole) continue;
      on_factor[factor] |= reach[node.inputs[i]][d];
      for (int axis : on_factor[factor])
        reached[axis] |= FactorSet{1} << factor;
    }
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] == kAbsent) continue;
    const Dims& dims = declaration.tensors[declaration.outputs[i]].dims;
    for (size_t d = 0; d < dims.size(); ++d) {
      for (int factor : dims[d].factors())
        reach[node.outputs[i]][d] |= on_factor[factor];
    }
  }
  return reached;
}

class Builder {
 public:
  Builder(const Flow& flow, Network& network, bool linked)
      : flow_(flow),
        network_(network),
        linked_(linked),
        classes_(flow),
        readers_(flow.tensors.size()),
        is_boundary_(flow.tensors.size()),
        sources_(flow.tensors.size()),
        reach_(flow.tensors.size()),
        unbounded_(flow.tensors.size()) {
    for (const FlowNode& node : flow.nodes) {
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (flow.Reads(node, i)) ++readers_[node.inputs[i]];
      }
    }
    network.is_weight.resize(flow.tensors.size());
    for (size_t i = 0; i < flow.given.size(); ++i)
      network_.is_weight[flow.inputs[i]] = flow.given[i].role != Role::kInput;
    for (const auto* ids : {&flow.inputs, &flow.outputs}) {
      for (int id : *ids) is_boundary_[id] = true;
    }
    for (const Flow::Call& call : flow.calls)
      heavy_.push_back(IsHeavy(call.space->declaration()));
  }

  void Build() {
    network_.homes.resize(flow_.tensors.size());
    network_.hubs.resize(flow_.tensors.size());
    network_.links.reserve(3 * flow_.tensors.size());
    for (int id : flow_.inputs) Deliver(id, {});
    for (const FlowNode& node : flow_.nodes) {
      MarkWeights(node);
      if (node.call == kAbsent) {
        network_.node_variables.push_back(kAbsent);
        reach_[node.outputs[0]] = reach_[node.inputs[0]];
        unbounded_[node.outputs[0]] = unbounded_[node.inputs[0]];
        AddCopy(node.inputs[0], node.outputs[0]);
      } else {
        AddOp(node);
      }
    }
    for (int id = 0; !linked_ && id < std::ssize(flow_.tensors); ++id)
      network_.tensor_offers.push_back(Intern(classes_.OfTensor(id)));
  }

 private:
  using End = Network::End;

  void MarkWeights(const FlowNode& node) {
    const auto is_weight = [&](int id) {
      return id == kAbsent || network_.is_weight[id];
    };
    const bool all = absl::c_all_of(node.inputs, is_weight);
    for (const int id : node.outputs) {
      if (id == kAbsent) continue;
      const int like = flow_.tensors[id].like;
      network_.is_weight[id] =
          all || (like != kAbsent && network_.is_weight[like]);
    }
  }

  int AddVariable(const Network::Variable& variable) {
    network_.variables.push_back(variable);
    return static_cast<int>(network_.variables.size()) - 1;
  }

  int Intern(Offers offers) {
    const auto found = absl::c_find(network_.offers, offers);
    const int index = static_cast<int>(found - network_.offers.begin());
    if (found == network_.offers.end())
      network_.offers.push_back(std::move(offers));
    return index;
  }

  int AddLayout(int id, bool may_be_partial) {
    return AddVariable({.type = flow_.tensors[id].type,
                        .offers = Intern(classes_.OfTensor(id)),
                        .may_be_partial = may_be_partial,
                        .arrives = flow_.tensors[id].arrival.has_value()});
  }

  End Fixed(const Layout& layout, int type) {
    const auto [entry, added] =
        fixed_ids_.try_emplace({layout, layout.IsPlain() ? kAbsent : type},
                               network_.fixed_layouts.size());
    if (added) {
      network_.fixed_layouts.push_back(layout);
      network_.fixed_types.push_back(type);
    }
    network_.annotated_axes |= layout.used_axes();
    return {.fixed = entry->second};
  }

  End Home(int id) {
    End& home = network_.homes[id];
    const FlowTensor& tensor = flow_.tensors[id];
    if (home.exists()) return home;
    if (tensor.annotation) {
      home = Fixed(*tensor.annotation, tensor.type);
    } else if (tensor.like != kAbsent) {
      home = Home(tensor.like);
      if (home.fixed != kAbsent) {
        const Layout& model = network_.fixed_layouts[home.fixed];
        home = Fixed(model.Only(model.split_axes()), tensor.type);
      }
    } else if (is_boundary_[id]) {
      home.variable = AddLayout(id, /*may_be_partial=*/false);
    }
    return home;
  }

  void Link(End from, End to, int id, bool asked) {
    const FlowTensor& tensor = flow_.tensors[id];
    if (linked_ && from.exists())
      network_.links.push_back({from, to, tensor.type, asked,
                                tensor.keeps_terms, network_.is_weight[id],
                                /*may_stir=*/false, tensor.is_settled});
  }

  // Takes tensor `id` from its maker to where its readers start from.
  void Deliver(int id, End from, bool is_copy = false) {
    const FlowTensor& tensor = flow_.tensors[id];
    if (const End home = Home(id); home.exists()) {
      Link(from, home, id, tensor.annotation || is_copy);
      from = home;
    }
    for (int d = 0; from.fixed != kAbsent && d < kMaxDims; ++d) {
      reach_[id][d] = network_.fixed_layouts[from.fixed].dims[d].ToSet();
    }
    if (linked_ && readers_[id] > 1) {
      End& hub = network_.hubs[id];
      hub.variable = AddLayout(id, /*may_be_partial=*/true);
      Link(std::exchange(from, hub), hub, id, /*asked=*/false);
    }
    sources_[id] = from;
  }

  void AddCopy(int source, int id) {
    if (!Home(id).exists()) {
      network_.homes[id].variable = AddLayout(id, /*may_be_partial=*/true);
    }
    const End home = network_.homes[source];
    const bool anew = flow_.tensors[id].is_regathered && home.exists();
    Deliver(id, anew ? home : sources_[source], /*is_copy=*/true);
  }

  // Follows what may be infinite through the stages of `node`.
  TensorSet Unbounded(const Declaration& declaration, const FlowNode& node) {
    TensorSet set;
    const auto bit = [&](int id) { return set[id % set.size()]; };
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] != kAbsent && unbounded_[node.inputs[i]])
        bit(declaration.inputs[i]) = true;
    }
    const auto is_unbounded = [&](int id) { return id != kAbsent && bit(id); };
    for (const Stage& stage : declaration.stages) {
      if (IsFloat(declaration.tensors[stage.output].dtype) &&
          (stage.diverges || absl::c_any_of(stage.inputs, is_unbounded))) {
        bit(stage.output) = true;
      }
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kAbsent)
        unbounded_[node.outputs[i]] = is_unbounded(declaration.outputs[i]);
    }
    return set;
  }

  // With bytes as the only measure, the best plan for data parallelism would
  // gather the batch and compute everything everywhere, so that no gradient
  // needs reducing. So an axis that reaches a heavy op has to split it.
  void AddOp(const FlowNode& node) {
    const Declaration& declaration =
        flow_.calls[node.call].space->declaration();
    auto reached = Spread(declaration, node, reach_);
    if (!heavy_[node.call]) reached = {};
    const int variable = AddVariable(
        {.call = node.call,
         .brought = reached,
         .unbounded = Unbounded(declaration, node),
         .offers = Intern(classes_.OfNode(network_.node_variables.size()))});
    network_.node_variables.push_back(variable);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      if (flow_.Reads(node, i))
        Link(sources_[id], {variable, declaration.inputs[i]}, id, false);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kAbsent)
        Deliver(node.outputs[i], {variable, declaration.outputs[i]});
    }
  }

  const Flow& flow_;
  Network& network_;
  const bool linked_;
  BlockClasses classes_;
  std::vector<bool> heavy_;  // By call.
  // By tensor.
  std::vector<int> readers_;
  std::vector<bool> is_boundary_;
  std::vector<End> sources_;
  std::vector<Reach> reach_;
  std::vector<bool> unbounded_;
  absl::flat_hash_map<std::pair<Layout, int>, int> fixed_ids_;
};

}  // namespace

Network::Network(const Flow& flow, bool linked) {
  Builder(flow, *this, linked).Build();
}

int Network::RulesOf(const Link& link) const {
  const bool has_options =
      is_strict || !(stationary_weights | stationary_activations).empty();
  return (link.keeps_terms ? 1 : 0) +
         (has_options ? 2 + (link.asked ? 4 : 0) + (link.is_weight ? 8 : 0) +
                            (link.may_stir ? 16 : 0)
                      : 0);
}

int Network::Breaches(const Flow& flow, const Link& link, const Layout& from,
                      const Layout& to) const {
  const TensorSpec& type = flow.types[link.type];
  const bool unasked =
      is_strict && !link.asked &&
      Router(type.shape(), type.dtype(), flow.mesh, nullptr).Price(from, to) >
          0;
  const bool early =
      link.keeps_terms && flow.mesh.Count(from.ReducedFor(to)) > 1;
  // It undoes a split that is to be stationary, or brings a weight's gradient
  // to such a split from elsewhere.
  bool stirs = false;
  const AxisSet axes =
      link.is_weight ? stationary_weights : stationary_activations;
  if (!axes.empty() && !link.may_stir && (!link.asked || link.is_weight)) {
    const AxisSet split =
        link.asked ? to.split_axes() & from.used_axes() : from.split_axes();
    for (const int axis : axes & split & flow.mesh.wide_axes())
      stirs |= to.DimOf(axis) != from.DimOf(axis);
  }
  return (unasked ? 1 : 0) + (early ? 1 : 0) + (stirs ? 1 : 0);
}

absl::Status Network::Constrain(const Flow& flow,
                                const PropagateOptions& options) {
  is_strict = options.strict;
  for (const auto& [name, kind] : options.stationary) {
    int axis = 0;
    if (!absl::SimpleAtoi(name, &axis) || axis < 0 ||
        axis >= flow.mesh.num_axes()) {
      const absl::StatusOr<int> named = flow.mesh.AxisNamed(name);
      SW_RETURN_IF_ERROR(WithContext(named.status(), "stationary"));
      axis = *named;
    }
    if (kind != "weights" && kind != "activations") {
      return WithContext(
          UnknownName("kind of tensor", kind, {"weights", "activations"}),
          "stationary");
    }
    (kind == "weights" ? stationary_weights : stationary_activations)
        .insert(axis);
  }
  if (options.strategies.empty()) return absl::OkStatus();
  absl::flat_hash_map<absl::string_view, size_t> places;
  std::vector<std::string> names;
  for (size_t n = 0; n < flow.nodes.size(); ++n) {
    if (flow.nodes[n].call == kAbsent) continue;
    places[flow.nodes[n].name] = n;
    names.push_back(flow.nodes[n].name);
  }
  for (const auto& [name, id] : options.strategies) {
    const auto place = places.find(name);
    if (place == places.end())
      return WithContext(UnknownName("node", name, names), "strategies");
    Variable& variable = variables[node_variables[place->second]];
    const StrategySpace& space = *flow.calls[variable.call].space;
    const absl::StatusOr<Strategy> strategy = space.Parse(id);
    SW_RETURN_IF_ERROR(WithContext(strategy.status(), "node " + Quoted(name)));
    variable.forced = static_cast<int>(forced.size());
    forced.push_back(*strategy);
    for (int axis = 0; axis < flow.mesh.num_axes(); ++axis) {
      if (!space.ChoiceOf(*strategy, axis).replicates())
        annotated_axes.insert(axis);
    }
  }
  return absl::OkStatus();
}

}  // namespace shardwise
