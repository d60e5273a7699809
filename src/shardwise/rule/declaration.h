// What a rule says about one call of an op, as plain data. It holds no
// placement: the engine derives those.
//
//   x[m k] y[k n] bias[n] -> pre[m n]   sum k   {x y}{bias}
//   pre[m n]              -> out[m n]
//
// Here m, k and n are the factors, each line is a stage, and braces are terms.
#ifndef SHARDWISE_RULE_DECLARATION_H_
#define SHARDWISE_RULE_DECLARATION_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "shardwise/layout/dtype.h"
#include "shardwise/layout/geometry.h"

namespace shardwise {

// The index of an optional tensor that is not there.
inline constexpr int kAbsent = -1;

inline constexpr int kMaxFactors = 64;
using FactorSet = uint64_t;  // Bit f stands for factor f.

constexpr bool HasFactor(FactorSet set, int factor) {
  return factor >= 0 && (set >> factor & 1) != 0;
}

// One of the op's loop indices.
struct Factor {
  std::string name;
  int64_t size = -1;     // Until an input's shape has set it.
  bool whole = false;    // No mesh axis may split it.
  int within = -1;       // See Rule::Grouped.
  int64_t least = 0;     // See Rule::Reaches.
  bool unknown = false;  // Its size stands in for an unknown one.
};

// A tensor dim: its factors, outermost first. A dim without any is never
// split; a broadcast 1 is one of those.
struct Dim {
  int64_t size = 1;
  uint8_t num_factors = 0;
  std::array<uint8_t, 23> factor_ids{};
  // Its factor only says which axes split it. They cut its own size, in these
  // blocks or by this window.
  bool own = false;
  bool unknown = false;  // As in Factor.
  Blocks blocks;

  absl::Span<const uint8_t> factors() const {
    return {factor_ids.data(), num_factors};
  }
  // The outermost factor, or -1.
  int label() const { return num_factors > 0 ? factor_ids[0] : -1; }
};

using Dims = absl::InlinedVector<Dim, 4>;

// An input, a result or an intermediate.
struct TensorDecl {
  std::string name;
  DType dtype = DType::kFloat32;
  Dims dims;
  FactorSet factors = 0;
  int producer = -1;           // The stage that makes it; -1 for an input.
  bool consumed = false;       // Some stage reads it.
  int per_part = -1;           // See StageBuilder::ForEachPart.
  bool is_shape_only = false;  // See Rule::ShapeInput.

  FactorSet FactorsAsRead() const {
    return per_part < 0 ? factors : factors & ~(FactorSet{1} << per_part);
  }
  // With one part, if it is a summary.
  Shape shape() const {
    Shape sizes;
    for (const Dim& dim : dims) sizes.push_back(dim.size);
    return sizes;
  }
  // `sizes`, with kUnknown for each that stands in for that.
  Shape Masked(Shape sizes) const {
    for (size_t d = 0; d < dims.size(); ++d) {
      if (dims[d].unknown) sizes[d] = kUnknown;
    }
    return sizes;
  }
};

using TensorIds = absl::InlinedVector<int, 6>;

// The points of a loop at which low <= column - row <= high, for two factors.
struct Band {
  int row = -1;
  int column = -1;
  double low = 0;
  double high = 0;
};

// One local kernel that makes one tensor.
struct Stage {
  std::string kernel;
  TensorIds inputs;  // In the kernel's order, with kAbsent for a missing one.
  int output = kAbsent;
  FactorSet factors = 0;  // Those of its inputs and its output.
  FactorSet reduced = 0;  // Those that the output lacks, whole ones aside.
  Reduce reduce = Reduce::kSum;  // How the reduced factors are reduced.
  // The output as a sum of products of the inputs that it is linear in.
  absl::InlinedVector<TensorIds, 3> terms;
  // The kernel only moves or selects elements, so any reduction passes through
  // its terms, not just sums and averages. If `reduce` is not a sum, that
  // reduction alone passes.
  bool moves = false;
  // A framework gives its result as a view of its input, at no cost.
  bool is_view = false;
  // The inputs with which each element of the output only rises, or only falls.
  // A partial maximum or minimum passes through one of them at a time.
  TensorIds rising;
  TensorIds falling;
  std::optional<Reduce> only_extreme;  // If the other of the two does not.
  // It divides by a tensor, has some other pole, or soon overflows as exp does.
  bool diverges = false;
  absl::InlinedVector<double, 2> constants;  // Handed to the kernel.
  double flops = 1;       // For each point of the loop over `factors`,
  Band band;              // or of this part of it.
  double scratch = 0;     // Elements that it holds meanwhile, for each point.
  bool optional = false;  // See StageBuilder::OnlyIfSplit.
  // The kernel in the place of `kernel` where an optional input is made.
  std::string merging_kernel;
};

// Each index of the factor `rows` takes part only at the indices of `to` that
// its row of `ids` names, as a token does at its experts. Tensors that have
// `rows` are matrices with that first.
struct Routing {
  int ids = kAbsent;
  int rows = -1;
  int to = -1;
};

struct Declaration {
  std::vector<Factor> factors;
  std::vector<TensorDecl> tensors;
  std::vector<Stage> stages;
  // Indices into `tensors`, in the op's order, with kAbsent for a missing one.
  TensorIds inputs;
  TensorIds outputs;
  Routing routing;
  bool draws = false;  // Random numbers, by the attribute kSeed.
};

// Whether some stage does more work than it has data, as a matrix product does.
bool IsHeavy(const Declaration& declaration);

// By tensor: whether it is one of the results that are `wanted`, which go in
// the op's order, or is read on the way to one.
std::vector<bool> LiveTensors(const Declaration& declaration,
                              const std::vector<bool>& wanted);

// In the notation at the top of this file, a line for each stage.
std::string ToString(const Declaration& declaration);

}  // namespace shardwise

#endif  // SHARDWISE_RULE_DECLARATION_H_
