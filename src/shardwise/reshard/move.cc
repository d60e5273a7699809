#include "shardwise/reshard/move.h"

#include <array>

#include "shardwise/base/arithmetic.h"
#include "shardwise/layout/spelling.h"

namespace shardwise {
namespace {

// How many of the first axes of dim `d` cut it at the same places in both.
int SameCuts(const Layout& from, const Layout& to, int d, const Mesh& mesh) {
  const AxisList source = from.dims[d];
  const AxisList target = to.dims[d];
  int count = 0;
  while (count < source.size() && count < target.size() &&
         mesh.size(source[count]) == mesh.size(target[count]) &&
         from.blocks[source[count]] == to.blocks[target[count]])
    ++count;
  return count;
}

AxisSet AlignedSpan(const Layout& from, const Layout& to, const Mesh& mesh) {
  AxisSet axes = from.partial - to.partial;
  for (int d = 0; d < from.num_dims; ++d) {
    const AxisList source = from.dims[d];
    if (source.empty()) continue;
    // An axis stays out of it if it cuts the same chunks on both sides.
    const int same = SameCuts(from, to, d, mesh);
    for (int i = 0; i < source.size(); ++i) {
      if (i >= same || source[i] != to.dims[d][i]) axes.insert(source[i]);
    }
  }
  return axes;
}

}  // namespace

absl::string_view Name(StepKind kind) {
  static constexpr std::array<absl::string_view, 12> kNames = {
      "kernel",         "slice",      "make_partial", "all_gather",
      "reduce_scatter", "all_reduce", "all_to_all",   "permute",
      "exchange",       "transfer",   "dispatch",     "accumulate"};
  return kNames[static_cast<size_t>(kind)];
}

AxisSet SpannedAxes(absl::Span<const int64_t> shape, const Mesh& mesh,
                    const Layout& from, const Layout& to) {
  if (from.IsPlain() && to.IsPlain()) return AlignedSpan(from, to, mesh);
  Layout source = Canonical(shape, from, mesh);
  Layout target = Canonical(shape, to, mesh);
  Align(shape, source, target, mesh);
  return AlignedSpan(source, target, mesh);
}

Change::Change(absl::Span<const int64_t> shape, const Mesh& mesh, Layout from,
               Layout to)
    : reduced(from.partial - to.partial),
      permutes(from.split_axes() == to.split_axes()) {
  Align(shape, from, to, mesh);
  for (int d = 0; d < from.num_dims; ++d) {
    const AxisList source = from.dims[d];
    const AxisList target = to.dims[d];
    nested &= from.Refines(to, d) || to.Refines(from, d);
    lost |= source.From(target.size()).ToSet();
    gained |= target.From(source.size()).ToSet();
    const int parts = mesh.Count(source);
    permutes &=
        parts == mesh.Count(target) &&
        ((from.IsPlain(d) && to.IsPlain(d) && Divides(parts, shape[d])) ||
         SameCuts(from, to, d, mesh) == source.size());
  }
}

bool Change::IsA(StepKind kind) const {
  switch (kind) {
    case StepKind::kSlice:
      return nested && (reduced | lost).empty();
    case StepKind::kAllGather:
      return nested && (reduced | gained).empty();
    case StepKind::kAllToAll:
      return nested && reduced.empty() && gained == lost;
    case StepKind::kReduceScatter:
      return nested && lost.empty() && gained == reduced;
    case StepKind::kAllReduce:
      return nested && (lost | gained).empty();
    case StepKind::kPermute:
      return permutes && reduced.empty();
    default:
      return kind == StepKind::kExchange;
  }
}

}  // namespace shardwise
