// Makes a plan small enough to run.
#ifndef SHARDWISE_VERIFY_SHRINK_H_
#define SHARDWISE_VERIFY_SHRINK_H_

#include <optional>
#include <string>

#include "shardwise/infer/plan.h"

namespace shardwise {

struct Shrunk {
  Plan plan;
  std::string changes;  // "x [4096, 1001] to [8, 15]".
};

// The same strategies, layouts and steps on smaller tensors, in which every
// split is even or uneven as it was. If `may_drop_devices`, the mesh's axes get
// shorter too where that is not enough. Gives none for a plan that is small
// already, or that cannot be made smaller.
absl::StatusOr<std::optional<Shrunk>> Shrink(const Plan& plan,
                                             bool may_drop_devices);

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_SHRINK_H_
