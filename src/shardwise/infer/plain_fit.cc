#include "shardwise/infer/plain_fit.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"

namespace shardwise {
namespace {

using TensorBits = uint64_t;

// The one choice that splits a factor and moves none of the inputs `split`. It
// must leave them split along `factor`, or else there is none.
int SoleFreeChoice(const StrategySpace& space, TensorBits split, int factor) {
  int found = -1;
  for (int i = 0; i < std::ssize(space.choices()); ++i) {
    const Choice& choice = space.choices()[i];
    if (choice.factor < 0) break;
    TensorBits kept = 0;
    TensorBits padded = 0;
    TensorBits bit = 1;
    bool reduces = false;
    for (const auto [made, used] : choice.tensors) {
      if (used == AxisState::Split(factor)) kept |= bit;
      if (used.is_partial()) padded |= bit;
      reduces |= made != used;
      bit <<= 1;
    }
    if (reduces || (split & ~(kept | padded)) != 0) continue;
    if (found >= 0 || (split & padded) != 0) return -1;
    found = i;
  }
  return found;
}

}  // namespace

std::optional<Strategy> PlainFit(const StrategySpace& space,
                                 const Specs& inputs) {
  const Declaration& declaration = space.declaration();
  const Mesh& mesh = space.mesh();
  if (space.has_compound_dims() || space.has_own_dims() || space.fetches() ||
      declaration.tensors.size() > 64 ||
      mesh.wide_axes().size() < mesh.num_axes() ||
      absl::c_any_of(declaration.factors,
                     [](const Factor& factor) { return factor.size == 0; }))
    return std::nullopt;
  // An input that is also a result must not be made partial.
  for (const int id : declaration.outputs) {
    if (id != kAbsent && declaration.tensors[id].producer < 0)
      return std::nullopt;
  }
  FactorSet everywhere = ~FactorSet{0};
  for (const Stage& stage : declaration.stages)
    everywhere &= stage.optional ? 0 : stage.factors;

  Strategy strategy = space.Unsplit();
  std::array<int, kMaxMeshAxes> factors{};
  std::array<TensorBits, kMaxMeshAxes> split{};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<TensorSpec>& input = inputs[i];
    if (!input) continue;
    const Layout& layout = input->layout();
    if (!layout.partial.empty() || !layout.IsPlain()) return std::nullopt;
    const int id = declaration.inputs[i];
    FactorSet open = everywhere;
    for (int d = 0; d < layout.num_dims; ++d) {
      const Dim& dim = declaration.tensors[id].dims[d];
      const int factor = dim.label();
      const AxisList axes = layout.dims[d];
      if (dim.size == 0) return std::nullopt;
      if (!axes.empty()) {
        if (!HasFactor(open, factor) || !Divides(mesh.Count(axes), dim.size))
          return std::nullopt;
        AxisList& order = strategy.orders[factor];
        if (!order.empty() && order != axes) return std::nullopt;
        order = axes;
      }
      if (factor >= 0) open &= ~(FactorSet{1} << factor);
      for (const int axis : axes) {
        if (split[axis] != 0 && factors[axis] != factor) return std::nullopt;
        factors[axis] = factor;
        split[axis] |= TensorBits{1} << id;
      }
    }
  }
  for (int axis = 0; axis < mesh.num_axes(); ++axis) {
    if (split[axis] == 0) continue;
    const int choice = SoleFreeChoice(space, split[axis], factors[axis]);
    if (choice < 0) return std::nullopt;
    strategy.choices[axis] = choice;
  }
  if (!space.IsValid(strategy)) return std::nullopt;
  return strategy;
}

}  // namespace shardwise
