#include "shardwise/infer/dispatch.h"

#include <algorithm>
#include <cmath>

#include "shardwise/base/arithmetic.h"
#include "shardwise/reshard/receipt.h"

namespace shardwise {
namespace {

int64_t WholeBytes(double bytes) {
  return bytes < 0x1p62 ? std::llround(bytes) : kSaturated;
}

}  // namespace

Dispatch::Dispatch(const StrategySpace& space, const Strategy& strategy)
    : space_(space),
      strategy_(strategy),
      routing_(space.declaration().routing) {
  if (routing_.ids == kAbsent) return;
  for (const int axis : space.mesh().wide_axes()) {
    if (space.ChoiceOf(strategy, axis).dispatches()) axes_.insert(axis);
  }
}

bool Dispatch::Moves(int tensor) const {
  return !axes_.empty() && tensor != routing_.ids &&
         HasFactor(space_.declaration().tensors[tensor].factors, routing_.rows);
}

Move Dispatch::MoveOf(int tensor) const {
  Move move{StepKind::kDispatch, space_.Made(strategy_, tensor),
            space_.Used(strategy_, tensor), axes_};
  if (space_.declaration().tensors[tensor].producer < 0)
    std::swap(move.from, move.to);
  return move;
}

Indices Dispatch::Targets(int rank) const {
  return space_.StageIndices(strategy_, 0, routing_.to, rank);
}

double Dispatch::EvenShare() const {
  const int64_t all = space_.declaration().factors[routing_.to].size;
  const int64_t others = all - Targets(0).size();
  const int64_t choices =
      space_
          .SpecOf(strategy_, routing_.ids, space_.Read(strategy_, routing_.ids))
          .LocalShape(0)[1];
  if (choices < 0 || choices > others) return 1;
  double missed = 1;
  for (int64_t i = 0; i < choices && missed > 0x1p-60; ++i)
    missed *= static_cast<double>(others - i) / static_cast<double>(all - i);
  return 1 - missed;
}

int64_t Dispatch::EvenBytes(int64_t worst) const {
  if (worst <= 0 || worst == kSaturated) return worst;
  return std::max<int64_t>(WholeBytes(static_cast<double>(worst) * EvenShare()),
                           1);
}

double Dispatch::Price(int tensor, const CostModel* cost) const {
  const TensorDecl& declared = space_.declaration().tensors[tensor];
  const Move move = MoveOf(tensor);
  const auto bytes = static_cast<double>(EvenBytes(LargestReceipt(
      {declared.shape(), declared.dtype, DistAttr(space_.mesh(), move.from)},
      move)));
  if (cost == nullptr) return bytes;
  return cost->fabric ? cost->fabric->Seconds(axes_, {}, bytes)
                      : cost->Seconds(axes_, bytes);
}

int64_t Dispatch::Room(int64_t all) const {
  return std::min(
      all, WholeBytes(static_cast<double>(all) * kUnevenRouting * EvenShare()));
}

int64_t ScratchBytes(const StrategySpace& space, const Strategy& strategy,
                     int stage) {
  const Declaration& declaration = space.declaration();
  const Stage& declared = declaration.stages[stage];
  if (declared.scratch == 0) return 0;
  const int to = declaration.routing.to;
  const double parts =
      to < 0 ? 1 : space.mesh().Count(space.StageAxes(strategy, stage, to));
  return WholeBytes(space.StageWork(strategy, stage) * declared.scratch *
                    std::min(parts, kUnevenRouting) *
                    SizeOf(declaration.tensors[declared.inputs[0]].dtype));
}

}  // namespace shardwise
