// Runs a program, shard by shard, on a device and a communicator.
#ifndef SHARDWISE_EXEC_EXECUTOR_H_
#define SHARDWISE_EXEC_EXECUTOR_H_

#include <functional>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "shardwise/exec/communicator.h"
#include "shardwise/exec/coverage.h"
#include "shardwise/infer/program.h"

namespace shardwise {

struct Execution {
  std::vector<Shards> outputs;  // Empty for an absent one.
  // As the communicator counted them: in all for each rank, and the sum over
  // the steps of the largest receipt.
  std::vector<int64_t> received_bytes;
  int64_t comm_bytes = 0;
};

struct ExecuteOptions {
  // Sees what each step made, by the step's index. It slows the run, and misses
  // the intermediates of a fused op.
  std::function<absl::Status(int, const Shards&)> observer;
  // Added to each rank on the device, to run a one-device program on any card.
  int first_rank = 0;
  Coverage* coverage = nullptr;  // Counts what this process ran.
  // Global arrays, by slot, for slots that are not partial and do not vary. An
  // input's takes the place of the ShardSource, and a result's shards may be
  // made in it.
  absl::Span<const std::optional<Array>> globals;
};

// The shard of one input, by its index, for one rank. Here and in all shards,
// ranks are those of Program::Unrolled.
using ShardSource = absl::FunctionRef<absl::StatusOr<Array>(size_t, int)>;

// `program` has passed CheckExecutable. With one rank a process, every process
// gets the whole result. An error names the step that it came from.
absl::StatusOr<Execution> Execute(const Program& program, ShardSource inputs,
                                  const Backend& backend,
                                  const ExecuteOptions& options = {});

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_EXECUTOR_H_
