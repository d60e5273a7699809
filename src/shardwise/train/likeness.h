// Whether a plan computes what a graph says.
#ifndef SHARDWISE_TRAIN_LIKENESS_H_
#define SHARDWISE_TRAIN_LIKENESS_H_

#include <optional>
#include <string>

#include "shardwise/graph/graph.h"
#include "shardwise/infer/plan.h"

namespace shardwise {

// The first one in inputs, ops or outputs. Layouts and options do not count.
std::optional<std::string> FindDifference(const Plan& plan, const Graph& model);

}  // namespace shardwise

#endif  // SHARDWISE_TRAIN_LIKENESS_H_
