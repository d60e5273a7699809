// The bytes that a run must move, for the ids on which it dispatches.
#ifndef SHARDWISE_VERIFY_TRAFFIC_H_
#define SHARDWISE_VERIFY_TRAFFIC_H_

#include "shardwise/exec/executor.h"
#include "shardwise/verify/reference.h"
#include "shardwise/verify/report.h"

namespace shardwise {

// The largest receipt in a dispatch step, added up over the micro-batches, from
// the whole tensor of ids.
int64_t RoutedBytes(const Program& program, const Step& step,
                    const Values& ids);

// Null if the run has moved `expected` bytes.
std::optional<Failure> CheckTraffic(const Execution& execution,
                                    int64_t expected);

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_TRAFFIC_H_
