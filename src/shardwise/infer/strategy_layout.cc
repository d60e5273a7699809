// How a strategy lays each tensor, and whether it can.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/infer/strategy.h"
#include "shardwise/layout/spelling.h"
#include "shardwise/reshard/route.h"

namespace shardwise {

std::optional<Blocks> AlongDim(Blocks blocks, int64_t outer, int64_t inner) {
  if (blocks.kind() == Blocks::kFactor) {
    const int64_t factor = SaturatingMultiply(outer, blocks.factor());
    if (factor < 1 || factor > kMaxSplitFactor) return std::nullopt;
    return Blocks::Factor(factor);
  }
  if (outer != 1) return std::nullopt;
  std::vector<int64_t> sections = blocks.numbers();
  for (int64_t& size : sections) size = SaturatingMultiply(size, inner);
  return Blocks::Sections(sections);
}

std::optional<Blocks> AlongFactor(Blocks blocks, int64_t outer, int64_t inner) {
  if (blocks.kind() == Blocks::kFactor) {
    if (blocks.factor() % outer != 0) return std::nullopt;
    return Blocks::Factor(blocks.factor() / outer);
  }
  std::vector<int64_t> sections = blocks.numbers();
  for (int64_t& size : sections) {
    if (outer != 1 || size % inner != 0) return std::nullopt;
    size /= inner;
  }
  return Blocks::Sections(sections);
}

void ForEachFactor(
    const Declaration& declaration, const Dim& dim,
    absl::FunctionRef<void(int factor, int64_t outer, int64_t inner)> visit) {
  if (dim.own || dim.size == 0) return;
  int64_t outer = 1;
  for (const int factor : dim.factors()) {
    const int64_t size = declaration.factors[factor].size;
    // The members of groups are cut anywhere, and a summary has its own size.
    if (declaration.factors[factor].within >= 0 || size == 0 ||
        dim.size / outer % size != 0)
      return;
    visit(factor, outer, dim.size / outer / size);
    outer *= size;
  }
}

bool StrategySpace::DerivesBlocks(int tensor) const {
  return (has_compound_dims_ || has_own_dims_) && call_.op->interleaves &&
         absl::c_any_of(declaration().tensors[tensor].dims, [](const Dim& dim) {
           return dim.num_factors > 1 || dim.blocks.kind() == Blocks::kSections;
         });
}

bool StrategySpace::Interleaves(const Strategy& strategy) const {
  for (int id = 0; id < std::ssize(declaration().tensors); ++id) {
    if (DerivesBlocks(id) && !Used(strategy, id).IsPlain()) return true;
  }
  return !strategy.IsPlain();
}

AxisList StrategySpace::AxesOn(const Strategy& strategy, int tensor,
                               State state, int factor) const {
  AxisList axes;
  for (const int axis : strategy.orders[factor]) {
    if ((ChoiceOf(strategy, axis).tensors[tensor].*state).factor() == factor)
      axes.push_back(axis);
  }
  return axes;
}

AxisBlocks StrategySpace::BlocksOf(const Strategy& strategy, int factor) const {
  AxisBlocks blocks{};
  for (const int axis : strategy.orders[factor]) {
    if (ChoiceOf(strategy, axis).factor == factor)
      blocks[axis] = strategy.blocks[axis];
  }
  return blocks;
}

Layout StrategySpace::Spelled(const Strategy& strategy, int tensor, State state,
                              int& misfits) const {
  const TensorDecl& declared = declaration().tensors[tensor];
  Layout layout = Layout::Replicated(declared.dims.size());
  bool is_split = false;
  for (int axis = 0; axis < mesh().num_axes(); ++axis) {
    const AxisState along = ChoiceOf(strategy, axis).tensors[tensor].*state;
    is_split |= along.is_split();
    if (along.is_partial()) {
      layout.SetPartial(layout.partial | AxisSet::Of(axis), along.reduce());
    }
  }
  for (int d = 0; d < layout.num_dims && is_split; ++d) {
    for (const int factor : declared.dims[d].factors())
      layout.dims[d].Append(AxesOn(strategy, tensor, state, factor));
  }
  const bool is_plain = strategy.IsPlain();
  if (!has_compound_dims_ && !has_own_dims_ && is_plain) return layout;
  for (int d = 0; d < layout.num_dims; ++d) {
    const Dim& dim = declared.dims[d];
    if (dim.blocks.kind() == Blocks::kSections) {
      for (const int axis : layout.dims[d]) layout.SetBlocks(axis, dim.blocks);
    }
    if (layout.dims[d].empty() || (is_plain && dim.num_factors == 1)) continue;
    int64_t held = 1;
    ForEachFactor(declaration(), dim, [&](int factor, int64_t, int64_t inner) {
      const AxisList axes = AxesOn(strategy, tensor, state, factor);
      const AxisBlocks blocks = BlocksOf(strategy, factor);
      const int64_t size = declaration().factors[factor].size;
      for (const int axis : axes.Only(mesh().wide_axes())) {
        const std::optional<Blocks> found = AlongDim(blocks[axis], held, inner);
        misfits += !found || (held > 1 && size == 1) ? 1 : 0;
        layout.SetBlocks(axis, found.value_or(Blocks()));
      }
      held *= ShardIndices(size, axes, blocks, mesh(), 0).size();
    });
  }
  return layout;
}

Layout StrategySpace::LayoutOf(const Strategy& strategy, int tensor,
                               State state) const {
  int misfits = 0;
  Layout layout = Spelled(strategy, tensor, state, misfits);
  if (!layout.IsPlain())
    layout = Canonical(declaration().tensors[tensor].shape(), layout, mesh());
  return layout;
}

Layout StrategySpace::InWindows(int tensor, Layout layout,
                                Blocks::Kind kind) const {
  const TensorDecl& declared = declaration().tensors[tensor];
  if (!has_windows_ || (declared.producer < 0) != (kind == Blocks::kWindow))
    return layout;
  for (int d = 0; d < layout.num_dims; ++d) {
    const Blocks blocks = declared.dims[d].blocks;
    for (const int axis : blocks.is_window() ? layout.dims[d] : AxisList())
      layout.SetBlocks(axis, Blocks::Of(blocks.window(), kind));
  }
  return Canonical(declared.shape(), layout, mesh());
}

Layout StrategySpace::Made(const Strategy& strategy, int tensor) const {
  return InWindows(tensor, LayoutOf(strategy, tensor, &Choice::States::made),
                   Blocks::kSpill);
}

Layout StrategySpace::Read(const Strategy& strategy, int tensor) const {
  if (declaration().routing.ids != kAbsent &&
      declaration().tensors[tensor].producer < 0)
    return Made(strategy, tensor);
  return InWindows(tensor, Used(strategy, tensor), Blocks::kWindow);
}

double StrategySpace::FetchPrice(const Strategy& strategy,
                                 const CostModel* cost,
                                 const std::vector<bool>& live) const {
  double price = 0;
  if (!fetches()) return price;
  const Dispatch dispatch(*this, strategy);
  for (int id = 0; id < std::ssize(declaration().tensors); ++id) {
    if (!live.empty() && !live[id]) continue;
    const TensorDecl& tensor = declaration().tensors[id];
    if (dispatch.Moves(id)) {
      price += dispatch.Price(id, cost);
      continue;
    }
    const Layout from =
        tensor.producer < 0 ? Used(strategy, id) : Made(strategy, id);
    if (tensor.producer >= 0 && !from.HasWindows()) continue;
    price += Router(tensor.shape(), tensor.dtype, mesh(), cost)
                 .Price(from, Read(strategy, id));
  }
  return price;
}

void StrategySpace::AddOffers(int tensor, const Layout& layout,
                              Offers& offers) const {
  const TensorDecl& declared = declaration().tensors[tensor];
  for (const int axis : layout.blocked) {
    const Layout alone =
        Restricted(declared.shape(), layout, AxisSet::Of(axis), mesh());
    const auto add = [&](int factor, int64_t outer, int64_t inner) {
      for (const Blocks blocks : {layout.blocks[axis], alone.blocks[axis]}) {
        const Offer offer{factor, AxisSet::Of(axis),
                          AlongFactor(blocks, outer, inner).value_or(Blocks())};
        if (TakesBlocks(factor) && !offer.blocks.is_plain() &&
            !absl::c_linear_search(offers, offer))
          offers.push_back(offer);
      }
    };
    ForEachFactor(declaration(), declared.dims[layout.DimOf(axis)], add);
  }
}

bool StrategySpace::ForEachMix(Strategy& strategy, const Offers& offers,
                               absl::FunctionRef<bool()> visit,
                               int axis) const {
  if (offers.empty() || axis == mesh().num_axes()) return visit();
  bool goes_on = ForEachMix(strategy, offers, visit, axis + 1);
  for (const Offer& offer : offers) {
    if (!goes_on || !offer.axes.contains(axis) ||
        offer.factor != ChoiceOf(strategy, axis).factor)
      continue;
    strategy.blocks[axis] = offer.blocks;
    goes_on = ForEachMix(strategy, offers, visit, axis + 1);
  }
  strategy.blocks[axis] = {};
  return goes_on;
}

// Whether cutting the dim gives each rank what cutting its factors does. For
// (a b) with a = 3 and b = 4, two devices would get 6 and 6 of the dim, but 8
// and 4 by the factor. To cut b, all ranks must hold as much of a, or none.
bool StrategySpace::CutsAlongFactors(const Strategy& strategy, int tensor,
                                     const Dim& dim) const {
  bool agrees = true;
  bool is_alike = true;
  bool is_single = true;
  ForEachFactor(declaration(), dim, [&](int factor, int64_t, int64_t inner) {
    const auto check = [&](int axis, int64_t block) {
      const int parts = mesh().size(axis);
      agrees &= is_alike && (is_single || call_.op->interleaves) &&
                CeilDiv(block * inner, parts) == CeilDiv(block, parts) * inner;
    };
    const Shape lengths =
        FollowCuts(declaration().factors[factor].size,
                   AxesOn(strategy, tensor, &Choice::States::used, factor),
                   BlocksOf(strategy, factor), mesh(), check)
            .lengths;
    is_alike &= std::ssize(lengths) - absl::c_count(lengths, 0) == 1;
    is_single &= lengths[0] == 1;
  });
  return agrees;
}

bool StrategySpace::BlocksFit(const Strategy& strategy) const {
  for (int axis = 0; axis < mesh().num_axes(); ++axis) {
    if (strategy.blocks[axis].is_plain()) continue;
    const int factor = ChoiceOf(strategy, axis).factor;
    if (factor < 0 || !TakesBlocks(factor)) return false;
    Layout along = Layout::Replicated(1);
    along.dims[0] = strategy.orders[factor];
    for (const int other : along.dims[0])
      along.SetBlocks(other, BlocksOf(strategy, factor)[other]);
    if (!CheckBlocks({declaration().factors[factor].size}, along, mesh()).ok())
      return false;
  }
  for (int id = 0; id < std::ssize(declaration().tensors); ++id) {
    const TensorDecl& tensor = declaration().tensors[id];
    int misfits = 0;
    const Layout layout = Spelled(strategy, id, &Choice::States::used, misfits);
    if (misfits > 0 ||
        (!layout.IsPlain() &&
         !CheckBlocks(tensor.Masked(tensor.shape()), layout, mesh()).ok()))
      return false;
    for (int d = 0; d < layout.num_dims; ++d) {
      const Dim& dim = tensor.dims[d];
      if (layout.dims[d].empty() || dim.label() == tensor.per_part) continue;
      if (dim.unknown && dim.blocks.is_window()) return false;
      if (has_compound_dims_ && !CutsAlongFactors(strategy, id, dim))
        return false;
    }
  }
  return true;
}

bool StrategySpace::IsValid(const Strategy& strategy) const {
  for (int id = 0;
       has_several_reductions_ && id < std::ssize(declaration().tensors);
       ++id) {
    AxisState partial;
    for (int axis = 0; axis < mesh().num_axes(); ++axis) {
      const AxisState made = ChoiceOf(strategy, axis).tensors[id].made;
      if (!made.is_partial()) continue;
      if (partial.is_set() && partial != made) return false;
      partial = made;
    }
  }
  return (!has_compound_dims_ && !has_own_dims_ && strategy.IsPlain()) ||
         BlocksFit(strategy);
}

}  // namespace shardwise
