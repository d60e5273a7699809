// The meshes, stages, chunks and micro-batches that a graph may be given.
#ifndef SHARDWISE_PLANNER_FIELD_H_
#define SHARDWISE_PLANNER_FIELD_H_

#include <optional>
#include <vector>

#include "shardwise/planner/drafts.h"

namespace shardwise {

// It refers to its drafter.
class Field {
 public:
  // Refuses counts that cannot be kept to.
  static absl::StatusOr<Field> Create(const Graph& graph,
                                      const Drafter& drafter,
                                      const Cluster& cluster,
                                      const AutoshardOptions& options);

  // Both ascend. The second has only 1 if the graph couples its samples.
  const std::vector<int>& stages() const { return stages_; }
  const std::vector<int>& microbatches();
  // What `microbatches` has met, if it could not cut the batch.
  absl::Status cuttable() const { return cuttable_.value_or(absl::OkStatus()); }
  // Whether it may have one stage and one micro-batch.
  bool may_be_flat() const { return stages_[0] == 1 && microbatches_[0] == 1; }

  // For a stage, with so many axes, the plainest first. A graph's own counts as
  // having one.
  std::vector<Mesh> Meshes(int stages, int fewest_axes, int most_axes) const;
  // With the number of chunks that would be fastest if traffic were free.
  absl::StatusOr<Arrangement> Arrange(const Mesh& mesh, int stages,
                                      int microbatches,
                                      int most_chunks = kMaxStages) const;

 private:
  Field(const Drafter& drafter, const Cluster& cluster)
      : drafter_(&drafter), cluster_(&cluster) {}

  absl::Status ListStages(const AutoshardOptions& options);

  const Drafter* drafter_;
  const Cluster* cluster_;
  std::optional<Mesh> mesh_;
  std::optional<int> chunks_;
  std::vector<int> stages_;
  std::vector<int> microbatches_;
  std::optional<absl::Status> cuttable_;
};

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_FIELD_H_
