// What execution refuses, before it allocates anything.
#ifndef SHARDWISE_EXEC_LIMITS_H_
#define SHARDWISE_EXEC_LIMITS_H_

#include <new>

#include "shardwise/exec/communicator.h"
#include "shardwise/infer/program.h"

namespace shardwise {

inline constexpr int kMaxExecutedDevices = 4096;
// Pairs of a sender and a receiver in one step.
inline constexpr int64_t kMaxExecutedPairs = 1 << 21;

// The memory that this process may use: the least of the machine's, its
// container's, and what is left of its address space.
double MemoryLimit();

// Refuses `bytes` above that limit. `what` needs them.
absl::Status CheckMemory(double bytes, absl::string_view what);

// What `work` returns, or a refusal if memory runs out though the estimate fit.
template <typename Work>
auto UnlessOutOfMemory(const Work& work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(
        "this process ran out of memory; use smaller shapes or fewer devices");
  }
}

// Host memory that running `program` can take, its results included.
double ExecutionBytes(const Program& program, const Backend& backend);

// Refuses too many ranks, or too many pairs of them in one step.
absl::Status CheckRanks(const Program& program);

// Refuses too many devices, too much memory, a reduction that the dtype lacks,
// and, as unimplemented, a kernel that the device lacks.
absl::Status CheckExecutable(const Program& program, const Backend& backend);

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_LIMITS_H_
