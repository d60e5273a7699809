#include "shardwise/reshard/receipt.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <set>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/layout/spelling.h"

namespace shardwise {
namespace {

// The elements that a rank's new shard takes, and how many of them it holds.
struct Need {
  int64_t wanted = 1;
  int64_t held = 1;

  void Times(Need dim) {
    wanted = SaturatingMultiply(wanted, dim.wanted);
    held *= dim.held;
  }
  // It wants `terms` terms, and holds one.
  int64_t Receipt(int terms) const {
    return SaturatingAdd(SaturatingMultiply(wanted, terms - 1), wanted - held);
  }
  auto operator<=>(const Need&) const = default;
};

// The other terms of its own chunk, then every other chunk.
int64_t AllReduceReceipt(int64_t elements, int terms, int index) {
  const int64_t chunk = Chunk({0, elements}, terms, index).size;
  return SaturatingAdd(SaturatingMultiply(chunk, terms - 1), elements - chunk);
}

Need DimNeed(int64_t size, int d, const Mesh& mesh, const Layout& from,
             const Layout& to, int rank) {
  if (from.IsPlain(d) && to.IsPlain(d)) {
    const Range has = ShardRange(size, from.dims[d], mesh, rank);
    const Range wants = ShardRange(size, to.dims[d], mesh, rank);
    const int64_t start = std::max(has.start, wants.start);
    return {wants.size,
            std::max<int64_t>(std::min(has.end(), wants.end()) - start, 0)};
  }
  const Indices has = ShardIndices(size, from.dims[d], from.blocks, mesh, rank);
  const Indices wants = ShardIndices(size, to.dims[d], to.blocks, mesh, rank);
  const bool nested = from.Refines(to, d) || to.Refines(from, d);
  return {wants.size(),
          nested ? std::min(has.size(), wants.size()) : has.CountCommon(wants)};
}

Need NeedOf(absl::Span<const int64_t> shape, const Mesh& mesh,
            const Layout& from, const Layout& to, int rank) {
  Need need;
  for (int d = 0; d < from.num_dims; ++d)
    need.Times(DimNeed(shape[d], d, mesh, from, to, rank));
  return need;
}

// That of the busiest device, if the layouts are plain and every dim that
// changes is even. Where the axes of a dim diverge, some device holds nothing.
std::optional<Need> EvenNeed(absl::Span<const int64_t> shape, const Mesh& mesh,
                             const Layout& from, const Layout& to) {
  if (!from.IsPlain() || !to.IsPlain()) return std::nullopt;
  Need need;
  for (size_t d = 0; d < shape.size(); ++d) {
    const AxisList source = from.dims[d];
    const AxisList target = to.dims[d];
    const int parts = mesh.Count(target);
    const int64_t size = CeilDiv(shape[d], parts);
    int64_t held = size;
    if (source != target) {
      const int had = mesh.Count(source);
      if (size * parts != shape[d] || !Divides(had, shape[d]))
        return std::nullopt;
      if (!target.StartsWith(source))
        held = source.StartsWith(target) ? FloorDiv(shape[d], had) : 0;
    }
    need.wanted *= size;
    need.held *= held;
  }
  return need;
}

// An axis that cuts evenly ties digits of an index to digits of its coordinate:
// index % high / low is coordinate / place % (high / low).
struct Digit {
  int axis;
  int64_t place;
  int64_t low;
  int64_t high;
};
using Digits = absl::InlinedVector<Digit, kMaxMeshAxes>;

// Lowest first. Null unless they describe the whole cut.
std::optional<Digits> DigitsOf(int64_t size, int d, const Mesh& mesh,
                               const Layout& layout) {
  Digits digits;
  for (const int axis : layout.dims[d]) {
    const Blocks blocks = layout.blocks[axis];
    const int parts = mesh.size(axis);
    if (parts == 1) continue;
    if (blocks.kind() != Blocks::kFactor || size <= 0 ||
        !Divides(blocks.factor() * parts, size))
      return std::nullopt;
    const int64_t block = FloorDiv(size, blocks.factor());
    size = FloorDiv(size, parts);
    // It sees an index without the digits so far, so it may straddle them.
    Digit own{axis, 1, FloorDiv(block, parts), block};
    auto* next = digits.begin();
    for (; next != digits.end() && next->low < own.high; ++next) {
      if (!Divides(next->low, own.high)) return std::nullopt;
      if (own.low < next->low) {
        if (!Divides(own.low, next->low)) return std::nullopt;
        next = digits.insert(next, {axis, own.place, own.low, next->low}) + 1;
        own.place *= FloorDiv(next->low, own.low);
        own.low = next->low;
      }
      if (!Divides(next->low, own.low)) return std::nullopt;
      own.low *= FloorDiv(next->high, next->low);
      own.high *= FloorDiv(next->high, next->low);
    }
    if (next != digits.end() && !Divides(own.high, next->low))
      return std::nullopt;
    digits.insert(next, own);
  }
  return digits;
}

// Along a dim that both sides cut by digits, all ranks have one need, unless
// they tie one digit in two ways. The target's axis then has a coordinate at
// which a rank holds nothing, whatever its others are.
std::optional<Need> DigitNeed(int64_t size, int d, const Mesh& mesh,
                              const Layout& from, const Layout& to) {
  const std::optional<Digits> had = DigitsOf(size, d, mesh, from);
  const std::optional<Digits> wanted = DigitsOf(size, d, mesh, to);
  if (!had || !wanted) return std::nullopt;
  const auto chain = [](int64_t a, int64_t b) {
    return Divides(std::min(a, b), std::max(a, b));
  };
  const int64_t length = FloorDiv(size, mesh.Count(to.dims[d]));
  Need need{length, length};
  for (const Digit& a : *had) {
    int64_t parts = FloorDiv(a.high, a.low);
    for (const Digit& b : *wanted) {
      if (!chain(a.low, b.low) || !chain(a.low, b.high) ||
          !chain(a.high, b.low) || !chain(a.high, b.high))
        return std::nullopt;
      if (a.high <= b.low || b.high <= a.low) continue;
      if (a.axis != b.axis ||
          __int128{a.low} * b.place != __int128{b.low} * a.place)
        return Need{length, 0};
      parts = FloorDiv(
          parts, FloorDiv(std::min(a.high, b.high), std::max(a.low, b.low)));
    }
    need.held = FloorDiv(need.held, parts);
  }
  return need;
}

// Finds the largest receipt on other shards, mostly without visiting every
// rank.
class BusiestRank {
 public:
  BusiestRank(absl::Span<const int64_t> shape, const Mesh& mesh,
              const Layout& from, const Layout& to)
      : shape_(shape.begin(), shape.end()),
        mesh_(mesh),
        from_(from),
        to_(to),
        terms_(mesh.Count(from.partial - to.partial)) {
    for (int d = 0; d < from.num_dims; ++d) {
      const std::optional<Need> need = DigitNeed(shape[d], d, mesh, from, to);
      if (!need) continue;
      even_.Times(*need);
      shape_[d] = 1;
      for (Layout* layout : {&from_, &to_}) {
        for (const int axis : std::exchange(layout->dims[d], {}))
          layout->SetBlocks(axis, Blocks());
      }
    }
  }

  // Where the shards nest, a receipt depends on their lengths alone. Where
  // plain ones do not, one of the same ranks nearly always holds none of a
  // largest shard, and the scan of all then ends at its first step.
  int64_t Find() {
    const Need first = Try(0);
    if (first.held == 0) return largest_;
    Align(shape_, from_, to_, mesh_);
    // A dim that both sides cut alike scales every receipt by the length of
    // the shard, which is greatest at coordinate 0. Only the others count.
    bool nested = true;
    for (const Layout* layout : {&to_, &from_}) {
      for (int d = 0; d < layout->num_dims; ++d) {
        if (from_.CutsAlike(to_, d) || layout->dims[d].empty()) continue;
        nested &= from_.Refines(to_, d) || to_.Refines(from_, d);
        FollowCuts(shape_[d], layout->dims[d], layout->blocks, mesh_,
                   [this](int axis, int64_t block) { Note(axis, block); });
      }
    }
    Visit(0, 0, first, /*every=*/false);
    if (!nested) Visit(0, 0, first, /*every=*/true);
    return largest_;
  }

 private:
  void Note(int axis, int64_t block) {
    auto& coordinates = telling_[axis];
    const auto add = [&](int coordinate) {
      if (coordinate > 0 &&
          std::ranges::find(coordinates, coordinate) == coordinates.end())
        coordinates.push_back(coordinate);
    };
    if (coordinates.empty()) axes_.push_back(axis);
    add(mesh_.size(axis) - 1);
    for (const int coordinate : TellingCoordinates(block, mesh_.size(axis)))
      add(coordinate);
    add(1);
  }

  Need Try(int rank) {
    Need need = NeedOf(shape_, mesh_, from_, to_, rank);
    need.Times(even_);
    largest_ = std::max(largest_, need.Receipt(terms_));
    return need;
  }

  // `rank` has been tried, and gave `need`. Its axes from `depth` on are at 0,
  // which gives the largest target shard.
  void Visit(int depth, int rank, Need need, bool every) {
    const int64_t most = SaturatingMultiply(need.wanted, terms_);
    if (depth == std::ssize(axes_) || most <= largest_) return;
    const int axis = axes_[depth];
    const int64_t count =
        every ? mesh_.size(axis) - 1 : std::ssize(telling_[axis]);
    Visit(depth + 1, rank, need, every);
    for (int i = 0; i < count && most > largest_; ++i) {
      const int other =
          rank + (every ? i + 1 : telling_[axis][i]) * mesh_.stride(axis);
      Visit(depth + 1, other, Try(other), every);
    }
  }

  // Without the dims that `even_` stands for.
  Shape shape_;
  const Mesh& mesh_;
  Layout from_;
  Layout to_;
  Need even_;
  const int terms_;
  absl::InlinedVector<int, kMaxMeshAxes>
      axes_;  // The target's first, outermost first.
  // By axis, the coordinates other than 0 at which something changes.
  std::array<absl::InlinedVector<int, 6>, kMaxMeshAxes> telling_;
  int64_t largest_ = 0;
};

// The distinct needs along a dim that has a window on one side. In a spill, a
// rank wants each of its elements once for each rank that has a term of it.
std::set<Need> WindowNeeds(int64_t size, int d, const Mesh& mesh,
                           const Layout& from, const Layout& to) {
  const AxisList axes = to.dims[d];
  const bool spills = from.WindowOf(d).is_window();
  const Window window = (spills ? from : to).WindowOf(d).window();
  std::vector<std::pair<Range, Range>> parts;  // Of the dim and of the result.
  for (const int rank : mesh.Group(0, axes.ToSet())) {
    parts.emplace_back(ShardRange(size, axes, mesh, rank),
                       ShardRange(window.size, axes, mesh, rank));
  }
  const auto end_of = [](const auto& part) { return part.first.end(); };
  std::ranges::sort(parts, {}, [&](const auto& part) {
    return std::pair(end_of(part), part.first.start);
  });
  std::vector<Need> needs(parts.size(), Need{0, 0});
  for (size_t i = 0; i < parts.size(); ++i) {
    const Indices read = WindowIndices(size, window, parts[i].second);
    needs[i].held = read.CountCommon(Indices(parts[i].first));
    if (!spills) needs[i].wanted = read.size();
    for (int64_t place = 0; spills && place < read.size();) {
      const auto owner =
          std::ranges::upper_bound(parts, read.At(place), {}, end_of);
      const int64_t next = read.Below(end_of(*owner));
      needs[owner - parts.begin()].wanted += next - std::exchange(place, next);
    }
  }
  return {needs.begin(), needs.end()};
}

// No axis changes its dim, so each dim's need may be chosen by itself.
int64_t WindowReceipt(absl::Span<const int64_t> shape, const Mesh& mesh,
                      const Layout& from, const Layout& to) {
  std::set<Need> needs = {Need()};
  for (int d = 0; d < from.num_dims; ++d) {
    std::set<Need> deeper;
    for (const Need dim : from.CutsAlike(to, d)
                              ? std::set{DimNeed(shape[d], d, mesh, to, to, 0)}
                              : WindowNeeds(shape[d], d, mesh, from, to)) {
      for (Need need : needs) {
        need.Times(dim);
        deeper.insert(need);
      }
    }
    needs = std::move(deeper);
  }
  int64_t largest = 0;
  for (const Need need : needs) largest = std::max(largest, need.Receipt(1));
  return largest;
}

int64_t InBytes(int64_t elements, const TensorSpec& tensor) {
  if (elements > 0 && !IsKnown(tensor.shape())) return kUnknown;
  return SaturatingMultiply(elements, SizeOf(tensor.dtype()));
}

}  // namespace

int64_t BusiestReceipt(absl::Span<const int64_t> shape, const Mesh& mesh,
                       const Layout& from, const Layout& to, bool all_reduce) {
  const int terms = mesh.Count(from.partial - to.partial);
  const std::optional<Need> even = EvenNeed(shape, mesh, from, to);
  if (all_reduce) {
    const Need need = even ? *even : NeedOf(shape, mesh, from, to, 0);
    return AllReduceReceipt(need.wanted, terms, 0);
  }
  if (even) return even->Receipt(terms);
  if (from.HasWindows() || to.HasWindows())
    return WindowReceipt(shape, mesh, from, to);
  return BusiestRank(shape, mesh, from, to).Find();
}

int64_t ReceivedBytes(const TensorSpec& tensor, const Move& move, int rank) {
  if (!Communicates(move.kind)) return 0;
  const Mesh& mesh = tensor.mesh();
  const Need need = NeedOf(tensor.shape(), mesh, move.from, move.to, rank);
  const int terms = mesh.Count(move.reduced());
  return InBytes(move.kind == StepKind::kAllReduce
                     ? AllReduceReceipt(need.wanted, terms,
                                        mesh.IndexInGroup(rank, move.axes))
                     : need.Receipt(terms),
                 tensor);
}

int64_t LargestReceipt(const TensorSpec& tensor, const Move& move) {
  if (!Communicates(move.kind)) return 0;
  const Mesh& mesh = tensor.mesh();
  return InBytes(BusiestReceipt(WithStandIns(tensor.shape(), mesh), mesh,
                                move.from.Only(mesh.wide_axes()),
                                move.to.Only(mesh.wide_axes()),
                                move.kind == StepKind::kAllReduce),
                 tensor);
}

int64_t TransferReceipt(const TensorSpec& source, const TensorSpec& target) {
  const Mesh& from = source.mesh();
  const Mesh& to = target.mesh();
  Shape shape = source.shape();
  std::ranges::replace(shape, kUnknown,
                       std::lcm<int64_t>(from.num_devices(), to.num_devices()));
  absl::flat_hash_map<int64_t, int> ranks;
  for (int rank = 0; rank < from.num_devices(); ++rank)
    ranks[from.process_id(rank)] = rank;
  const AxisSet terms = source.layout().partial;
  const AxisSet kept = target.layout().partial;
  int64_t largest = 0;
  for (int rank = 0; rank < to.num_devices(); ++rank) {
    const Region wanted = ShardRegion(shape, target.layout(), to, rank);
    Need need{NumElements(ShapeOf(wanted)), 0};
    const auto own = ranks.find(to.process_id(rank));
    if (own != ranks.end() &&
        (kept.empty() || from.IndexInGroup(own->second, terms) ==
                             to.IndexInGroup(rank, kept))) {
      const Region held =
          ShardRegion(shape, source.layout(), from, own->second);
      need.held = 1;
      for (size_t d = 0; d < held.size(); ++d)
        need.held =
            SaturatingMultiply(need.held, held[d].CountCommon(wanted[d]));
    }
    largest =
        std::max(largest, need.Receipt(kept.empty() ? from.Count(terms) : 1));
  }
  return InBytes(largest, source);
}

}  // namespace shardwise
