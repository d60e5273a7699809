// Numbers the strategies and layouts that a network's variables can take.
#ifndef SHARDWISE_GRAPH_CATALOG_H_
#define SHARDWISE_GRAPH_CATALOG_H_

#include <deque>
#include <vector>

#include "shardwise/graph/network.h"

namespace shardwise {

class Catalog {
 public:
  Catalog(const Flow& flow, const Network& network);

  int Number(const Layout& layout);
  int Number(int call, const Strategy& strategy);
  const Layout& layout(int id) const { return layouts_[id]; }
  const Strategy& strategy(int id) const { return entries_[id].strategy; }
  int CallOf(int strategy) const { return entries_[strategy].call; }
  // Of a tensor of the declaration.
  int LayoutOf(int strategy, int tensor) const {
    return entries_[strategy].layouts[tensor];
  }

  // What it is forced to, or else replication.
  int Start(const Network::Variable& variable);
  // About how many values one axis gives it.
  int Breadth(const Network::Variable& variable) const;
  // The values that differ from `current` only in what some axes do. The first
  // is the plainest.
  std::vector<int> Around(const Network::Variable& variable, int current,
                          int axis);
  std::vector<int> Around(const Network::Variable& variable, int current,
                          absl::Span<const int> axes);
  // Equal for variables that have the same values around `current`.
  using Kind = std::array<uint64_t, 6>;
  static Kind KindOf(const Network::Variable& variable, int current);

  Solution SolutionOf(const std::vector<int>& values) const;

 private:
  struct Entry {
    int call;
    Strategy strategy;
    TensorIds layouts;
  };

  void Admit(Reduce reduce);
  bool IsOpen(const StrategySpace& space, const Choice& choice) const;
  absl::InlinedVector<Blocks, 8> BlocksFor(const Network::Variable& variable,
                                           int index, int axis) const;
  std::vector<int> StrategiesAround(const Network::Variable& variable,
                                    int current, int axis);
  std::vector<int> LayoutsAround(const Network::Variable& variable, int current,
                                 int axis);

  const Flow& flow_;
  const Network& network_;
  const AxisSet all_axes_;
  // Those that an annotation has or that an op makes.
  std::vector<Reduce> reductions_ = {Reduce::kSum};
  std::vector<int> replicating_;  // By call.
  std::vector<int> num_choices_;
  std::deque<Layout> layouts_;
  std::deque<Entry> entries_;
  absl::flat_hash_map<Layout, int> layout_ids_;
  absl::flat_hash_map<absl::InlinedVector<uint32_t, 16>, int> strategy_ids_;
};

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_CATALOG_H_
