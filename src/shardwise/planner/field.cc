#include "shardwise/planner/field.h"

#include <algorithm>
#include <numeric>

#include "shardwise/base/status.h"
#include "shardwise/planner/meshes.h"

namespace shardwise {
namespace {

constexpr int kMostChunks = 4;

std::vector<int> Divisors(int64_t number, int most) {
  std::vector<int> all = {1};
  for (int divisor = 2; divisor <= std::min<int64_t>(number, most); ++divisor) {
    if (number % divisor == 0) all.push_back(divisor);
  }
  return all;
}

}  // namespace

absl::StatusOr<Field> Field::Create(const Graph& graph, const Drafter& drafter,
                                    const Cluster& cluster,
                                    const AutoshardOptions& options) {
  Field field(drafter, cluster);
  if (graph.has_mesh()) field.mesh_ = graph.mesh();
  field.chunks_ = options.chunks;
  if (options.microbatches) field.cuttable_ = absl::OkStatus();
  SW_RETURN_IF_ERROR(field.ListStages(options));
  std::vector<int>& counts = field.microbatches_ =
      options.microbatches ? std::vector{*options.microbatches}
                           : Divisors(drafter.batch(), kMaxMicrobatches);
  // Each but the last has at least a third more than the one before.
  std::erase_if(counts, [most = counts.back(), last = 0](int count) mutable {
    const bool is_near = 3 * count < 4 * last && count < most;
    if (!is_near) last = count;
    return is_near;
  });
  return field;
}

absl::Status Field::ListStages(const AutoshardOptions& options) {
  const Pipeline& given = drafter_->given();
  if (const int count = static_cast<int>(given.stages.size()); count > 0) {
    stages_ = {count};
    if (options.stages.value_or(count) == count &&
        std::exchange(chunks_, given.chunks).value_or(given.chunks) ==
            given.chunks)
      return absl::OkStatus();
    return Invalid("the graph's annotations fix stages at ", count,
                   " and chunks at ", given.chunks, "; leave both out");
  }
  const int64_t cards = cluster_->size();
  if (mesh_ && !options.stages && mesh_->num_devices() < cards &&
      cards % mesh_->num_devices() == 0) {
    return Invalid(cluster_->FabricsOf({*mesh_}).status().message(),
                   "; if that mesh is one stage's, give stages=",
                   cards / mesh_->num_devices());
  }
  if (mesh_ || options.stages) {
    stages_ = {options.stages.value_or(1)};
    if (cards % stages_[0] != 0)
      return Invalid("stages is ", stages_[0], ", which does not divide the ",
                     cards, " cards of the cluster");
  } else {
    stages_ = Divisors(
        cards, std::min(kMaxStages, drafter_->layers() / chunks_.value_or(1)));
    // A stage has whole nodes, or a node whole stages.
    std::erase_if(stages_, [&](int count) {
      return cards / count % cluster_->cards != 0 &&
             cluster_->cards % (cards / count) != 0;
    });
  }
  if (chunks_.value_or(1) > 1) std::erase(stages_, 1);
  if (!stages_.empty()) return absl::OkStatus();
  return Invalid("chunks is ", chunks_.value_or(1),
                 ", which needs several stages with as many layers each");
}

const std::vector<int>& Field::microbatches() {
  if (!cuttable_) {
    cuttable_ = drafter_->CheckMicrobatches(
        microbatches_.size() > 1 ? microbatches_[1] : 2);
    if (microbatches_.size() > 1 && !cuttable_->ok()) microbatches_ = {1};
  }
  return microbatches_;
}

std::vector<Mesh> Field::Meshes(int stages, int fewest_axes,
                                int most_axes) const {
  if (mesh_)
    return fewest_axes == 1 ? std::vector{*mesh_} : std::vector<Mesh>();
  const int64_t size = cluster_->size() / stages;
  const int64_t cards = std::gcd(size, cluster_->cards);
  std::vector<Mesh> meshes = MeshesFor(size / cards, cards);
  std::erase_if(meshes, [&](const Mesh& mesh) {
    return mesh.num_axes() < fewest_axes || mesh.num_axes() > most_axes;
  });
  return meshes;
}

absl::StatusOr<Arrangement> Field::Arrange(const Mesh& mesh, int stages,
                                           int microbatches,
                                           int most_chunks) const {
  // An interleaved schedule takes the micro-batches in groups, one for a stage.
  const bool may_interleave =
      !chunks_ && stages > 1 && microbatches % stages == 0;
  const int most =
      may_interleave
          ? std::min({most_chunks, kMostChunks, drafter_->layers() / stages})
          : 1;
  Arrangement best{mesh, stages, chunks_.value_or(1), microbatches};
  SW_RETURN_IF_ERROR(drafter_->Cut(best));
  for (int chunks = 2; chunks <= most; ++chunks) {
    Arrangement other{mesh, stages, chunks, microbatches};
    SW_RETURN_IF_ERROR(drafter_->Cut(other));
    if (drafter_->IdealSeconds(other) < drafter_->IdealSeconds(best))
      best = std::move(other);
  }
  return best;
}

}  // namespace shardwise
