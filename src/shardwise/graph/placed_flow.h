// A flow with all its choices made, and the program that it stands for.
#ifndef SHARDWISE_GRAPH_PLACED_FLOW_H_
#define SHARDWISE_GRAPH_PLACED_FLOW_H_

#include <optional>
#include <string>
#include <vector>

#include "shardwise/graph/network.h"
#include "shardwise/infer/plan_source.h"

namespace shardwise {

struct PlacedFlow {
  Flow flow;
  Network network;
  Solution solution;
  std::optional<CostModel> cost;

  // Null for an end that does not exist. Not for a tensor of an op.
  const Layout* LayoutAt(const Network::End& end) const {
    if (end.fixed != kAbsent) return &network.fixed_layouts[end.fixed];
    return end.exists() ? &solution.layouts[solution.values[end.variable]]
                        : nullptr;
  }
  // For a node that calls an op.
  const StrategySpace& SpaceOf(size_t node) const {
    return *flow.calls[flow.nodes[node].call].space;
  }
  const Strategy& StrategyOf(size_t node) const {
    return solution.strategies[solution.values[network.node_variables[node]]];
  }
  // How a node takes its `i`th input and leaves its `i`th output.
  Layout Taken(size_t node, size_t i) const;
  Layout Left(size_t node, size_t i) const;
};

// Traces layouts back to the annotations that they come from.
class Causes {
 public:
  explicit Causes(const PlacedFlow& placed);

  // "; caused by the annotations of w and out", or that it is the planner's own
  // choice. `step` moves `tensor` on the way to the op at `node`, or without
  // one to the home of `goal`.
  std::string Text(const Step& step, int tensor, std::optional<size_t> node,
                   int goal) const;

 private:
  void Trace(int axis);

  const PlacedFlow& placed_;
  // By axis, then by tensor or node: an annotated tensor, or kAbsent.
  std::vector<std::vector<int>> of_made_;
  std::vector<std::vector<int>> of_node_;
};

// That of one stage has what it only sends on as outputs without names.
class GraphPlan : public PlanSource {
 public:
  explicit GraphPlan(PlacedFlow placed) : placed_(std::move(placed)) {}

  // What comes to light while the program is written.
  struct Notes {
    // The first step that communicates a tensor anywhere but to its annotation.
    std::optional<Step> unasked;
    std::vector<int> events;  // With a schedule: that of each step.
    std::vector<int> rests;   // By tensor: its slot, at home if it has one.
  };
  const Flow& flow() const { return placed_.flow; }
  const Notes& notes() const {
    program();
    return notes_;
  }

 private:
  Operands AtHome(const std::vector<int>& ids) const;
  Summary MakeSummary() const override;
  Program MakeProgram() const override;

  PlacedFlow placed_;
  mutable Notes notes_;
};

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_PLACED_FLOW_H_
