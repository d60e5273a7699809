// Whether the steps of a graph's plan add up to its backward pass.
#ifndef SHARDWISE_VERIFY_WIRING_H_
#define SHARDWISE_VERIFY_WIRING_H_

#include <optional>

#include "shardwise/infer/plan.h"
#include "shardwise/verify/report.h"

namespace shardwise {

// Each step may be right, and a gradient still wrong: it must hold the share of
// each op that read its tensor, on whichever stage, and hold it once.
std::optional<Failure> FindLostShare(const Plan& plan);

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_WIRING_H_
