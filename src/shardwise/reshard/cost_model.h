// What communication costs in seconds, for meshes whose axes differ in speed.
#ifndef SHARDWISE_RESHARD_COST_MODEL_H_
#define SHARDWISE_RESHARD_COST_MODEL_H_

#include <array>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "shardwise/layout/layout.h"
#include "shardwise/layout/mesh.h"

namespace shardwise {

// Cards in nodes, as a mesh meets them.
struct Fabric {
  // A step takes a latency for each doubling of its group, and its bytes over
  // whichever kind of link is done last. Cards of a node that want the same
  // elements, or add to them, split the network's part among them.
  double Seconds(AxisSet axes, AxisSet sharing, double bytes) const;
  double Seconds(const Layout& from, const Layout& to, AxisSet axes,
                 double bytes) const {
    return Seconds(axes, (axes - to.split_axes()) | from.ReducedFor(to), bytes);
  }

  bool operator==(const Fabric&) const = default;

  // By mesh axis.
  std::array<int, kMaxMeshAxes> sizes{};
  std::array<int, kMaxMeshAxes> in_node{};  // How many of those share a node.
  std::array<double, kMaxMeshAxes> latencies{};
  int node = -1;  // If the whole mesh lies in one.
  double link_bandwidth = 1;
  double network_bandwidth = 1;
};

// One entry for each mesh axis.
struct CostModel {
  std::vector<double> latency;    // Seconds.
  std::vector<double> bandwidth;  // Bytes a second.
  // For the planner alone. Routes are then priced by it.
  std::optional<Fabric> fabric;

  absl::Status CheckFor(const Mesh& mesh) const;

  // A step takes the largest latency of the axes that it spans, plus its bytes
  // over their lowest bandwidth. One that moves nothing takes no time.
  double Seconds(AxisSet axes, double bytes) const;
  // One that leaves the mesh counts as spanning every axis.
  double Seconds(double bytes) const {
    return Seconds(AxisSet::FirstN(static_cast<int>(latency.size())), bytes);
  }

  bool operator==(const CostModel&) const = default;
};

}  // namespace shardwise

#endif  // SHARDWISE_RESHARD_COST_MODEL_H_
