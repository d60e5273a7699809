// How long a plan takes on a cluster, and how much memory it needs there.
// docs/planner.md has the model. Everything is for the busiest device.
#ifndef SHARDWISE_PLANNER_ESTIMATE_H_
#define SHARDWISE_PLANNER_ESTIMATE_H_

#include <array>
#include <cstdint>
#include <vector>

#include "shardwise/infer/plan.h"
#include "shardwise/planner/cluster.h"

namespace shardwise {

class StrategySpace;
struct Strategy;

enum class Optimizer : uint8_t { kNone, kSgd, kAdamW };

absl::string_view Name(Optimizer optimizer);
absl::StatusOr<Optimizer> ParseOptimizer(absl::string_view name);
// Its state for each element of a weight.
int StateBytes(Optimizer optimizer, DType dtype);

// Bytes by kind.
struct Footprint {
  enum Kind : uint8_t {
    kWeights,
    kGradients,
    kOptimizer,
    kActivations,
    kTransient
  };
  static constexpr std::array<absl::string_view, 5> kNames = {
      "weights", "gradients", "optimizer", "activations", "transient"};

  int64_t total() const;
  // "weights 2.0 GB, gradients 2.0 GB, ...".
  std::string ToString() const;
  bool operator==(const Footprint&) const = default;

  std::array<int64_t, 5> bytes{};
};

// Seconds by kind. Some of the last hides behind the first three.
struct Timing {
  enum Kind : uint8_t {
    kProducts,
    kOtherKernels,
    kRecomputed,
    kActivationTraffic,
    kWeightTraffic
  };
  static constexpr std::array<absl::string_view, 5> kNames = {
      "products", "other_kernels", "recomputation", "activation_traffic",
      "weight_traffic"};

  bool operator==(const Timing&) const = default;

  std::array<double, 5> seconds{};
};

struct Estimate {
  double compute_seconds() const;
  // The part that nothing hides.
  double comm_seconds() const;
  double seconds() const { return compute_seconds() + comm_seconds(); }

  bool operator==(const Estimate&) const = default;

  Timing time;
  Footprint memory;  // At its peak.
  bool fits = false;
};

absl::StatusOr<Estimate> EstimatePlan(const Plan& plan, const Cluster& cluster,
                                      Optimizer optimizer = Optimizer::kAdamW);

// The rest is for the engine.

// While each step runs. There is one even for a plan without steps.
std::vector<Footprint> Footprints(const Plan& plan, Optimizer optimizer);

struct StepTime {
  Timing::Kind kind;
  double seconds;
};
absl::StatusOr<std::vector<StepTime>> StepTimes(const Plan& plan,
                                                const Cluster& cluster);

double KernelSeconds(const StrategySpace& space, const Strategy& strategy,
                     int stage, const Cluster& cluster);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_ESTIMATE_H_
