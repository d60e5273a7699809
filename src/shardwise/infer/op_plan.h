// The plan of one op under one strategy.
#ifndef SHARDWISE_INFER_OP_PLAN_H_
#define SHARDWISE_INFER_OP_PLAN_H_

#include <memory>
#include <optional>

#include "shardwise/infer/plan.h"
#include "shardwise/infer/strategy.h"

namespace shardwise {

// With `given` empty, the inputs arrive as the strategy needs them.
absl::StatusOr<Plan> MakeOpPlan(std::shared_ptr<const StrategySpace> space,
                                Strategy strategy, Specs given, Specs pinned,
                                std::optional<CostModel> cost);

// Refuses outputs that `call` does not make, or makes in another shape or dtype
// or on another mesh.
absl::Status CheckOutputs(const OpCall& call, const Specs& outputs);

}  // namespace shardwise

#endif  // SHARDWISE_INFER_OP_PLAN_H_
