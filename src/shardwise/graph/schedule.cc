#include "shardwise/graph/schedule.h"

#include <set>

#include "shardwise/base/status.h"

namespace shardwise {
namespace {

class Scheduler {
 public:
  Scheduler(const Flow& flow, Network bare, Segments segments, bool regather)
      : flow_(flow),
        network_(std::move(bare)),
        bare_(std::exchange(network_.variables, {})),
        places_(bare_.size(), kAbsent),
        segments_(std::move(segments)),
        regather_(regather),
        ways_(flow.tensors.size()),
        first_runs_(flow.nodes.size()),
        has_run_again_(segments_.states.size()) {
    for (size_t n = 0; n < flow.nodes.size(); ++n) {
      const FlowNode& node = flow.nodes[n];
      if (StatesOf(n) == Only(kAgain))
        forced_[node.segment].push_back(static_cast<int>(n));
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (!flow.Reads(node, i)) continue;
        Way& way = ways_[node.inputs[i]];
        ++way.readers[node.is_backward ? kLate : kEarly];
        if (HasState(StatesOf(n), kAgain)) ++way.readers[kRepeated];
      }
    }
    network_.rests.resize(flow.tensors.size(), kAbsent);
  }

  Network Build() && {
    for (int n = 0; n < std::ssize(flow_.nodes); ++n) {
      if (flow_.nodes[n].is_backward) Remake(flow_.nodes[n]);
      Run(n, flow_.nodes[n].is_backward ? kLate : kEarly);
      if (!flow_.nodes[n].is_backward)
        network_.turn = static_cast<int>(network_.events.size());
    }
    for (const int id : flow_.inputs) Enter(id);
    return std::move(network_);
  }

 private:
  using End = Network::End;
  enum Pass : uint8_t { kEarly, kRepeated, kLate };

  // The copies of a tensor.
  struct Way {
    std::array<int, 3> readers{};  // By pass.
    int start = kAbsent;           // What each micro-batch finds.
    int kept = kAbsent;
    std::array<int, 3> hubs = {kAbsent, kAbsent, kAbsent};
    std::array<bool, 3> is_ready{};
    bool awaits_keeping = false;
  };

  States StatesOf(size_t node) const {
    return node < segments_.states.size() ? segments_.states[node]
                                          : Only(kOnce);
  }
  States StatesOfCopy(int copy) const {
    return network_.variables[network_.copies[copy].end.variable].states;
  }

  int AddVariable(Network::Variable variable, States states) {
    variable.states = states;
    network_.variables.push_back(variable);
    return static_cast<int>(network_.variables.size()) - 1;
  }

  // Variables come in the order of their first use, which suits the solver.
  int Place(int bare, States states) {
    if (places_[bare] == kAbsent)
      places_[bare] = AddVariable(bare_[bare], states);
    return places_[bare];
  }

  int AddCopy(End end, int id) {
    network_.copies.push_back({end, id});
    return static_cast<int>(network_.copies.size()) - 1;
  }

  int AddFreeCopy(int id, States states) {
    return AddCopy({AddVariable({.type = flow_.tensors[id].type,
                                 .offers = network_.tensor_offers[id],
                                 .may_be_partial = true},
                                states)},
                   id);
  }

  int AddHome(int id) {
    End& home = network_.homes[id];
    const int remaker = segments_.remakers[id];
    const States states = remaker == kAbsent ? Only(kOnce) : StatesOf(remaker);
    home = {home.fixed == kAbsent ? Place(home.variable, states)
                                  : AddVariable({.type = flow_.tensors[id].type,
                                                 .forced = home.fixed},
                                                states)};
    return AddCopy(home, id);
  }

  // With `if_again`, only where the target's state is kAgain.
  void Move(int from, int to, bool if_again) {
    const auto [place, added] =
        links_.try_emplace({from, to}, network_.links.size());
    if (added) {
      const auto& [end, id, is_sum] = network_.copies[to];
      const int moved = network_.copies[from].tensor;
      const bool is_home = to == network_.rests[id] && end.tensor == kAbsent;
      const FlowTensor& tensor = flow_.tensors[id];
      network_.links.push_back(
          {.from = network_.copies[from].end,
           .to = end,
           .type = tensor.type,
           .asked = is_home && (tensor.annotation || moved != id),
           .keeps_terms = tensor.keeps_terms,
           .is_weight = network_.is_weight[id],
           .is_once = tensor.is_settled});
    }
    Network::Link& link = network_.links[place->second];
    if (if_again) {
      link.when = Only(kAgain);
      if (StatesOfCopy(from) != Only(kOnce))
        link.needs = Only(kSaved) | Only(kAgain);
    }
    network_.events.push_back({.link = place->second,
                               .if_again = if_again,
                               .reads = {from},
                               .writes = {to}});
  }

  void AddCopiesAfter(int id, bool is_forward, bool is_input) {
    Way& way = ways_[id];
    const auto [early, repeated, late] = way.readers;
    way.start = network_.rests[id];
    const bool is_weight = is_input && network_.is_weight[id];
    if (is_weight && !regather_ && flow_.pipeline.microbatches > 1 &&
        early + late > 0) {
      way.start = AddFreeCopy(id, Only(kOnce));
      Move(network_.rests[id], way.start, /*if_again=*/false);
      network_.links.back().is_once = true;
    }
    way.kept = way.start;
    if (is_forward && repeated + late > 0 && !(is_weight && regather_)) {
      const int remaker = segments_.remakers[id];
      States states = late == 0 ? Only(kOnce) : 0;
      if (remaker != kAbsent) states |= Only(kAgain);
      if (remaker == kAbsent || StatesOf(remaker) != Only(kAgain))
        states |= Only(kSaved);
      way.kept = AddFreeCopy(id, states);
      way.awaits_keeping = true;
    }
    if (early > 1) way.hubs[kEarly] = AddFreeCopy(id, Only(kOnce));
    if (repeated > 0 && repeated + late > 1) {
      way.hubs[kRepeated] =
          AddFreeCopy(id, Only(kOnce) | (late == 0 ? Only(kAgain) : 0));
    }
    if (late > 1) way.hubs[kLate] = AddFreeCopy(id, Only(kOnce));
  }

  void Enter(int id) {
    if (network_.rests[id] != kAbsent) return;
    network_.rests[id] = AddHome(id);
    const FlowTensor& tensor = flow_.tensors[id];
    AddCopiesAfter(
        id,
        tensor.arrival ? !tensor.arrival->is_backward : tensor.like == kAbsent,
        /*is_input=*/true);
  }

  void Keep(int id) {
    if (std::exchange(ways_[id].awaits_keeping, false))
      Move(ways_[id].start, ways_[id].kept, /*if_again=*/false);
  }

  // The copy from which the readers of `pass` start.
  int Source(int id, Pass pass) {
    Enter(id);
    Keep(id);
    Way& way = ways_[id];
    const int from = pass == kLate ? Source(id, kRepeated) : way.kept;
    const int hub = way.hubs[pass];
    if (hub == kAbsent) return from;
    if (!std::exchange(way.is_ready[pass], true))
      Move(from, hub, HasState(StatesOfCopy(hub), kAgain));
    return hub;
  }

  // Takes a result from the copy `made` to where it is kept.
  void Deliver(int id, int made, Pass pass) {
    int& rest = network_.rests[id];
    if (pass == kRepeated) {
      if (segments_.remakers[id] == kAbsent) return;
      if (rest != made) Move(made, rest, /*if_again=*/true);
      if (ways_[id].kept != rest) Move(rest, ways_[id].kept, /*if_again=*/true);
      return;
    }
    rest = network_.homes[id].exists() ? AddHome(id) : made;
    if (rest != made) Move(made, rest, /*if_again=*/false);
    AddCopiesAfter(id, pass == kEarly, /*is_input=*/false);
    Keep(id);
  }

  void Run(int n, Pass pass) {
    const FlowNode& node = flow_.nodes[n];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (flow_.Reads(node, i)) Enter(node.inputs[i]);
    }
    if (node.call == kAbsent) {
      const int id = node.inputs[0];
      int from = Source(id, pass);
      if (flow_.tensors[id].across != flow_.tensors[node.outputs[0]].across) {
        const int sum = AddFreeCopy(id, Only(kOnce));
        network_.copies[sum].is_sum = true;
        Move(std::exchange(from, sum), sum, /*if_again=*/false);
      }
      return Deliver(node.outputs[0], from, pass);
    }
    Network::Event& run = first_runs_[n];
    if (pass != kRepeated) {
      int& variable = network_.node_variables[n];
      variable = Place(variable, StatesOf(n));
      const Declaration& declaration =
          flow_.calls[node.call].space->declaration();
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        run.reads.push_back(
            flow_.Reads(node, i)
                ? AddCopy({variable, declaration.inputs[i]}, node.inputs[i])
                : kAbsent);
      }
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        run.writes.push_back(
            node.outputs[i] != kAbsent
                ? AddCopy({variable, declaration.outputs[i]}, node.outputs[i])
                : kAbsent);
      }
    }
    run.node = n;
    run.if_again = pass == kRepeated;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (run.reads[i] != kAbsent)
        Move(Source(node.inputs[i], pass), run.reads[i], run.if_again);
    }
    network_.events.push_back(run);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (run.writes[i] != kAbsent)
        Deliver(node.outputs[i], run.writes[i], pass);
    }
  }

  // Puts before `reader` all that might have to run again for it.
  void Remake(const FlowNode& reader) {
    std::set<int> due;
    std::vector<const FlowNode*> asking = {&reader};
    const auto call_up = [&](int n) {
      if (has_run_again_[n]) return;
      has_run_again_[n] = true;
      due.insert(n);
      asking.push_back(&flow_.nodes[n]);
    };
    while (!asking.empty()) {
      const FlowNode& node = *asking.back();
      asking.pop_back();
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const int remaker =
            flow_.Reads(node, i) ? segments_.remakers[node.inputs[i]] : kAbsent;
        if (remaker == kAbsent) continue;
        call_up(remaker);
        for (const int n :
             std::exchange(forced_[flow_.nodes[remaker].segment], {}))
          call_up(n);
      }
    }
    for (const int n : due) Run(n, kRepeated);
  }

  const Flow& flow_;
  Network network_;
  const std::vector<Network::Variable> bare_;
  std::vector<int> places_;  // Of those, in the network.
  const Segments segments_;
  const bool regather_;
  std::vector<Way> ways_;                   // By tensor.
  std::vector<Network::Event> first_runs_;  // By node.
  std::vector<bool> has_run_again_;
  absl::flat_hash_map<int, std::vector<int>> forced_;  // Nodes, by segment.
  absl::flat_hash_map<std::pair<int, int>, int> links_;
};

}  // namespace

absl::StatusOr<Network> Schedule(const Flow& flow,
                                 const PropagateOptions& options,
                                 bool forces_recomputation) {
  Network bare(flow, /*linked=*/false);
  SW_RETURN_IF_ERROR(bare.Constrain(flow, options));
  return Scheduler(flow, std::move(bare), Segments(flow, forces_recomputation),
                   options.regather)
      .Build();
}

}  // namespace shardwise
