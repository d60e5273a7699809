// Holds the shards of a tensor against its expected global values.
#ifndef SHARDWISE_VERIFY_COMPARE_H_
#define SHARDWISE_VERIFY_COMPARE_H_

#include <optional>

#include "shardwise/exec/communicator.h"
#include "shardwise/verify/reference.h"
#include "shardwise/verify/report.h"

namespace shardwise {

struct Expectation {
  absl::string_view tensor;
  const TensorSpec& spec;
  const Values& values;
  double tolerance = 0;  // Relative to `scale`. Integer dtypes get none.
  double scale = 0;
};

struct Comparison {
  std::optional<Failure> failure;  // Without its step, card or request.
  double error = 0;                // The largest, relative to the scale.
  bool compared = false;           // Some expected value was a number.
};

// Below it, rounding errors stop shrinking with the values.
double LeastNormal(DType dtype);

// Reduces any partial state and compares every replica.
Comparison Compare(const Expectation& expected, const Shards& shards);

// Replicas that drift apart by a rounding error ruin training too.
std::optional<Failure> FindUnequalReplica(absl::string_view tensor,
                                          const TensorSpec& spec,
                                          const Shards& shards);

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_COMPARE_H_
