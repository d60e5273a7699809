// The machines that a plan is for.
#ifndef SHARDWISE_PLANNER_CLUSTER_H_
#define SHARDWISE_PLANNER_CLUSTER_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardwise/reshard/cost_model.h"

namespace shardwise {

// The figures are for one card. docs/planner.md says what each means.
struct Cluster {
  struct Figure {
    absl::string_view name;
    double Cluster::* member;
  };
  static const std::array<Figure, 12> kFigures;

  // `figures` go by name, and override those of the preset, if there is one.
  static absl::StatusOr<Cluster> Create(
      absl::string_view preset, int64_t nodes = 1, int64_t cards = 8,
      const std::map<std::string, double>& figures = {});

  // Refuses, by name, a figure that is missing or makes no sense.
  absl::Status Check() const;
  // One for each stage. Refuses meshes of another size in all. The cards go by
  // process id, and a mesh's inner axes lie within a node.
  absl::StatusOr<std::vector<Fabric>> FabricsOf(
      const std::vector<Mesh>& stages) const;
  // For a card that receives `bytes` from another stage.
  double TransferSeconds(const Fabric& from, const Fabric& to,
                         double bytes) const;
  int64_t size() const { return nodes * cards; }
  // `memory`, in whole bytes.
  int64_t Capacity() const {
    return static_cast<int64_t>(std::min(memory, 0x1p62));
  }
  // "8 nodes of 8 h100".
  std::string ToString() const;

  bool operator==(const Cluster&) const = default;

  std::string preset;
  int64_t nodes = 1;
  int64_t cards = 8;  // In a node.
  double flops = 0;   // Of dense products in half types.
  double memory = 0;
  double memory_bandwidth = 0;
  double link_bandwidth = 0;     // Only several cards in a node need it.
  double network_bandwidth = 0;  // Only several nodes need it.
  double link_latency = 3e-6;
  double network_latency = 1e-5;
  double float32_share = 0.5;  // Of `flops`.
  // The parts of those rates that real kernels and collectives attain.
  double flops_efficiency = 0.7;
  double memory_efficiency = 0.75;
  double link_efficiency = 0.75;
  double network_efficiency = 0.9;
  std::string note;  // Where the figures come from, if a user must know.
};

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_CLUSTER_H_
