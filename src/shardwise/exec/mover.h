// Carries out one step of a reshard.
#ifndef SHARDWISE_EXEC_MOVER_H_
#define SHARDWISE_EXEC_MOVER_H_

#include <functional>
#include <vector>

#include "shardwise/exec/communicator.h"
#include "shardwise/exec/senders.h"
#include "shardwise/infer/program.h"

namespace shardwise {

// A tensor on a device, rank by rank. Null for a rank of another process.
using Buffers = std::vector<BufferPtr>;

// In a dispatch: the rows of the rank `owner` that the rank `server` serves.
using RowsBetween = std::function<std::vector<int64_t>(int owner, int server)>;

// From the step's ids as either of the two holds them.
std::vector<int64_t> RowsServed(const Program& program, const Step& step,
                                const std::vector<double>& ids, int owner,
                                int server);
// From the step's ids as the ranks hold them.
absl::StatusOr<RowsBetween> RowsOf(const Program& program, const Step& step,
                                   const Buffers& ids, Device& device);

// The sum of `terms`, which go by micro-batch and lie as `spec`.
absl::StatusOr<Buffers> AddUp(Device& device, const Places& places,
                              const TensorSpec& spec,
                              const std::vector<Buffers>& terms);

// The shards after `step`, from those before it. Adds to `received` the bytes
// that each place takes in.
absl::StatusOr<Buffers> RunMove(const Backend& backend, const Places& places,
                                const Step& step, const Buffers& before,
                                std::vector<int64_t>& received,
                                const RowsBetween& rows = {});

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_MOVER_H_
