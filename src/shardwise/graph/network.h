// What the planner may choose in a flow, and which reshards join the choices.
//
// Each op chooses a strategy. A tensor passes through up to two layouts of its
// own on the way from its maker to its readers:
//
//   maker -> home -> hub -> each reader
//
// It has a home if it is annotated, or enters or leaves the plan. It has a hub
// if several ops read it, so that a reshard which they share is paid for once.
#ifndef SHARDWISE_GRAPH_NETWORK_H_
#define SHARDWISE_GRAPH_NETWORK_H_

#include <vector>

#include "shardwise/graph/flow.h"
#include "shardwise/solve/problem.h"

namespace shardwise {

// What becomes of an op or of a copy of a tensor after the forward pass.
enum State : uint8_t { kOnce, kSaved, kAgain };

constexpr States Only(State state) { return 1 << state; }

struct Network {
  // The choice of a strategy or of a layout.
  struct Variable {
    int call = kAbsent;  // For a strategy.
    // For a heavy op, by mesh axis: the factors that annotations bring it to.
    // If there are any, the op may not repeat its work along that axis.
    std::array<FactorSet, kMaxMeshAxes> brought{};
    TensorSet
        unbounded;   // The op's tensors that finite inputs can make infinite.
    int type = 0;    // For a layout.
    int offers = 0;  // An index into Network::offers.
    bool may_be_partial = false;
    bool arrives = false;  // From another stage, for the price of its shard.
    int forced = kAbsent;  // An index into `forced`, or into `fixed_layouts`.
    States states = Only(kOnce);
  };

  // One end of a reshard: a tensor of an op, a chosen layout or a fixed one.
  struct End {
    int variable = kAbsent;
    int tensor = kAbsent;  // In the op's declaration.
    int fixed = kAbsent;   // An index into `fixed_layouts`.

    bool exists() const { return variable != kAbsent || fixed != kAbsent; }
  };

  struct Link {
    End from;
    End to;
    int type = 0;              // In the flow.
    bool asked = false;        // It leads to an annotation.
    bool keeps_terms = false;  // As in FlowTensor.
    bool is_weight = false;    // Or a buffer, or a form of those alone.
    bool may_stir = false;     // `stationary` does not bind it.
    bool is_once = false;      // And not for each of several micro-batches.
    // It is taken once more in these states of `to`, with `from` in those.
    States when = 0;
    States needs = kAnyState;
  };

  // A tensor at one end of a link.
  struct Copy {
    End end;
    int tensor;
    bool is_sum = false;  // The micro-batches add their terms to it.
  };

  // A link is taken, or an op runs.
  struct Event {
    int link = kAbsent;
    int node = kAbsent;
    bool if_again = false;  // Only if the op, or the link's target, is kAgain.
    TensorIds reads;        // Copies.
    TensorIds writes;
  };

  // Unless it is `linked`, it has no hubs and no links yet.
  explicit Network(const Flow& flow, bool linked = true);
  // Takes in the strictness, stationary axes and strategies of `options`.
  absl::Status Constrain(const Flow& flow, const PropagateOptions& options);

  // How many of those a reshard along `link` goes against, or of the dtype in
  // which it must be reduced.
  int Breaches(const Flow& flow, const Link& link, const Layout& from,
               const Layout& to) const;
  // Equal for links of one type that have the same breaches. 0 for none.
  int RulesOf(const Link& link) const;

  std::vector<Variable> variables;
  std::vector<Offers> offers = {{}};
  std::vector<Layout> fixed_layouts;
  std::vector<int> fixed_types;  // For each, that of a tensor which it fits.
  std::vector<Link> links;
  std::vector<int> node_variables;  // By node, with kAbsent for a copy.
  std::vector<End> homes;           // By tensor, where they exist.
  std::vector<End> hubs;
  AxisSet annotated_axes;
  std::vector<Strategy> forced;
  AxisSet stationary_weights;
  AxisSet stationary_activations;
  bool is_strict = false;
  // By tensor.
  std::vector<bool> is_weight;  // As in Link.
  std::vector<int> tensor_offers;

  // Those of a schedule, if it has one.
  std::vector<Copy> copies;
  std::vector<Event> events;
  int turn = 0;            // The backward pass's first event, or their number.
  std::vector<int> rests;  // By tensor: its home's copy, or else its maker's.
};

struct Solution {
  // For each variable, an index into the list for its kind.
  std::vector<int> values;
  std::vector<int> states;  // With a schedule.
  std::vector<Strategy> strategies;
  std::vector<Layout> layouts;
};

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_NETWORK_H_
