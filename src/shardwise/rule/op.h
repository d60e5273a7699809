// Ops: their signatures, the registry, and one checked call of an op.
#ifndef SHARDWISE_RULE_OP_H_
#define SHARDWISE_RULE_OP_H_

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "shardwise/layout/tensor_spec.h"
#include "shardwise/rule/attrs.h"
#include "shardwise/rule/declaration.h"

namespace shardwise {

class Rule;
struct OpCall;

// For the inputs of one call, and for its outputs.
inline constexpr int kMaxOperands = 1024;
// A constant's values are part of every document that holds it.
inline constexpr int64_t kMaxConstantValues = 1 << 24;

// Operands in the op's order, with none for an absent one.
using Specs = std::vector<std::optional<TensorSpec>>;

// That of the first that is there.
inline std::optional<Mesh> MeshOf(const Specs& specs) {
  for (const auto& spec : specs) {
    if (spec) return spec->mesh();
  }
  return std::nullopt;
}

// How to call an op's gradient. Names do most of the wiring: its input `t` is
// the forward tensor `t`, its input `t_grad` is the gradient of the result `t`,
// its output `t_grad` is that of the input `t`, and attributes that the two ops
// share are passed on. Its attribute `t_shape` is the shape of the input `t`,
// and among variadic operands `x_grad0` is the gradient of `x0`. This holds the
// exceptions.
struct Gradient {
  std::string op;  // Starts as "<forward op>_grad". Clear it for no gradient.
  Attrs attrs;     // Added to the shared ones, and winning over them.
  // {"x", "residual_out"} makes the name on the left stand for the one on the
  // right, for a forward tensor read or for a gradient sought.
  std::vector<std::pair<std::string, std::string>> aliases;
  // Optional inputs that it takes but does not read. A graph leaves them out.
  std::vector<std::string> unread;
};

// What the importers, the audit and docs/ops.md know of a built-in op.
struct OpFacts {
  std::string family;  // The title of its table.
  std::string note;
  // The ATen overloads and Paddle's ops that compute it, the plainest first.
  std::vector<std::string> aten;
  std::vector<std::string> paddle;
  std::vector<std::string> second_names;  // FindOp takes these too.
};

struct OpDef {
  std::string name;
  // "bias?" is optional. A last name such as "x*" stands for x0, x1 and so on,
  // and with "x?*" any of those may be absent.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<AttrDef> attrs;
  std::function<void(Rule&)> declare;
  std::function<void(const OpCall&, Gradient&)> gradient;  // Optional.
  OpFacts facts;
  // A call lists this many operands even if they are absent. Optional ones that
  // an op gains later come after them, so that older plans and programs hold.
  size_t listed_inputs = kMaxOperands;
  size_t listed_outputs = kMaxOperands;
  // Results through which no gradient passes, such as running statistics.
  std::vector<std::string> detached;
  // Its kernels are right on interleaved shards: they go by no operand's
  // offset, and assume the local size of no factor.
  bool interleaves = false;
  // Ops() names it, and so sweeps find it.
  bool is_listed = true;
  // For an op whose attributes count elements in other ways than as a shape or
  // a list of pieces: sets them so that a call on other sizes is declared as
  // `wanted`, which has those sizes and windows. Optional.
  std::function<void(const Declaration& wanted, const OpCall& before, Attrs&)>
      resize;
};

inline bool IsVariadic(const std::vector<std::string>& names) {
  return !names.empty() && names.back().back() == '*';
}

// The name of operand `index` in a list such as OpDef::inputs.
std::string OperandName(const std::vector<std::string>& names, size_t index);
// Its inverse. `what` is "input" or "output".
absl::StatusOr<size_t> OperandIndex(const std::vector<std::string>& names,
                                    absl::string_view name,
                                    absl::string_view what);

// The output whose shape an attribute of type kShape gives.
size_t OutputShapedBy(const OpDef& op, const AttrDef& attr);

// All these are safe from any thread. An op is never removed or replaced.
absl::Status RegisterOp(OpDef op);
absl::StatusOr<const OpDef*> FindOp(absl::string_view name);
bool HasOp(absl::string_view own_name);
// With their second names.
std::vector<std::string> Ops();
// What FindOp says of an op that a framework has and no rule can state.
void RefuseOp(const std::string& name, std::string reason);

// Registers ops when the library is loaded:
//   const OpRegistration kOps{{{.name = "matmul", ...}, ...}};
struct OpRegistration {
  explicit OpRegistration(std::vector<OpDef> ops);
};

// An op applied to given shapes, dtypes and attributes.
struct OpCall {
  const OpDef* op = nullptr;
  Attrs attrs;  // Resolved.
  Declaration declaration;
  Mesh mesh;

  // The tensor of the declaration with this name, or kAbsent.
  int FindTensor(absl::string_view name) const;
  TensorSpec SpecOf(int tensor, const Layout& layout) const;
};

// A flag that an op may have, by which it reduces the terms of a half-type sum
// in float32 before it rounds them. The planners set it wherever they would
// otherwise reduce the op's first result themselves.
inline constexpr absl::string_view kFloat32Terms = "float32_terms";
// The call's attributes with that flag set, if this would change anything.
std::optional<Attrs> WithFloat32Terms(const OpCall& call);

// The attribute that picks an op's random numbers. Where a node of a graph has
// none, it gets one from its name.
inline constexpr absl::string_view kSeed = "seed";

// Runs the op's rule, with stand-ins for unknown sizes. It reads the inputs'
// shapes, dtypes and mesh only. An op without inputs lies `on` that mesh.
absl::StatusOr<OpCall> Declare(absl::string_view op, const Specs& inputs,
                               const Attrs& attrs,
                               const std::optional<Mesh>& on = {});
// The call refers to `op`.
absl::StatusOr<OpCall> Declare(const OpDef& op, const Specs& inputs,
                               const Attrs& attrs,
                               const std::optional<Mesh>& on = {});

}  // namespace shardwise

#endif  // SHARDWISE_RULE_OP_H_
