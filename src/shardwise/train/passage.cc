#include "shardwise/train/passage.h"

#include <algorithm>

#include "shardwise/exec/overlap.h"
#include "shardwise/exec/senders.h"

namespace shardwise {
namespace {

// A side of an overlap, so many elements into a buffer.
using Spot = std::pair<Overlap::Side, int64_t>;

void AddCopies(const Overlap& overlap, Spot from, Spot to,
               std::vector<StridedCopy>& copies) {
  for (const auto& [shape, offsets, strides] : overlap.pieces) {
    copies.push_back(
        {shape,
         {from.second + offsets[from.first], to.second + offsets[to.first]},
         {strides[from.first], strides[to.first]}});
  }
}

StridedCopy FlatCopy(int64_t size) { return {{size}, {0, 0}, {{{1}, {1}}}}; }

// Like copies at equal distances become one, with a dim that runs over them.
void JoinRuns(std::vector<StridedCopy>& copies) {
  std::vector<StridedCopy> joined;
  for (size_t first = 0, end = 1; first < copies.size(); first = end++) {
    StridedCopy run = copies[first];
    const auto gap = [&](size_t i, int side) {
      return copies[i].offsets[side] - copies[i - 1].offsets[side];
    };
    const auto goes_on = [&](size_t i, int side) {
      return gap(i, side) > 0 && gap(i, side) == gap(first + 1, side);
    };
    while (end < copies.size() && copies[end].shape == run.shape &&
           copies[end].strides == run.strides && goes_on(end, 0) &&
           goes_on(end, 1))
      ++end;
    if (end - first > 1) {
      run.shape.insert(run.shape.begin(), static_cast<int64_t>(end - first));
      for (const int side : {0, 1})
        run.strides[side].insert(run.strides[side].begin(),
                                 gap(first + 1, side));
    }
    joined.push_back(std::move(run));
  }
  copies = std::move(joined);
}

class PassageMaker {
 public:
  PassageMaker(const Step& step, int rank)
      : step_(step), mesh_(step.source.mesh()), rank_(rank) {}

  Passage Make() && {
    const AxisSet wide = mesh_.wide_axes();
    const AxisSet axes = step_.axes & wide;
    if (step_.source.layout().Only(wide) == step_.target.layout().Only(wide)) {
      Keep(0);
    } else if (step_.kind == StepKind::kMakePartial) {
      passage_.fill =
          Padding(step_.target.layout().reduce, step_.target.dtype());
      if (KeepsValues(step_, rank_)) Keep(0);
    } else if (!Communicates(step_.kind) || axes.empty()) {
      Keep(0);
    } else if (step_.kind == StepKind::kAllGather) {
      Gather(Meet(step_.kind, axes));
    } else if (step_.kind == StepKind::kReduceScatter ||
               step_.kind == StepKind::kAllReduce) {
      Reduce(Meet(step_.kind, step_.move().reduced() & wide));
    } else {
      Trade(Meet(StepKind::kAllToAll, axes));
    }
    for (auto* copies : {&passage_.packed, &passage_.unpacked, &passage_.kept})
      JoinRuns(*copies);
    return std::move(passage_);
  }

 private:
  static int64_t SizeOn(const TensorSpec& spec, int rank) {
    return NumElements(spec.LocalShape(rank));
  }
  Overlap Between(int from, int to) const {
    return {step_.source.LocalRanges(from), step_.target.LocalRanges(to)};
  }
  Spot Term(int term) const {
    return {Overlap::kSecond, term * SizeOn(step_.target, rank_)};
  }

  void Keep(int term) {
    AddCopies(Between(rank_, rank_), {Overlap::kFirst, 0}, Term(term),
              passage_.kept);
  }

  std::vector<int> Meet(StepKind collective, AxisSet axes) {
    passage_.collective = collective;
    passage_.axes = axes;
    return mesh_.Group(rank_, axes);
  }

  // Pads each member's part to the largest of `spec`, and returns that size.
  int64_t Even(const TensorSpec& spec, const std::vector<int>& members) {
    int64_t most = 1;  // Not every collective takes an empty tensor.
    for (const int member : members)
      most = std::max(most, SizeOn(spec, member));
    passage_.received.assign(members.size(), most);
    passage_.sent = passage_.received;
    return most;
  }

  void Gather(const std::vector<int>& members) {
    const int64_t most = Even(step_.source, members);
    passage_.sent.resize(1);
    if (const int64_t size = SizeOn(step_.source, rank_); size > 0)
      passage_.packed = {FlatCopy(size)};
    for (int64_t i = 0; i < std::ssize(members); ++i)
      AddCopies(Between(members[i], rank_), {Overlap::kFirst, i * most},
                Term(0), passage_.unpacked);
  }

  void Reduce(const std::vector<int>& members) {
    const bool scatters = step_.kind == StepKind::kReduceScatter;
    const std::vector<int> takers = scatters ? members : std::vector{rank_};
    const int64_t most = Even(step_.target, takers);
    passage_.received.resize(1);
    for (int64_t i = 0; i < std::ssize(takers); ++i)
      AddCopies(Between(rank_, takers[i]), {Overlap::kFirst, 0},
                {Overlap::kSecond, i * most}, passage_.packed);
    if (const int64_t size = SizeOn(step_.target, rank_); size > 0)
      passage_.unpacked = {FlatCopy(size)};
  }

  // A rank's own part goes along only where that spares it copies.
  void Trade(const std::vector<int>& members) {
    const auto before = [&](int rank) {
      return step_.source.LocalRanges(rank);
    };
    absl::flat_hash_map<int, int> terms;
    for (const auto [rank, term] :
         step_.source.layout().HasWindows()
             ? SendersOfSpills(step_, before, rank_,
                               step_.target.LocalRanges(rank_))
             : SendersAlong(mesh_, rank_, passage_.axes,
                            step_.move().reduced())) {
      terms[rank] = term;
      passage_.terms = std::max(passage_.terms, term + 1);
    }
    int64_t sent = 0;
    int64_t received = 0;
    for (const int member : members) {
      passage_.sent.push_back(0);
      passage_.received.push_back(0);
      if (member == rank_ && step_.kind != StepKind::kAllToAll) {
        Keep(terms[rank_]);
        continue;
      }
      const Overlap out = Between(rank_, member);
      AddCopies(out, {Overlap::kFirst, 0}, {Overlap::kPacked, sent},
                passage_.packed);
      sent += passage_.sent.back() = out.size;
      const Overlap in = Between(member, rank_);
      AddCopies(in, {Overlap::kPacked, received}, Term(terms[member]),
                passage_.unpacked);
      received += passage_.received.back() = in.size;
    }
  }

  const Step& step_;
  const Mesh& mesh_;
  const int rank_;
  Passage passage_;
};

}  // namespace

Passage PassageOf(const Step& step, int rank) {
  return PassageMaker(step, rank).Make();
}

}  // namespace shardwise
