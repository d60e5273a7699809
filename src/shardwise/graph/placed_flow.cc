#include "shardwise/graph/placed_flow.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "shardwise/graph/dim_names.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/reasons.h"
#include "shardwise/layout/placements.h"
#include "shardwise/reshard/route.h"

namespace shardwise {
namespace {

class Writer {
 public:
  Writer(const PlacedFlow& placed, GraphPlan::Notes& notes)
      : placed_(placed),
        flow_(placed.flow),
        cost_(placed.cost ? &*placed.cost : nullptr),
        causes_(placed),
        dim_names_(flow_),
        builder_(flow_.mesh, cost_),
        program_(builder_.program()),
        notes_(notes),
        versions_(flow_.tensors.size()),
        needs_(flow_.tensors.size()) {
    for (size_t n = 0; n < flow_.nodes.size(); ++n) {
      for (size_t i = 0; i < flow_.nodes[n].inputs.size(); ++i) {
        const int id = flow_.nodes[n].inputs[i];
        if (!flow_.Reads(flow_.nodes[n], i) ||
            !placed.network.hubs[id].exists())
          continue;
        const Layout need = placed.Taken(n, i);
        if (!absl::c_linear_search(needs_[id], need))
          needs_[id].push_back(need);
      }
    }
  }

  Program Write() && {
    program_.steps.reserve(3 * flow_.nodes.size());
    program_.pipeline = flow_.pipeline;
    for (int id : flow_.inputs) {
      const FlowTensor& tensor = flow_.tensors[id];
      if (!tensor.arrival)
        versions_[id] = {
            builder_.AddInput(tensor.name, AtHome(id), tensor.across)};
    }
    if (placed_.network.copies.empty()) {
      for (size_t n = 0; n < flow_.nodes.size(); ++n) {
        const size_t first = program_.steps.size();
        for (const int id : flow_.nodes[n].inputs) Rest(id);
        flow_.nodes[n].call == kAbsent ? WriteCopy(n) : WriteOp(n);
        MarkPass(first, flow_.nodes[n].is_backward);
      }
    } else {
      WriteEvents();
    }
    for (int id : flow_.outputs) program_.outputs.push_back(versions_[id][0]);
    for (const TensorIds& slots : versions_)
      notes_.rests.push_back(slots.empty() ? kAbsent : slots[0]);
    MarkSettled();
    WriteFacts();
    return std::move(program_);
  }

 private:
  TensorSpec AtHome(int id) const {
    return flow_.TypeOf(id).WithLayout(
        *placed_.LayoutAt(placed_.network.homes[id]));
  }

  // What another stage sends arrives only when it is needed. Its source stands
  // in for the sender's slot until the stages are joined.
  int Rest(int id) {
    if (id == kAbsent) return id;
    const FlowTensor& tensor = flow_.tensors[id];
    if (!tensor.arrival || !versions_[id].empty()) return versions_[id][0];
    const TensorSpec& type = flow_.TypeOf(id);
    const int source = builder_.AddSlot(
        tensor.name,
        {type.shape(), type.dtype(),
         DistAttr(flow_.pipeline.stages[tensor.arrival->from], type.layout())},
        tensor.across);
    versions_[id] = {builder_.Transfer(
        source, AtHome(id),
        absl::StrCat("stage ", flow_.stage, " takes it from stage ",
                     tensor.arrival->from))};
    program_.steps.back().is_once = tensor.arrival->is_once;
    if (tensor.is_settled) settled_.insert(versions_[id][0]);
    return versions_[id][0];
  }

  void MarkPass(size_t first, bool is_backward) {
    for (size_t i = first; i < program_.steps.size(); ++i)
      program_.steps[i].is_backward = is_backward;
  }

  // What follows from sums over the micro-batches alone runs once.
  void MarkSettled() {
    const auto varies = [&](int slot) {
      return slot != kAbsent && program_.slots[slot].across.varies();
    };
    const auto is_settled = [&](int slot) { return settled_.contains(slot); };
    for (Step& step : program_.steps) {
      if (step.kind != StepKind::kAccumulate &&
          (absl::c_none_of(step.reads, is_settled) || varies(step.writes) ||
           absl::c_any_of(step.reads, varies)))
        continue;
      step.is_once = true;
      settled_.insert(step.writes);
    }
  }

  // Adds up the terms in `slot`, if the tensor `id` is to be their sum.
  int Settle(int slot, int id) {
    if (!program_.slots[slot].across.is_partial ||
        flow_.tensors[id].across.is_partial)
      return slot;
    if (const Layout layout = LayoutOf(slot); layout.reduce != Reduce::kSum)
      slot = builder_.Reshard(slot, layout.Only(layout.split_axes()),
                              "micro-batches add up only sums");
    return builder_.Accumulate(slot);
  }

  void WriteFacts() {
    std::vector<int> places(flow_.tensors.size(), kAbsent);
    const auto fact_of = [&](int id) -> GraphFact& {
      if (places[id] != kAbsent) return program_.facts[places[id]];
      const FlowTensor& tensor = flow_.tensors[id];
      places[id] = static_cast<int>(program_.facts.size());
      return program_.facts.emplace_back(
          GraphFact{.tensor = tensor.name,
                    .slot = versions_[id][0],
                    .wants_grad = tensor.wants_grad,
                    .is_annotated = tensor.annotation.has_value()});
    };
    for (size_t i = 0; i < flow_.inputs.size(); ++i) {
      if (flow_.tensors[flow_.inputs[i]].arrival) continue;
      GraphFact& fact = fact_of(flow_.inputs[i]);
      const bool is_own = i < flow_.given.size();
      fact.role = is_own ? flow_.given[i].role : Role::kInput;
      fact.limit = is_own ? flow_.given[i].limit : 0;
    }
    for (const FlowNode& node : flow_.nodes) {
      for (const int id : node.outputs) {
        if (id == kAbsent || flow_.tensors[id].is_regathered) continue;
        if (flow_.tensors[id].annotation) fact_of(id);
        if (node.call != kAbsent) continue;
        const std::string& source = flow_.tensors[node.inputs[0]].name;
        if (source != flow_.tensors[id].name) fact_of(id).copy_of = source;
      }
    }
    for (const int id : flow_.outputs) {
      if (!flow_.tensors[id].is_only_sent) fact_of(id);
    }
  }

  const Layout& LayoutOf(int slot) const {
    return program_.slots[slot].spec.layout();
  }

  double Price(int id, const Layout& from, const Layout& to) const {
    const TensorSpec& type = flow_.TypeOf(id);
    return Router(type.shape(), type.dtype(), flow_.mesh, cost_)
        .Price(from, to);
  }

  // Ties the collectives from step `first` on to their annotations.
  void Blame(size_t first, int id, std::optional<size_t> node, int goal,
             bool asked) {
    for (size_t i = first; i < program_.steps.size(); ++i) {
      Step& step = program_.steps[i];
      if (!Communicates(step.kind)) continue;
      step.reason += causes_.Text(step, id, node, goal);
      if (!asked && !notes_.unasked && step.comm_bytes > 0)
        notes_.unasked = step;
    }
  }

  // The version of `id` from which `layout` is cheapest.
  int Nearest(int id, const Layout& layout) const {
    const auto cost = [&](int slot) {
      return LayoutOf(slot) == layout ? -1 : Price(id, LayoutOf(slot), layout);
    };
    return *absl::c_min_element(
        versions_[id], [&](int a, int b) { return cost(a) < cost(b); });
  }

  // Whether going through the hub is cheaper than serving each reader alone.
  bool HubPays(int id, const Layout& hub) const {
    const Layout& start = LayoutOf(versions_[id][0]);
    double direct = 0;
    double shared = Price(id, start, hub);
    for (const Layout& need : needs_[id]) {
      direct += Price(id, start, need);
      shared += Price(id, hub, need);
    }
    return shared < direct;
  }

  // The slot that holds `id` in `layout`, for `node`. `why` words the reason
  // from the slot that it starts at.
  template <typename Why>
  int Fetch(int id, const Layout& layout, size_t node, Why why) {
    int slot = Nearest(id, layout);
    if (LayoutOf(slot) == layout) return slot;
    const size_t first = program_.steps.size();
    const Layout* hub = placed_.LayoutAt(placed_.network.hubs[id]);
    if (hub != nullptr && *hub != layout &&
        Price(id, LayoutOf(slot), layout) > 0 &&
        LayoutOf(Nearest(id, *hub)) != *hub && HubPays(id, *hub)) {
      versions_[id].push_back(builder_.Reshard(
          Nearest(id, *hub), *hub,
          absl::StrCat("the readers of ", flow_.tensors[id].name,
                       " share it as ", PlacementsText(*hub, flow_.mesh))));
      slot = Nearest(id, layout);
    }
    slot = builder_.Reshard(slot, layout, why(program_.slots[slot]));
    versions_[id].push_back(slot);
    Blame(first, id, node, kAbsent, /*asked=*/false);
    return slot;
  }

  std::string HomeReason(int id, const Layout& home) const {
    const FlowTensor& tensor = flow_.tensors[id];
    const std::string placements = PlacementsText(home, flow_.mesh);
    if (tensor.annotation)
      return absl::StrCat(tensor.name, " is annotated as ", placements);
    if (tensor.like == kAbsent) {
      return absl::StrCat(tensor.name,
                          tensor.is_only_sent ? " leaves its stage as "
                          : absl::c_linear_search(flow_.outputs, id)
                              ? " leaves the plan as "
                          : tensor.is_settled ? " is summed up as "
                                              : " undoes a reshard node, to ",
                          placements);
    }
    return absl::StrCat(tensor.name, " must lie as ",
                        flow_.tensors[tensor.like].name, " does, ", placements);
  }

  void WriteCopy(size_t n) {
    const int id = flow_.nodes[n].outputs[0];
    const Layout home = placed_.Left(n, 0);
    const int source = flow_.nodes[n].inputs[0];
    const size_t first = program_.steps.size();
    const bool anew = flow_.tensors[id].is_regathered;
    const bool sums = flow_.tensors[source].across != flow_.tensors[id].across;
    const int slot = builder_.Reshard(
        Settle(anew ? versions_[source][0] : Nearest(source, home), id), home,
        HomeReason(id, home));
    Blame(first, source, std::nullopt, id, /*asked=*/true);
    if (!anew && !sums && first < program_.steps.size())
      versions_[source].push_back(slot);
    versions_[id] = {slot};
  }

  FactorNames FactorsOf(size_t n) const {
    return [this, n](int factor) {
      return dim_names_.OfFactor(flow_.nodes[n], factor);
    };
  }

  // With its inputs as they rest.
  Site SiteOf(size_t n) {
    const FlowNode& node = flow_.nodes[n];
    Site site{flow_.calls[node.call].space, placed_.StrategyOf(n), node.name,
              node.inputs};
    for (int& id : site.inputs) id = Rest(id);
    return site;
  }

  std::string ReaderReason(size_t n, const Site& site, int tensor,
                           const Slot& arriving) const {
    return absl::StrCat(site.name, ": ",
                        InputReason(site, tensor, arriving, FactorsOf(n)));
  }

  TensorIds WriteCall(size_t n, Site site) {
    const FlowNode& node = flow_.nodes[n];
    const absl::string_view suffix =
        site.is_recomputed ? kRecomputedSuffix : "";
    absl::StrAppend(&site.name, suffix);
    std::vector<std::string> names;
    for (int id : node.outputs)
      names.push_back(
          id == kAbsent ? "" : absl::StrCat(flow_.tensors[id].name, suffix));
    const size_t first = program_.steps.size();
    TensorIds results = builder_.Call(
        std::move(site), names, flow_.calls[node.call].live, FactorsOf(n));
    // Steps between an op's stages belong to the op, and are no reshard.
    Blame(first, kAbsent, n, kAbsent, /*asked=*/true);
    return results;
  }

  int WriteLink(const Network::Event& event, int slot,
                const std::vector<size_t>& nodes) {
    const Network& network = placed_.network;
    const auto& [end, id, is_sum] = network.copies[event.writes[0]];
    const int moved = network.copies[event.reads[0]].tensor;
    const size_t n = nodes[end.variable];
    const bool is_read = end.tensor != kAbsent;
    const Layout layout =
        is_read ? placed_.SpaceOf(n).Used(placed_.StrategyOf(n), end.tensor)
                : *placed_.LayoutAt(end);
    slot = Settle(slot, id);
    if (layout == LayoutOf(slot)) return slot;
    // What it reads may have to arrive first.
    const Site site = is_read ? SiteOf(n) : Site();
    const bool is_once = network.links[event.link].is_once;
    const bool is_home = event.writes[0] == network.rests[id];
    const bool is_saved = placed_.solution.states[end.variable] == kSaved;
    const size_t first = program_.steps.size();
    slot = builder_.Reshard(
        slot, layout,
        is_read ? ReaderReason(n, site, end.tensor, program_.slots[slot])
        : is_home
            ? HomeReason(id, layout)
            : absl::StrCat(flow_.tensors[id].name,
                           is_sum ? " is added up over the micro-batches as "
                           : is_once && !flow_.tensors[id].is_settled
                               ? " is kept for all micro-batches as "
                           : is_saved ? " is kept for the backward pass as "
                                      : " goes to its readers as ",
                           PlacementsText(layout, flow_.mesh)));
    Blame(first, moved, is_read ? std::optional(n) : std::nullopt,
          is_home ? id : kAbsent, /*asked=*/true);
    for (size_t i = first; i < program_.steps.size(); ++i)
      program_.steps[i].is_once = is_once;
    return slot;
  }

  // To the letter, since the planner has counted on each copy's life.
  void WriteEvents() {
    const Network& network = placed_.network;
    std::vector<size_t> nodes(network.variables.size());
    for (size_t n = 0; n < flow_.nodes.size(); ++n) {
      if (network.node_variables[n] != kAbsent)
        nodes[network.node_variables[n]] = n;
    }
    std::vector<int> slots(network.copies.size(), kAbsent);
    for (int e = 0; e < std::ssize(network.events); ++e) {
      const Network::Event& event = network.events[e];
      const bool is_op = event.node != kAbsent;
      const int variable = is_op ? network.node_variables[event.node]
                                 : network.links[event.link].to.variable;
      if (event.if_again && placed_.solution.states[variable] != kAgain)
        continue;
      const size_t first = program_.steps.size();
      for (const int copy : event.reads) {
        if (copy != kAbsent && slots[copy] == kAbsent)
          slots[copy] = Rest(network.copies[copy].tensor);
      }
      TensorIds results = {kAbsent};
      if (is_op) {
        Site site = SiteOf(event.node);
        site.is_recomputed = event.if_again;
        for (size_t i = 0; i < event.reads.size(); ++i) {
          if (event.reads[i] != kAbsent) site.inputs[i] = slots[event.reads[i]];
        }
        results = WriteCall(event.node, std::move(site));
      } else {
        results = {WriteLink(event, slots[event.reads[0]], nodes)};
      }
      for (size_t i = 0; i < results.size(); ++i) {
        const int copy = event.writes[i];
        if (copy == kAbsent) continue;
        slots[copy] = results[i];
        const int id = network.copies[copy].tensor;
        if (copy == network.rests[id] && !event.if_again)
          versions_[id] = {results[i]};
      }
      MarkPass(first, e >= network.turn);
      notes_.events.resize(program_.steps.size(), e);
    }
  }

  void WriteOp(size_t n) {
    const FlowNode& node = flow_.nodes[n];
    Site site = SiteOf(n);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!flow_.Reads(node, i)) continue;
      const auto why = [&](const Slot& arriving) {
        return ReaderReason(n, site, site.space->declaration().inputs[i],
                            arriving);
      };
      site.inputs[i] = Fetch(node.inputs[i], placed_.Taken(n, i), n, why);
    }
    const TensorIds results = WriteCall(n, std::move(site));
    for (size_t i = 0; i < results.size(); ++i) {
      const int id = node.outputs[i];
      if (results[i] == kAbsent) continue;
      versions_[id] = {results[i]};
      if (const Layout* home = placed_.LayoutAt(placed_.network.homes[id])) {
        const size_t first = program_.steps.size();
        versions_[id] = {
            builder_.Reshard(results[i], *home, HomeReason(id, *home))};
        Blame(first, id, std::nullopt, id,
              flow_.tensors[id].annotation.has_value());
      }
    }
  }

  const PlacedFlow& placed_;
  const Flow& flow_;
  const CostModel* cost_;
  const Causes causes_;
  const DimNames dim_names_;
  ProgramBuilder builder_;
  Program& program_;
  GraphPlan::Notes& notes_;
  // By tensor: the slots that hold it, its home first, and the distinct layouts
  // that its readers take.
  std::vector<TensorIds> versions_;
  std::vector<std::vector<Layout>> needs_;
  absl::flat_hash_set<int> settled_;  // Slots.
};

}  // namespace

Layout PlacedFlow::Taken(size_t node, size_t i) const {
  if (flow.nodes[node].call == kAbsent) return Left(node, 0);
  return SpaceOf(node).Used(StrategyOf(node),
                            SpaceOf(node).declaration().inputs[i]);
}

Layout PlacedFlow::Left(size_t node, size_t i) const {
  if (flow.nodes[node].call == kAbsent) {
    return *LayoutAt(network.homes[flow.nodes[node].outputs[0]]);
  }
  return SpaceOf(node).Used(StrategyOf(node),
                            SpaceOf(node).declaration().outputs[i]);
}

Operands GraphPlan::AtHome(const std::vector<int>& ids) const {
  Operands operands;
  for (int id : ids) {
    const FlowTensor& tensor = placed_.flow.tensors[id];
    if (tensor.arrival) continue;
    const bool is_nameless =
        tensor.is_only_sent && &ids == &placed_.flow.outputs;
    operands.names.push_back(is_nameless ? "" : tensor.name);
    operands.specs.emplace_back(placed_.flow.TypeOf(id).WithLayout(
        *placed_.LayoutAt(placed_.network.homes[id])));
  }
  return operands;
}

PlanSource::Summary GraphPlan::MakeSummary() const {
  const Operands inputs = AtHome(placed_.flow.inputs);
  return {.op = std::string(kGraphOp),
          .given = inputs,
          .inputs = inputs,
          .outputs = AtHome(placed_.flow.outputs),
          .cost = placed_.cost};
}

Program GraphPlan::MakeProgram() const {
  return Writer(placed_, notes_).Write();
}

}  // namespace shardwise
