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
struct Declaration;
struct Pipeline;
struct Strategy;

enum class Optimizer : uint8_t { kNone, kSgd, kAdamW };

absl::string_view Name(Optimizer optimizer);
absl::StatusOr<Optimizer> ParseOptimizer(absl::string_view name);
// Its state for each element of a weight.
int StateBytes(Optimizer optimizer, DType dtype);

// Micro-batches add up their terms in float32 at least.
inline int SumBytes(DType dtype) { return std::max(SizeOf(dtype), 4); }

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

// Seconds by kind. In the bubble, the slowest stage waits for the others.
struct Timing {
  enum Kind : uint8_t {
    kProducts,
    kOtherKernels,
    kRecomputed,
    kActivationTraffic,
    kWeightTraffic,
    kBubble
  };
  static constexpr std::array<absl::string_view, 6> kNames = {
      "products",           "other_kernels",  "recomputation",
      "activation_traffic", "weight_traffic", "bubble"};

  bool operator==(const Timing&) const = default;

  std::array<double, 6> seconds{};
  double hidden = 0;  // That much of the weights' traffic, behind the kernels.
};

struct Estimate {
  double compute_seconds() const;
  // The part that nothing hides.
  double comm_seconds() const;
  double seconds() const {
    return compute_seconds() + comm_seconds() + time.seconds[Timing::kBubble];
  }

  bool operator==(const Estimate&) const = default;

  Timing time;
  Footprint memory;  // At its peak.
  bool fits = false;
};

absl::StatusOr<Estimate> EstimatePlan(const Plan& plan, const Cluster& cluster,
                                      Optimizer optimizer = Optimizer::kAdamW);

// The rest is for the engine.

// Each as if it never waited.
absl::StatusOr<std::vector<Estimate>> EstimateStages(const Plan& plan,
                                                     const Cluster& cluster,
                                                     Optimizer optimizer);
// A step's, from those of the stages. It rises with each.
double PipelineSeconds(absl::Span<const double> stages, int chunks,
                       int microbatches);

// The micro-batches behind which a stage's traffic that runs once can hide: the
// first and last, and with chunks those that run before a later chunk begins.
double HidingWindow(const Pipeline& pipeline);

struct StepTime {
  Timing::Kind kind;
  double seconds;
  bool is_once;  // Otherwise it is for each micro-batch.
};
absl::StatusOr<std::vector<StepTime>> StepTimes(const Plan& plan,
                                                const Cluster& cluster);

// For one micro-batch to add a byte of its term to a sum. That is free where a
// product makes the term, since it adds as it writes.
double AccumulationSeconds(DType dtype, const Cluster& cluster);
bool IsProduct(const Declaration& declaration, int stage);
double KernelSeconds(const StrategySpace& space, const Strategy& strategy,
                     int stage, const Cluster& cluster);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_ESTIMATE_H_
