// Arrangements are scouted, which is cheap, in an order that follows what has
// been found. The best few are then searched in full.
#include "shardwise/planner/tournament.h"

#include <algorithm>
#include <deque>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/planner/field.h"

namespace shardwise {
namespace {

// What is tried later is less plain, and has to gain this much.
constexpr double kLeastGain = 1e-3;
// Stages and micro-batches are tried only where they might gain this much.
constexpr double kLeastPromise = 1e-2;
// A pipeline is scouted until it is so much slower than the best, which shows
// the way to go on.
constexpr double kWithinReach = 1.15;
// Micro-batches a stage at the first try.
constexpr int kFirstDepth = 8;
constexpr int kMostFinalists = 3;
constexpr int kMostRecuts = 3;
// With more on two axes, three would take tens of seconds and are not tried.
constexpr size_t kMostPricesOnTwoAxes = 50'000;

struct Rules {
  const Cluster& cluster;
  const AutoshardOptions& options;
  Scheme scheme;
  double effort;
  bool has_mesh;
};

class Tournament {
 public:
  Tournament(Drafter& drafter, Field& field, const Rules& rules, double rival)
      : drafter_(drafter), field_(field), rules_(rules), rival_(rival) {}

  absl::StatusOr<std::unique_ptr<Contender>> Run() && {
    for (const Mesh& mesh :
         field_.may_be_flat() ? field_.Meshes(1, 1, 2) : std::vector<Mesh>())
      SW_RETURN_IF_ERROR(Enter({mesh}, /*is_plain=*/true).status());
    SW_RETURN_IF_ERROR(TryMicrobatches());
    SW_RETURN_IF_ERROR(TryStages());
    SW_RETURN_IF_ERROR(TryThreeAxes());
    SW_RETURN_IF_ERROR(HoldFinal());
    SW_RETURN_IF_ERROR(Recut());
    if (best_ == nullptr && rival_ == kNever)
      SW_RETURN_IF_ERROR(FindSmallest());
    return std::move(best_);
  }

 private:
  struct Score {
    Arrangement arrangement;
    double objective = kNever;  // As scouted.
    double uncapped = kNever;
    int most_chunks = kMaxStages;  // For the arrangements that follow from it.
  };

  struct Entry : Score {
    std::unique_ptr<Contender> contender;  // Only the leader's is kept.
    bool is_done = false;
  };

  double Lead() const {
    return std::min(rival_, leader_ != nullptr ? leader_->objective : kNever);
  }
  bool Promises(double seconds) const {
    return seconds < Lead() * (1 - kLeastPromise);
  }

  absl::StatusOr<std::unique_ptr<Contender>> Start(
      const Arrangement& arrangement) {
    SW_ASSIGN_OR_RETURN(Draft draft, drafter_.Make(arrangement));
    const bool is_wide = !rules_.has_mesh && arrangement.mesh.num_axes() > 2;
    return std::make_unique<Contender>(std::move(draft), rules_.cluster,
                                       rules_.options, rules_.scheme,
                                       rules_.effort / (is_wide ? 8 : 1));
  }

  // An error in the first is the graph's, and in a later one its own.
  absl::StatusOr<Score> Enter(const Arrangement& arrangement,
                              bool is_plain = false) {
    for (const Entry& known : entries_) {
      if (known.arrangement == arrangement) return Score(known);
    }
    const double ideal = drafter_.IdealSeconds(arrangement);
    if (is_plain ? ideal >= Lead() * (1 - kLeastGain) : !Promises(ideal))
      return Score{arrangement};
    Entry& entry = entries_.emplace_back(Entry{{arrangement}});
    absl::StatusOr<std::unique_ptr<Contender>> contender = Start(arrangement);
    const absl::StatusOr<double> objective =
        contender.ok()
            ? (*contender)
                  ->Scout(Lead() * (is_plain ? 1 + kLeastGain : kWithinReach))
            : contender.status();
    if (!objective.ok()) {
      if (entries_.size() == 1 || absl::IsCancelled(objective.status()))
        return objective.status();
      return Score(entry);
    }
    if (arrangement.mesh.num_axes() == 2 &&
        (*contender)->num_prices() > kMostPricesOnTwoAxes)
      most_axes_ = 2;
    entry.objective = *objective;
    entry.uncapped = (*contender)->uncapped();
    if (entry.objective < Lead() * (1 - kLeastGain)) {
      if (leader_ != nullptr) leader_->contender.reset();
      leader_ = &entry;
      entry.contender = *std::move(contender);
    }
    return Score(entry);
  }

  // From `start`, through more or fewer micro-batches for as long as that
  // gains, or might make it fit.
  absl::StatusOr<Score> Climb(Score start, int step) {
    const auto [mesh, stages, chunks, first, cuts] = start.arrangement;
    const std::vector<int>& counts = field_.microbatches();
    for (int64_t i = absl::c_find(counts, first) - counts.begin() + step;
         i >= 0 && i < std::ssize(counts); i += step) {
      if (stages == 1 && step > 0 && !Promises(start.uncapped)) break;
      SW_ASSIGN_OR_RETURN(
          const Arrangement next,
          field_.Arrange(mesh, stages, counts[i], start.most_chunks));
      SW_ASSIGN_OR_RETURN(Score score, Enter(next));
      const bool is_cramped =
          step > 0 && start.objective == kNever && Promises(score.uncapped);
      if (score.objective >= start.objective * (1 - kLeastGain) && !is_cramped)
        break;
      score.most_chunks = start.most_chunks;
      start = score;
    }
    return start;
  }

  // On one stage they can only save memory.
  absl::Status TryMicrobatches() {
    if (entries_.empty()) return absl::OkStatus();
    const Score start =
        *std::ranges::min_element(entries_, {}, [](const Score& score) {
          return std::pair(score.objective, score.uncapped);
        });
    if (!Promises(start.uncapped)) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(const Score found, Climb(start, 1));
    return found.arrangement == start.arrangement ? absl::OkStatus()
                                                  : TryMeshes(found).status();
  }

  absl::StatusOr<Score> TryMeshes(Score own) {
    Arrangement other = own.arrangement;
    for (const Mesh& mesh : field_.Meshes(other.stages, 1, 2)) {
      other.mesh = mesh;
      SW_ASSIGN_OR_RETURN(const Score score, Enter(other, /*is_plain=*/true));
      if (score.objective < own.objective * (1 - kLeastGain)) own = score;
    }
    return own;
  }

  // About one sample a card, on the mesh of the stage's nodes and cards.
  absl::StatusOr<Score> FirstTry(int stages) {
    const Mesh mesh =
        std::ranges::max(field_.Meshes(stages, 1, 2), {}, [&](const Mesh& one) {
          return std::pair(one.num_axes(),
                           one.shape().back() == rules_.cluster.cards);
        });
    const int64_t wanted =
        std::clamp<int64_t>(drafter_.batch() / mesh.num_devices(), stages,
                            int64_t{kFirstDepth} * stages);
    Arrangement arrangement;
    for (const int count : field_.microbatches()) {
      if (count < wanted && count != field_.microbatches().back()) continue;
      SW_ASSIGN_OR_RETURN(arrangement, field_.Arrange(mesh, stages, count));
      if (Promises(drafter_.IdealSeconds(arrangement))) break;
    }
    SW_ASSIGN_OR_RETURN(Score score, Enter(arrangement));
    if (score.uncapped > kWithinReach * drafter_.IdealSeconds(arrangement)) {
      SW_ASSIGN_OR_RETURN(score, WithFewerChunks(score));
    }
    return score.objective == kNever && Promises(score.uncapped)
               ? Climb(score, 1)
               : score;
  }

  // The most first, since their problems are the smallest.
  absl::Status TryStages() {
    std::optional<Score> own;
    const std::vector<int>& counts = field_.stages();
    for (auto stages = counts.rbegin(); stages != counts.rend(); ++stages) {
      if (*stages == 1 && field_.may_be_flat()) break;
      SW_ASSIGN_OR_RETURN(const Score score, FirstTry(*stages));
      if (!own || score.objective <= own->objective) own = score;
      if (score.objective > own->objective * kWithinReach &&
          field_.may_be_flat())
        break;
    }
    if (!own || own->objective > Lead() * kWithinReach) return absl::OkStatus();
    return Refine(*own);
  }

  // Each chunk costs transfers, which the ideal time leaves out.
  absl::StatusOr<Score> WithFewerChunks(Score own) {
    const auto [mesh, stages, chunks, microbatches, cuts] = own.arrangement;
    for (int most = chunks / 2; most > 0; most /= 2) {
      SW_ASSIGN_OR_RETURN(const Arrangement fewer,
                          field_.Arrange(mesh, stages, microbatches, most));
      SW_ASSIGN_OR_RETURN(const Score score, Enter(fewer));
      if (std::pair(score.objective, score.uncapped) >
          std::pair(own.objective, own.uncapped))
        break;
      own = score;
      own.most_chunks = most;
    }
    return own;
  }

  absl::Status Refine(Score own) {
    for (Arrangement before;
         std::exchange(before, own.arrangement) != own.arrangement;) {
      SW_ASSIGN_OR_RETURN(own, Climb(own, 1));
      if (own.arrangement == before) {
        SW_ASSIGN_OR_RETURN(own, Climb(own, -1));
      }
      before = own.arrangement;
      SW_ASSIGN_OR_RETURN(own, WithFewerChunks(own));
    }
    return TryMeshes(own).status();
  }

  absl::Status TryThreeAxes() {
    if (entries_.empty()) return absl::OkStatus();
    Arrangement other =
        (leader_ != nullptr ? *leader_ : entries_[0]).arrangement;
    for (const Mesh& mesh : field_.Meshes(other.stages, 3, most_axes_)) {
      other.mesh = mesh;
      SW_RETURN_IF_ERROR(Enter(other, /*is_plain=*/true).status());
    }
    return absl::OkStatus();
  }

  double Best() const {
    return std::min(rival_, best_ != nullptr ? best_->objective() : kNever);
  }

  absl::Status Search(const Arrangement& arrangement,
                      std::unique_ptr<Contender> contender = {}) {
    if (contender == nullptr) {
      SW_ASSIGN_OR_RETURN(contender, Start(arrangement));
    }
    const double goal = Best() * (1 - kLeastGain);
    SW_RETURN_IF_ERROR(contender->Explore(goal));
    if (best_ == nullptr || contender->objective() < goal) {
      chosen_ = arrangement;
      drags_ = contender->Drags();
    }
    if (contender->objective() < goal) best_ = std::move(contender);
    return absl::OkStatus();
  }

  // The leader, and then those that may beat what it has turned out to be.
  absl::Status HoldFinal() {
    Entry* next = leader_;
    for (int count = 0;
         next != nullptr && (count < kMostFinalists || best_ == nullptr);
         ++count) {
      next->is_done = true;
      SW_RETURN_IF_ERROR(Search(next->arrangement, std::move(next->contender)));
      next = nullptr;
      for (Entry& entry : entries_) {
        const double gain =
            entry.arrangement.stages > 1 ? kLeastPromise : 3 * kLeastGain;
        if (!entry.is_done && entry.objective < Best() * (1 - gain) &&
            (next == nullptr ||
             entry.objective < next->objective * (1 - kLeastGain)))
          next = &entry;
      }
    }
    return absl::OkStatus();
  }

  // Moves the cuts to where the stages, as they have turned out, would be even.
  absl::Status Recut() {
    std::vector<double> drags = drags_;
    for (int round = 0; round < kMostRecuts && drags.size() > 1; ++round) {
      Arrangement other = chosen_;
      SW_RETURN_IF_ERROR(drafter_.Cut(other, drags));
      if (best_ != nullptr &&
          drafter_.IdealSeconds(other, drags) >=
              drafter_.IdealSeconds(chosen_, drags) * (1 - kLeastPromise))
        break;
      if (other != chosen_) SW_RETURN_IF_ERROR(Search(other));
      if (best_ != nullptr && other != chosen_) break;
      for (size_t stage = 0; stage < drags.size(); ++stage)
        drags[stage] = drags_[stage] * (best_ != nullptr ? 1 : drags[stage]);
    }
    return absl::OkStatus();
  }

  // With the fewest stages, and with the most micro-batches or the fewest.
  absl::Status FindSmallest() {
    const int stages = field_.stages()[0];
    std::vector<int> counts = {field_.microbatches()[0],
                               field_.microbatches().back()};
    if (counts[0] == counts[1]) counts.pop_back();
    double least = kNever;
    for (const Mesh& mesh : field_.Meshes(stages, 1, most_axes_)) {
      for (const int count : counts) {
        SW_ASSIGN_OR_RETURN(
            const Arrangement arrangement,
            field_.Arrange(mesh, stages, count, /*most_chunks=*/1));
        absl::StatusOr<std::unique_ptr<Contender>> contender =
            Start(arrangement);
        absl::Status status = contender.ok() ? (*contender)->FindSmallest(least)
                                             : contender.status();
        if (absl::IsCancelled(status)) return status;
        if (!status.ok() || (*contender)->least_bytes() >= least) continue;
        best_ = *std::move(contender);
        least = best_->least_bytes() * (1 - kLeastGain);
        if (best_->objective() < kNever) return absl::OkStatus();
      }
    }
    return absl::OkStatus();
  }

  Drafter& drafter_;
  Field& field_;
  const Rules rules_;
  const double rival_;
  int most_axes_ = 3;
  std::deque<Entry> entries_;
  Entry* leader_ = nullptr;
  // The best of those that were searched in full, or while none fits the last.
  std::unique_ptr<Contender> best_;
  Arrangement chosen_;
  std::vector<double> drags_;
};

}  // namespace

absl::StatusOr<Winner> HoldTournament(const Graph& graph,
                                      const Cluster& cluster,
                                      const AutoshardOptions& options,
                                      const Scheme& scheme, double effort,
                                      double rival) {
  SW_ASSIGN_OR_RETURN(Drafter drafter,
                      Drafter::Create(graph, cluster, options));
  SW_ASSIGN_OR_RETURN(Field field,
                      Field::Create(graph, drafter, cluster, options));
  Winner winner{.model_flops = drafter.model_flops()};
  SW_ASSIGN_OR_RETURN(
      winner.contender,
      Tournament(drafter, field,
                 {cluster, options, scheme, effort, graph.has_mesh()}, rival)
          .Run());
  winner.cuttable = field.cuttable();
  if (winner.contender != nullptr || scheme.gives_way || rival < kNever ||
      graph.options().stationary.empty())
    return winner;
  Scheme lenient = scheme;
  lenient.gives_way = true;
  return HoldTournament(graph, cluster, options, lenient, effort);
}

}  // namespace shardwise
