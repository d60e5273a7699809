// Chooses small sizes for the tensors of a program.
#ifndef SHARDWISE_VERIFY_RESIZER_H_
#define SHARDWISE_VERIFY_RESIZER_H_

#include <vector>

#include "shardwise/infer/program.h"

namespace shardwise {

// The slots and sites of `program` in the pipeline `smaller`, whose meshes have
// the same axes, with the least sizes that keep every layout, and keep each
// split even or uneven. A size stays if attributes that cannot follow depend on
// it. The result has no steps. `smaller` lists even a lone stage.
absl::StatusOr<Program> Resize(const Program& program, const Pipeline& smaller);

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_RESIZER_H_
