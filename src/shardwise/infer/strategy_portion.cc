// One micro-batch of a call.
#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/strategy.h"

namespace shardwise {

bool StrategySpace::TakesTurns(const Strategy& across) const {
  const Choice& choice = ChoiceOf(across, 0);
  if (choice.second_factor() >= 0 || !IsValid(across) ||
      (choice.factor >= 0 &&
       declaration().factors[choice.factor].size % mesh().size(0) != 0))
    return false;
  for (int id = 0; id < std::ssize(declaration().tensors); ++id) {
    const TensorDecl& tensor = declaration().tensors[id];
    const Layout made = Made(across, id);
    const int d = made.DimOf(0);
    if (made.reduce != Reduce::kSum ||
        (choice.factor >= 0 && tensor.per_part == choice.factor) ||
        (d >= 0 && (tensor.dims[d].own || !SpecOf(across, id, made).IsEven())))
      return false;
  }
  return true;
}

absl::StatusOr<StrategySpace> StrategySpace::Portion(
    std::shared_ptr<const StrategySpace> whole, Strategy across, Mesh mesh) {
  if (!whole->TakesTurns(across)) {
    return Invalid("micro-batches cannot take turns under the strategy ",
                   Quoted(whole->Id(across)));
  }
  OpCall call = whole->call();
  const int count = std::exchange(call.mesh, std::move(mesh)).size(0);
  if (const int factor = whole->ChoiceOf(across, 0).factor; factor >= 0)
    call.declaration.factors[factor].size /= count;
  for (int id = 0; TensorDecl& tensor : call.declaration.tensors) {
    if (const int d = whole->Used(across, id++).DimOf(0); d >= 0)
      tensor.dims[d].size /= count;
  }
  SW_ASSIGN_OR_RETURN(StrategySpace space, CreateForIds(std::move(call)));
  space.whole_ = std::move(whole);
  space.across_ = std::move(across);
  return space;
}

StrategySpace StrategySpace::On(Mesh mesh) const {
  StrategySpace space = *this;
  space.call_.mesh = std::move(mesh);
  return space;
}

Across StrategySpace::MadeAcross(int tensor) const {
  return whole_ ? Across::Of(whole_->Made(across_, tensor)) : Across();
}

Across StrategySpace::UsedAcross(int tensor) const {
  return whole_ ? Across::Of(whole_->Used(across_, tensor)) : Across();
}

Indices StrategySpace::BatchIndices(Indices own, int stage, int factor,
                                    int microbatch) const {
  if (!whole_ || whole_->ChoiceOf(across_, 0).factor != factor) return own;
  Indices held = whole_->StageIndices(across_, stage, factor, microbatch);
  if (held.size() > declaration().factors[factor].size) return held;
  held.Keep(held.size(), own.ranges());
  return held;
}

}  // namespace shardwise
