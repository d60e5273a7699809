// Which strategies to list.
#ifndef SHARDWISE_INFER_STRATEGY_FILTER_H_
#define SHARDWISE_INFER_STRATEGY_FILTER_H_

#include <optional>
#include <vector>

namespace shardwise {

struct StrategyFilter {
  bool even_only = false;       // Every tensor's shards have one shape.
  bool partial_inputs = true;   // An axis may carry a partial sum.
  bool all_axis_orders = true;  // Otherwise the lower axis is outermost.
  std::optional<std::vector<int>> axes;  // The others stay replicated.
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_STRATEGY_FILTER_H_
