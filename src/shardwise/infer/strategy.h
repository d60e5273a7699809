// Strategies: a choice for each mesh axis, an order for the axes that share a
// factor, and the blocks in which they cut it.
#ifndef SHARDWISE_INFER_STRATEGY_H_
#define SHARDWISE_INFER_STRATEGY_H_

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "shardwise/infer/across.h"
#include "shardwise/infer/choice.h"
#include "shardwise/infer/strategy_filter.h"
#include "shardwise/reshard/cost_model.h"
#include "shardwise/rule/op.h"

namespace shardwise {

struct Strategy {
  // For each mesh axis, an index into StrategySpace::choices().
  std::array<uint16_t, kMaxMeshAxes> choices{};
  // For each factor, the axes that split it in any stage, outermost first.
  absl::InlinedVector<AxisList, 8> orders;
  // How each axis cuts the factor of its choice.
  AxisBlocks blocks{};

  bool IsPlain() const { return blocks == AxisBlocks(); }
};

// Blocks that are worth trying where one of `axes` splits `factor`, because
// some tensor nearby lies in them.
struct Offer {
  int factor = -1;
  AxisSet axes;
  Blocks blocks;

  bool operator==(const Offer&) const = default;
};

using Offers = std::vector<Offer>;

// The blocks of a dim that cut one of its factors as `blocks` do, and back. A
// rank holds `outer` elements of the factors outside that, and `inner` inside.
std::optional<Blocks> AlongDim(Blocks blocks, int64_t outer, int64_t inner);
std::optional<Blocks> AlongFactor(Blocks blocks, int64_t outer, int64_t inner);

// Calls visit(factor, outer, inner) for each factor of a dim that is not `own`,
// with the whole sizes of those outside and inside it.
void ForEachFactor(
    const Declaration& declaration, const Dim& dim,
    absl::FunctionRef<void(int factor, int64_t outer, int64_t inner)> visit);

inline constexpr int kMaxStrategies = 1'000'000;

// Every way to run one call of an op on its mesh.
class StrategySpace {
 public:
  // Sums can always be carried, and so can the reductions of `also_carried`.
  static absl::StatusOr<StrategySpace> Create(
      OpCall call, absl::Span<const Reduce> also_carried = {});
  // One that carries every reduction, and so takes any id.
  static absl::StatusOr<StrategySpace> CreateForIds(OpCall call);

  // For one micro-batch, on `mesh`. `whole` has a rank for each, and its
  // strategy `across` says how they share the call. Sizes are a micro-batch's,
  // while attributes and constants stay the batch's.
  static absl::StatusOr<StrategySpace> Portion(
      std::shared_ptr<const StrategySpace> whole, Strategy across, Mesh mesh);
  // Whether the ranks of its one axis could be micro-batches under `across`:
  // they have equal parts, and need nothing of each other but sums.
  bool TakesTurns(const Strategy& across) const;
  StrategySpace On(Mesh mesh) const;

  // Itself, unless it is a portion.
  const StrategySpace& whole() const { return whole_ ? *whole_ : *this; }
  bool is_portion() const { return whole_ != nullptr; }
  const Strategy& across() const { return across_; }
  Across MadeAcross(int tensor) const;
  Across UsedAcross(int tensor) const;
  // The batch's indices for those that StageIndices gives.
  Indices BatchIndices(Indices own, int stage, int factor,
                       int microbatch) const;

  const OpCall& call() const { return call_; }
  const Declaration& declaration() const { return call_.declaration; }
  const Mesh& mesh() const { return call_.mesh; }
  const std::vector<Choice>& choices() const { return *choices_; }
  const Choice& ChoiceOf(const Strategy& strategy, int axis) const {
    return choices()[strategy.choices[axis]];
  }
  // Whether some dim is more than its one factor, as in a reshape.
  bool has_compound_dims() const { return has_compound_dims_; }
  bool has_own_dims() const { return has_own_dims_; }  // See Dim::own.

  // Whether a rule gives `tensor` blocks that the strategy does not state.
  bool DerivesBlocks(int tensor) const;
  // Whether it states or derives any.
  bool Interleaves(const Strategy& strategy) const;
  // Whether a strategy may give `factor` blocks.
  bool TakesBlocks(int factor) const { return !HasFactor(contiguous_, factor); }
  // Whether stages may read an input otherwise than the caller gives it.
  bool fetches() const {
    return has_windows_ || declaration().routing.ids != kAbsent;
  }

  // A tensor as its stage makes it, as the caller gives or gets it, and as
  // stages read it. Only the second never has windows.
  Layout Made(const Strategy& strategy, int tensor) const;
  Layout Used(const Strategy& strategy, int tensor) const {
    return LayoutOf(strategy, tensor, &Choice::States::used);
  }
  Layout Read(const Strategy& strategy, int tensor) const;
  // That of all the steps to windows, from spills, and of a dispatch. `cost`
  // may be null. Only the `live` tensors count, if there are any.
  double FetchPrice(const Strategy& strategy, const CostModel* cost,
                    const std::vector<bool>& live = {}) const;
  // What `rank` holds of `factor` while stage `stage` runs.
  Indices StageIndices(const Strategy& strategy, int stage, int factor,
                       int rank) const;
  // The axes that split `factor` while stage `stage` runs.
  AxisList StageAxes(const Strategy& strategy, int stage, int factor) const;
  // The points of a stage's loop on the busiest device.
  double StageWork(const Strategy& strategy, int stage) const;
  double StageFlops(const Strategy& strategy, int stage) const;
  // The stage with the kernel and the inputs that it runs with, or null for an
  // optional one that is left out.
  const Stage* Running(const Strategy& strategy, int stage) const;
  // The axes that cut a summary into its parts. Empty for another tensor.
  AxisList PartAxes(const Strategy& strategy, int tensor) const;
  // A summary's shape depends on those.
  Shape ShapeOf(const Strategy& strategy, int tensor) const;
  TensorSpec SpecOf(const Strategy& strategy, int tensor,
                    const Layout& layout) const {
    const TensorDecl& declared = declaration().tensors[tensor];
    return {declared.Masked(ShapeOf(strategy, tensor)), declared.dtype,
            DistAttr(mesh(), layout)};
  }

  // That in which every axis replicates.
  Strategy Unsplit() const;
  // Sets `strategy.orders` from its choices, with lower axes outermost.
  void SetDefaultOrders(Strategy& strategy) const;
  // The axes of `factor`, as close to the order of `model` as they may go. An
  // axis that takes up the factor midway stays inside those that had it.
  AxisList OrderLike(const Strategy& strategy, int factor,
                     AxisList model) const;
  // Calls `visit` with each order that the axes of `factor` may have.
  void ForEachOrder(const Strategy& strategy, int factor,
                    absl::FunctionRef<void(AxisList)> visit) const;

  // Adds what lets `tensor` stay in `layout`.
  void AddOffers(int tensor, const Layout& layout, Offers& offers) const;
  // Sets `strategy.blocks` to plain ones and then to each mix of `offers`, from
  // `axis` on, and calls `visit` until that returns false.
  bool ForEachMix(Strategy& strategy, const Offers& offers,
                  absl::FunctionRef<bool()> visit, int axis = 0) const;

  // Choices that are each right can clash: by leaving two reductions on one
  // tensor, by cutting a compound dim where its factors do not end, or by
  // blocks that do not fit.
  bool IsValid(const Strategy& strategy) const;

  // In a stable order. Refuses more than kMaxStrategies.
  absl::StatusOr<std::vector<Strategy>> List(const StrategyFilter& filter,
                                             const Offers& offers = {}) const;

  // The choices' names by axis, then any order that is not the default or
  // that has blocks: "m/k", "m/m;m=1,0", or "m/n;m=0:4;n=1:32+16+16".
  std::string Id(const Strategy& strategy) const;
  absl::StatusOr<Strategy> Parse(absl::string_view id) const;

 private:
  StrategySpace(OpCall&& call,
                std::shared_ptr<const std::vector<Choice>> listed);
  using State = AxisState Choice::States::*;
  Layout LayoutOf(const Strategy& strategy, int tensor, State state) const;
  // The same as it is first spelled. Adds to `misfits` if some blocks fail.
  Layout Spelled(const Strategy& strategy, int tensor, State state,
                 int& misfits) const;
  Layout InWindows(int tensor, Layout layout, Blocks::Kind kind) const;
  AxisList AxesOn(const Strategy& strategy, int tensor, State state,
                  int factor) const;
  AxisBlocks BlocksOf(const Strategy& strategy, int factor) const;
  // When `axis` takes up `factor`: 0 from the start, later for a scatter,
  // and after all the stages for rows that it dispatches.
  int Arrival(const Strategy& strategy, int axis, int factor) const;
  bool CutsAlongFactors(const Strategy& strategy, int tensor,
                        const Dim& dim) const;
  bool BlocksFit(const Strategy& strategy) const;

  OpCall call_;
  std::shared_ptr<const std::vector<Choice>> choices_;
  std::shared_ptr<const StrategySpace> whole_;
  Strategy across_;
  // If some are optional: each stage without those inputs, and with them.
  std::vector<std::array<Stage, 2>> variants_;
  FactorSet contiguous_ = 0;
  bool has_compound_dims_ = false;
  bool has_own_dims_ = false;
  bool has_windows_ = false;
  bool has_several_reductions_ = false;
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_STRATEGY_H_
