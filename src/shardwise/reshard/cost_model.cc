#include "shardwise/reshard/cost_model.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardwise/base/status.h"

namespace shardwise {

double Fabric::Seconds(AxisSet axes, AxisSet sharing, double bytes) const {
  if (bytes <= 0 || axes.empty()) return 0;
  double wait = 0;
  double group = 1;
  double near = 1;
  double shared = 1;
  for (const int axis : axes) {
    wait += latencies[axis];
    group *= sizes[axis];
    near *= in_node[axis];
    if (sharing.contains(axis)) shared *= in_node[axis];
  }
  const double far = (group - near) / std::max(group - 1, 1.0) / shared;
  return wait +
         bytes * std::max(far / network_bandwidth, (1 - far) / link_bandwidth);
}

absl::Status CostModel::CheckFor(const Mesh& mesh) const {
  const size_t axes = mesh.num_axes();
  if (latency.size() != axes || bandwidth.size() != axes) {
    return Invalid("the cost model has ", latency.size(), " latencies and ",
                   bandwidth.size(), " bandwidths, but mesh ", mesh.ToString(),
                   " has ", axes, " axes; give one of each for every axis");
  }
  for (int axis = 0; axis < mesh.num_axes(); ++axis) {
    if (!(latency[axis] >= 0 && latency[axis] <= 1e9)) {
      return Invalid("the latency of mesh axis ", mesh.AxisLabel(axis), " is ",
                     latency[axis], "; give 0 to 1e9 seconds");
    }
    if (!(bandwidth[axis] >= 1e-9) || !std::isfinite(bandwidth[axis])) {
      return Invalid("the bandwidth of mesh axis ", mesh.AxisLabel(axis),
                     " is ", bandwidth[axis],
                     "; give a positive, finite number of bytes a second");
    }
  }
  return absl::OkStatus();
}

double CostModel::Seconds(AxisSet axes, double bytes) const {
  if (bytes <= 0) return 0;
  double wait = 0;
  double slowest = std::numeric_limits<double>::infinity();
  for (int axis : axes) {
    wait = std::max(wait, latency[axis]);
    slowest = std::min(slowest, bandwidth[axis]);
  }
  return wait + bytes / slowest;
}

}  // namespace shardwise
