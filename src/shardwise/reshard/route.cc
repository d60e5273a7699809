#include "shardwise/reshard/route.h"

#include <utility>

#include "shardwise/base/arithmetic.h"
#include "shardwise/layout/spelling.h"
#include "shardwise/reshard/receipt.h"

namespace shardwise {
namespace {

// The leading axes of `list` that are in `wanted`.
AxisList LeadingIn(AxisList list, AxisSet wanted) {
  int count = 0;
  while (count < list.size() && wanted.contains(list[count])) ++count;
  return list.First(count);
}

bool BecomesPartial(const Layout& from, const Layout& to) {
  return !(to.partial - from.partial).empty();
}

}  // namespace

double Router::StepPrice(const Layout& from, const Layout& to) const {
  if (BecomesPartial(from, to)) return 0;
  const bool all_reduce = from.partial != to.partial && from.CutsAlike(to);
  const double bytes =
      static_cast<double>(BusiestReceipt(shape_, mesh_, from, to, all_reduce)) *
      element_size_;
  if (cost_ == nullptr) return bytes;
  const AxisSet axes = SpannedAxes(shape_, mesh_, from, to);
  return cost_->fabric ? cost_->fabric->Seconds(from, to, axes, bytes)
                       : cost_->Seconds(axes, bytes);
}

void Router::Extend(Route& route, const Layout& from, const Layout& to) const {
  if (from == to) return;
  route.price += StepPrice(from, to);
  if (keeps_stops_) route.stops.push_back(to);
}

// Lets `axis` cut a dim of `layout` that it divides. After `preferred_dim`, the
// best is one on which devices still hold part of what they want from `source`.
bool Router::SplitEvenly(Layout& layout, int axis, int preferred_dim,
                         const Layout& source) const {
  int best = -1;
  int best_score = 0;
  for (int d = 0; d < layout.num_dims; ++d) {
    const int score = d == preferred_dim          ? 3
                      : layout.Refines(source, d) ? 2
                                                  : 1;
    if (score > best_score &&
        Divides(mesh_.Count(layout.dims[d]) * mesh_.size(axis), shape_[d])) {
      best = d;
      best_score = score;
    }
  }
  if (best >= 0) layout.dims[best].push_back(axis);
  return best >= 0;
}

// The replicas of each target shard reduce a piece of it each, then gather:
//
//   P,R -> slice -> P,S(0) -> reduce_scatter -> S(0),S(0) -> all_gather -> R,R
//
// Without `spread`, they only keep the pieces that they hold already. A partial
// axis that cuts no pieces is all-reduced.
Router::Route Router::Reducing(const Layout& from, const Layout& to,
                               bool spread) const {
  const AxisSet replicas = mesh_.wide_axes() - to.used_axes();
  const AxisSet reduced = from.partial - to.partial;
  Layout pieces = to;
  for (int d = 0; d < to.num_dims; ++d) {
    if (!from.Refines(to, d)) continue;
    pieces.Append(d, LeadingIn(from.dims[d].From(to.dims[d].size()), replicas),
                  from);
  }
  if (spread) {
    const AxisSet rest = replicas - pieces.split_axes();
    for (AxisSet axes : {rest - reduced, rest & reduced}) {
      for (int axis : axes) SplitEvenly(pieces, axis, -1, from);
    }
  }
  Layout unreduced = pieces;
  unreduced.SetPartial(from.partial - pieces.split_axes(), from.reduce);
  Route route;
  Extend(route, from, unreduced);
  Extend(route, unreduced, pieces);
  Extend(route, pieces, to);
  return route;
}

Router::Route Router::Direct(const Layout& from, const Layout& to) const {
  if (from.partial == to.partial) {
    Route route;
    Extend(route, from, to);
    return route;
  }
  Route plain = Reducing(from, to, /*spread=*/false);
  if (to.used_axes() == mesh_.wide_axes()) return plain;
  Route spread = Reducing(from, to, /*spread=*/true);
  return spread.price < plain.price ? std::move(spread) : std::move(plain);
}

// Scatters over the fast axes first and gathers over them last, so that only a
// fraction of the tensor crosses the slow ones.
Router::Route Router::ByFastAxes(const Layout& from, const Layout& to,
                                 AxisSet fast) const {
  Layout scattered = from;
  for (int axis : (from.partial - to.partial) & fast) {
    if (SplitEvenly(scattered, axis, to.DimOf(axis), from)) {
      scattered.SetPartial(scattered.partial - AxisSet::Of(axis), from.reduce);
    }
  }
  Layout ungathered = to;
  for (int axis : fast - to.used_axes()) {
    SplitEvenly(ungathered, axis, scattered.DimOf(axis), scattered);
  }
  Route route;
  Extend(route, from, scattered);
  const Route middle = Direct(scattered, ungathered);
  route.stops.insert(route.stops.end(), middle.stops.begin(),
                     middle.stops.end());
  route.price += middle.price;
  Extend(route, ungathered, to);
  return route;
}

// Between layouts of which the second adds no partial axis.
Router::Route Router::Transfer(const Layout& from, const Layout& to) const {
  Route best = Direct(from, to);
  if (cost_ == nullptr || best.price == 0) return best;
  unsigned tried = 1;  // A bit for each size of `fast`, which fixes the set.
  for (int slow : mesh_.wide_axes()) {
    AxisSet fast;
    for (int axis : mesh_.wide_axes()) {
      if (cost_->bandwidth[axis] > cost_->bandwidth[slow]) fast.insert(axis);
    }
    if ((tried >> fast.size() & 1) != 0) continue;
    tried |= 1U << fast.size();
    Route route = ByFastAxes(from, to, fast);
    if (route.price < best.price) best = std::move(route);
  }
  return best;
}

Router::Route Router::Find(const Layout& from, const Layout& to) const {
  const bool same_reduction = from.partial.empty() || from.reduce == to.reduce;
  const AxisSet kept = same_reduction ? from.partial & to.partial : AxisSet();
  const AxisSet fresh = to.partial - kept;
  if (fresh.empty()) return Transfer(from, to);

  // Shards along the new partial axes stay shards, and are padded last. The
  // average has no identity to pad with.
  const bool pads = to.reduce != Reduce::kAvg;
  Layout unpadded = to;
  unpadded.SetPartial(kept, to.reduce);
  for (int d = 0; pads && d < to.num_dims; ++d) {
    Layout alike = unpadded;
    alike.Append(d, from.dims[d].Only(fresh), from);
    unpadded.dims[d] = alike.dims[d];
    if (CheckBlocks(shape_, alike, mesh_).ok()) unpadded = alike;
  }
  Route last = Transfer(from, unpadded);
  Extend(last, unpadded, to);
  if (!pads || !same_reduction || last.price == 0) return last;

  // Or they are padded first, where the target then only slices the dim.
  const Layout outer = from.Only(mesh_.wide_axes() - fresh);
  AxisSet padding;
  for (int d = 0; d < to.num_dims; ++d) {
    if (from.Refines(outer, d) && to.Refines(outer, d) &&
        to.dims[d] != outer.dims[d]) {
      padding |= from.dims[d].ToSet() & fresh;
    }
  }
  if (padding.empty()) return last;
  Layout padded = from.Only(mesh_.wide_axes() - padding);
  padded.SetPartial(from.partial | padding, to.reduce);
  Route first = Find(padded, to);
  if (keeps_stops_) first.stops.insert(first.stops.begin(), padded);
  return first.price < last.price ? std::move(first) : std::move(last);
}

Router::Route Router::FindOnWideAxes(const Layout& from,
                                     const Layout& to) const {
  Layout source = from.Only(mesh_.wide_axes());
  Layout target = to.Only(mesh_.wide_axes());
  Align(shape_, source, target, mesh_);
  return Find(source, target);
}

double Router::Price(const Layout& from, const Layout& to) const {
  if (from == to) return 0;
  if (mesh_.wide_axes().size() != mesh_.num_axes() || !from.IsPlain() ||
      !to.IsPlain()) {
    if (!from.HasWindows() && !to.HasWindows())
      return FindOnWideAxes(from, to).price;
    return StepPrice(from.Only(mesh_.wide_axes()), to.Only(mesh_.wide_axes()));
  }
  if (cost_ == nullptr && from.partial == to.partial &&
      from.reduce == to.reduce) {
    return StepPrice(from, to);
  }
  return Find(from, to).price;
}

// Names one step of a route. A slice goes first if a named collective can then
// do the rest.
void Router::AddMoves(const Layout& from, const Layout& to,
                      std::vector<Move>& moves) const {
  if (BecomesPartial(from, to)) {
    moves.push_back(
        {StepKind::kMakePartial, from, to, to.partial - from.partial});
    return;
  }
  const AxisSet unused = mesh_.wide_axes() - from.used_axes();
  Layout sliced = from;
  Layout target = to;
  Align(shape_, sliced, target, mesh_);
  for (int d = 0; d < from.num_dims; ++d) {
    if (!target.Refines(sliced, d)) continue;
    sliced.Append(d,
                  LeadingIn(target.dims[d].From(sliced.dims[d].size()), unused),
                  target);
  }
  sliced = Canonical(shape_, sliced, mesh_);
  const Change change(shape_, mesh_, sliced, to);
  StepKind kind = StepKind::kAllGather;
  for (const StepKind next :
       {StepKind::kAllToAll, StepKind::kAllReduce, StepKind::kReduceScatter,
        StepKind::kPermute, StepKind::kExchange}) {
    if (!change.IsA(kind)) kind = next;
  }
  if (kind == StepKind::kExchange ||
      (!sliced.IsPlain() &&
       !Change(shape_, mesh_, from, sliced).IsA(StepKind::kSlice))) {
    kind = StepKind::kExchange;
    sliced = from;
  }
  if (sliced != from) {
    moves.push_back(
        {StepKind::kSlice, from, sliced, sliced.split_axes() & unused});
  }
  if (sliced != to) {
    moves.push_back({kind, sliced, to, SpannedAxes(shape_, mesh_, sliced, to)});
  }
}

Move Router::WindowMove(const Layout& from, const Layout& to) const {
  const Layout source = from.Only(mesh_.wide_axes());
  const Layout target = to.Only(mesh_.wide_axes());
  const bool travels =
      BusiestReceipt(shape_, mesh_, source, target, /*all_reduce=*/false) > 0;
  return {travels ? StepKind::kExchange : StepKind::kSlice, from, to,
          SpannedAxes(shape_, mesh_, source, target)};
}

std::vector<Move> Router::Moves(const Layout& from, const Layout& to) const {
  std::vector<Move> moves;
  if (from == to) return moves;
  if (from.HasWindows() || to.HasWindows()) return {WindowMove(from, to)};
  Layout last = from.Only(mesh_.wide_axes());
  Router keeping = *this;
  keeping.keeps_stops_ = true;
  for (const Layout& stop : keeping.FindOnWideAxes(from, to).stops) {
    const Layout next = Canonical(shape_, stop, mesh_);
    AddMoves(last, next, moves);
    last = next;
  }
  // Axes of size 1 change nothing but the label, which the ends take over.
  if (moves.empty()) {
    moves.push_back(
        {BecomesPartial(from, to) ? StepKind::kMakePartial : StepKind::kSlice});
  }
  moves.front().from = from;
  moves.back().to = to;
  return moves;
}

}  // namespace shardwise
