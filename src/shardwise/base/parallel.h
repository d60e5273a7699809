// Spreads large loops over the host's cores, and leaves small ones alone.
#ifndef SHARDWISE_BASE_PARALLEL_H_
#define SHARDWISE_BASE_PARALLEL_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "shardwise/base/arithmetic.h"

namespace shardwise {

// Work is counted in bytes of memory traffic, or whatever takes as long. Less
// than this is over before a sleeping thread wakes.
inline constexpr int64_t kParallelWork = int64_t{1} << 20;

// ParallelFor, for work known to be large.
void RunOnThreads(int64_t count, int64_t work,
                  absl::FunctionRef<void(int64_t, int64_t)> body);

// Calls body(begin, end) on ranges that cover [0, count) once. The cuts vary
// with the number of threads, so results must not depend on them. It uses the
// CPUs that the process may run on, and at most OMP_NUM_THREADS. Calls may
// nest, come from several threads, or follow a fork.
template <typename Body>
void ParallelFor(int64_t count, int64_t work_each, const Body& body) {
  const int64_t work = SaturatingMultiply(count, work_each);
  if (count > 1 && work >= kParallelWork) {
    RunOnThreads(count, work, body);
  } else if (count > 0) {
    body(int64_t{0}, count);
  }
}

}  // namespace shardwise

#endif  // SHARDWISE_BASE_PARALLEL_H_
