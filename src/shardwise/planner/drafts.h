// A graph under one choice of meshes, cuts and micro-batches, with each
// stage's layouts still open.
#ifndef SHARDWISE_PLANNER_DRAFTS_H_
#define SHARDWISE_PLANNER_DRAFTS_H_

#include <memory>
#include <vector>

#include "shardwise/graph/flow.h"
#include "shardwise/graph/tables.h"
#include "shardwise/planner/autoshard.h"

namespace shardwise {

struct Arrangement {
  Mesh mesh;  // Of each stage.
  int stages = 1;
  int chunks = 1;
  int microbatches = 1;
  // For each chunk, its first layer. Chunks go to the stages in turn.
  std::vector<int> cuts = {0};

  bool operator==(const Arrangement&) const = default;
};

struct Draft {
  Flow whole;  // Its pipeline lists even a lone stage.
  PropagateOptions options;
  std::vector<bool> hidden;  // As HiddenTensors gives it.
  // By stage. No layouts on any mesh of as many cards beat the ideal seconds.
  std::vector<Fabric> fabrics;
  std::vector<double> ideals;
  std::vector<std::shared_ptr<Tables>> tables;
  double node_seconds = 0;  // Ideally, on average, for a micro-batch.
};

// The kernels' seconds for one micro-batch. One that runs once counts in part.
double ComputeSeconds(const Flow::Call& call, const Strategy& strategy,
                      const Cluster& cluster, int microbatches);

class Drafter {
 public:
  // It refers to `cluster`.
  static absl::StatusOr<Drafter> Create(const Graph& graph,
                                        const Cluster& cluster,
                                        const AutoshardOptions& options);

  // That of the annotations, which has no stages unless they name several.
  const Pipeline& given() const { return forward_.pipeline; }
  int64_t batch() const { return CommonBatch(forward_); }
  absl::Status CheckMicrobatches(int count) const;
  int layers() const { return static_cast<int>(coarse_.seconds.size()); }
  // Those of the products, as is usual for MFU: once forward, and twice back.
  double model_flops() const { return model_flops_; }

  // Sets the cuts that even out the stages, of which each is slower than ideal
  // by its entry of `drags`, if there are any.
  absl::Status Cut(Arrangement& arrangement,
                   const std::vector<double>& drags = {}) const;
  // Without drags, no draft of it is faster.
  double IdealSeconds(const Arrangement& arrangement,
                      const std::vector<double>& drags = {}) const;
  absl::StatusOr<Draft> Make(const Arrangement& arrangement);

 private:
  struct Units {
    std::vector<int> of_node;
    std::vector<double> seconds;  // On one card, with the backward pass.
  };

  Drafter(Flow forward, PropagateOptions options, const Cluster& cluster)
      : forward_(std::move(forward)),
        options_(std::move(options)),
        cluster_(&cluster) {}

  absl::Status Measure(bool finely, Units& units);
  // Layers, unless there are too few.
  const Units& UnitsFor(const Arrangement& arrangement) const {
    return arrangement.stages * arrangement.chunks <= layers() ? coarse_
                                                               : fine_;
  }

  Flow forward_;
  PropagateOptions options_;
  const Cluster* cluster_;
  Units coarse_;
  Units fine_;
  double model_flops_ = 0;
  // Those of the last draft, which differs from the next mostly in its cuts.
  Arrangement last_;
  std::shared_ptr<Tables> tables_;
};

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_DRAFTS_H_
