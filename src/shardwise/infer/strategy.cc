#include "shardwise/infer/strategy.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

// Those of a block at which column - row <= gap.
double PointsUpTo(double gap, Range rows, Range columns) {
  const auto width = static_cast<double>(columns.size);
  // In all the rows before `row`, back to the first that has any.
  const auto before = [&](int64_t row) {
    const double reach =
        std::max(static_cast<double>(row - columns.start) + gap, 0.0);
    const double rising = std::min(reach, width);
    return rising * (rising + 1) / 2 + (reach - rising) * width;
  };
  return before(rows.end()) - before(rows.start);
}

}  // namespace

absl::StatusOr<StrategySpace> StrategySpace::Create(
    OpCall call, absl::Span<const Reduce> also_carried) {
  absl::InlinedVector<Reduce, 8> carried = {Reduce::kSum};
  for (Reduce reduce : also_carried) {
    if (!absl::c_linear_search(carried, reduce)) carried.push_back(reduce);
  }
  absl::c_sort(carried);
  auto choices = ListChoices(call.declaration, carried);
  if (!choices.ok()) return WithContext(choices.status(), call.op->name);
  return StrategySpace(std::move(call), *std::move(choices));
}

absl::StatusOr<StrategySpace> StrategySpace::CreateForIds(OpCall call) {
  return Create(std::move(call), {Reduce::kAvg, Reduce::kMax, Reduce::kMin,
                                  Reduce::kProd, Reduce::kAny, Reduce::kAll});
}

StrategySpace::StrategySpace(OpCall&& call,
                             std::shared_ptr<const std::vector<Choice>> listed)
    : call_(std::move(call)), choices_(std::move(listed)) {
  if (!call_.op->interleaves) contiguous_ = ~FactorSet{0};
  const auto keep_contiguous = [&](int factor) {
    if (factor >= 0) contiguous_ |= FactorSet{1} << factor;
  };
  for (int f = 0; f < std::ssize(declaration().factors); ++f) {
    const int within = declaration().factors[f].within;
    if (within >= 0) keep_contiguous(f);
    keep_contiguous(within);
  }
  for (const TensorDecl& tensor : declaration().tensors) {
    keep_contiguous(tensor.per_part);
    for (const Dim& dim : tensor.dims) {
      if (dim.own) {
        keep_contiguous(dim.label());
        has_own_dims_ = true;
        has_windows_ |= dim.blocks.is_window();
      } else if (dim.label() != tensor.per_part) {
        has_compound_dims_ |=
            dim.num_factors > 1 ||
            (dim.num_factors == 1 &&
             dim.size != declaration().factors[dim.label()].size);
      }
    }
  }
  const std::vector<Stage>& stages = declaration().stages;
  if (absl::c_any_of(stages, std::mem_fn(&Stage::optional))) {
    const auto is_optional = [&](int id) {
      return id != kAbsent && declaration().tensors[id].producer >= 0 &&
             stages[declaration().tensors[id].producer].optional;
    };
    for (const Stage& stage : stages) {
      auto& [plain, merging] = variants_.emplace_back(std::array{stage, stage});
      plain.inputs.erase(absl::c_find_if(plain.inputs, is_optional),
                         plain.inputs.end());
      if (!stage.merging_kernel.empty()) merging.kernel = stage.merging_kernel;
    }
  }
  for (const Stage& stage : stages)
    has_several_reductions_ |= stage.reduce != Reduce::kSum;
  for (const Choice& choice : choices())
    has_several_reductions_ |= choice.carried > Reduce::kSum;
}

Strategy StrategySpace::Unsplit() const {
  Strategy strategy;
  strategy.choices.fill(
      absl::c_find_if(choices(), std::mem_fn(&Choice::replicates)) -
      choices().begin());
  SetDefaultOrders(strategy);
  return strategy;
}

AxisList StrategySpace::StageAxes(const Strategy& strategy, int stage,
                                  int factor) const {
  AxisList axes;
  if (!HasFactor(declaration().stages[stage].factors, factor)) return axes;
  for (int axis : strategy.orders[factor]) {
    if (Arrival(strategy, axis, factor) <= stage) axes.push_back(axis);
  }
  return axes;
}

Indices StrategySpace::StageIndices(const Strategy& strategy, int stage,
                                    int factor, int rank) const {
  return ShardIndices(declaration().factors[factor].size,
                      StageAxes(strategy, stage, factor),
                      BlocksOf(strategy, factor), mesh(), rank);
}

AxisList StrategySpace::PartAxes(const Strategy& strategy, int tensor) const {
  const TensorDecl& declared = declaration().tensors[tensor];
  if (declared.per_part < 0) return {};
  return StageAxes(strategy, declared.producer, declared.per_part);
}

Shape StrategySpace::ShapeOf(const Strategy& strategy, int tensor) const {
  const TensorDecl& declared = declaration().tensors[tensor];
  Shape shape = declared.shape();
  for (size_t d = 0; declared.per_part >= 0 && d < shape.size(); ++d) {
    if (declared.dims[d].label() == declared.per_part)
      shape[d] = SaturatingMultiply(shape[d],
                                    mesh().Count(PartAxes(strategy, tensor)));
  }
  return shape;
}

const Stage* StrategySpace::Running(const Strategy& strategy, int stage) const {
  const Stage& declared = declaration().stages[stage];
  if (variants_.empty()) return &declared;
  const auto is_split = [&](int id) {
    return id != kAbsent && mesh().Count(PartAxes(strategy, id)) > 1;
  };
  if (declared.optional && !is_split(declared.output)) return nullptr;
  return &variants_[stage][absl::c_any_of(declared.inputs, is_split) ? 1 : 0];
}

double StrategySpace::StageFlops(const Strategy& strategy, int stage) const {
  const Stage& declared = declaration().stages[stage];
  const double flops = StageWork(strategy, stage) * declared.flops;
  const Band& band = declared.band;
  if (band.row < 0 || flops == 0) return flops;
  const auto held = [&](int factor, int rank) {
    return StageIndices(strategy, stage, factor, rank);
  };
  const AxisSet axes = StageAxes(strategy, stage, band.row).ToSet() |
                       StageAxes(strategy, stage, band.column).ToSet();
  double most = 0;
  for (const int rank : mesh().Group(0, axes)) {
    double points = 0;
    for (const Range columns : held(band.column, rank).ranges()) {
      for (const Range rows : held(band.row, rank).ranges()) {
        points += PointsUpTo(band.high, rows, columns) -
                  PointsUpTo(band.low - 1, rows, columns);
      }
    }
    most = std::max(most, points);
  }
  return flops / static_cast<double>(held(band.row, 0).size()) /
         static_cast<double>(held(band.column, 0).size()) * most;
}

double StrategySpace::StageWork(const Strategy& strategy, int stage) const {
  if (Running(strategy, stage) == nullptr) return 0;
  const bool is_plain = strategy.IsPlain();
  double work = 1;
  for (FactorSet rest = declaration().stages[stage].factors; rest != 0;
       rest &= rest - 1) {
    const int factor = std::countr_zero(rest);
    if (!is_plain && TakesBlocks(factor)) {
      work *=
          static_cast<double>(StageIndices(strategy, stage, factor, 0).size());
      continue;
    }
    const int parts = mesh().Count(StageAxes(strategy, stage, factor));
    const Factor& declared = declaration().factors[factor];
    // The members of all local groups are cut together.
    int64_t groups = 1;
    if (declared.within >= 0) {
      groups = std::max<int64_t>(
          CeilDiv(declaration().factors[declared.within].size,
                  mesh().Count(StageAxes(strategy, stage, declared.within))),
          1);
    }
    const int64_t size = groups * declared.size;
    work *= static_cast<double>(parts == 1 ? size : CeilDiv(size, parts));
    if (groups > 1) work /= static_cast<double>(groups);
  }
  return work;
}

int StrategySpace::Arrival(const Strategy& strategy, int axis,
                           int factor) const {
  const Choice& choice = ChoiceOf(strategy, axis);
  if (choice.dispatches())
    return choice.factor == factor
               ? static_cast<int>(declaration().stages.size())
               : 0;
  if (choice.factor == factor) return 0;
  return declaration().tensors[choice.scattered].producer + 1;
}

void StrategySpace::SetDefaultOrders(Strategy& strategy) const {
  strategy.orders.assign(declaration().factors.size(), AxisList());
  FactorSet scattered = 0;
  for (int axis = 0; axis < mesh().num_axes(); ++axis) {
    const Choice& choice = ChoiceOf(strategy, axis);
    if (choice.factor >= 0) strategy.orders[choice.factor].push_back(axis);
    if (const int factor = choice.second_factor(); factor >= 0) {
      strategy.orders[factor].push_back(axis);
      scattered |= FactorSet{1} << factor;
    }
    if (choice.dispatches()) scattered |= FactorSet{1} << choice.factor;
  }
  for (; scattered != 0; scattered &= scattered - 1) {
    const int factor = std::countr_zero(scattered);
    strategy.orders[factor] = OrderLike(strategy, factor, AxisList());
  }
}

AxisList StrategySpace::OrderLike(const Strategy& strategy, int factor,
                                  AxisList model) const {
  // Sorts by arrival, then by place in the model, then by axis.
  absl::InlinedVector<int, kMaxMeshAxes> keys;
  for (int axis : strategy.orders[factor]) {
    int place = 0;
    while (place < model.size() && model[place] != axis) ++place;
    keys.push_back(Arrival(strategy, axis, factor) << 8 | place << 4 | axis);
  }
  absl::c_sort(keys);
  AxisList order;
  for (int key : keys) order.push_back(key & 15);
  return order;
}

void StrategySpace::ForEachOrder(
    const Strategy& strategy, int factor,
    absl::FunctionRef<void(AxisList)> visit) const {
  std::array<int, kMaxMeshAxes> arrivals{};
  absl::InlinedVector<int, kMaxMeshAxes> axes;
  for (const int axis : OrderLike(strategy, factor, AxisList())) {
    arrivals[axis] = Arrival(strategy, axis, factor);
    axes.push_back(axis);
  }
  // Only axes that arrive together trade places, the last such group first.
  const auto advance = [&] {
    for (auto* end = axes.end(); end != axes.begin();) {
      auto* first = std::find_if(axes.begin(), end, [&](int axis) {
        return arrivals[axis] == arrivals[end[-1]];
      });
      if (std::next_permutation(first, end)) return true;
      end = first;
    }
    return false;
  };
  do {
    AxisList order;
    for (const int axis : axes) order.push_back(axis);
    visit(order);
  } while (advance());
}

}  // namespace shardwise
