// A plan as the executor sees it: steps that read and write numbered slots,
// each of which holds one tensor in one layout.
#ifndef SHARDWISE_INFER_PROGRAM_H_
#define SHARDWISE_INFER_PROGRAM_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/infer/role.h"
#include "shardwise/infer/step.h"
#include "shardwise/infer/strategy.h"
#include "shardwise/reshard/cost_model.h"

namespace shardwise {

// One call of an op in a program.
struct Site {
  std::shared_ptr<const StrategySpace> space;
  Strategy strategy;
  std::string name;  // Empty when the program has no other call.
  TensorIds inputs;  // Slots, in the op's order.
  bool is_recomputed =
      false;  // It repeats a forward call for the backward pass.
};

// Ends the names of such a call and of its results.
inline constexpr absl::string_view kRecomputedSuffix = ".recomputed";

// A reason's words for a factor of a site. Without any it has the rule's name.
using FactorNames = std::function<std::string(int factor)>;

struct Slot {
  std::string tensor;
  TensorSpec spec;  // For one micro-batch.
  Across across;
};

// What a graph says of one of its tensors: an input, an output, one that is
// annotated, or one that a reshard node makes.
struct GraphFact {
  std::string tensor;
  int slot = kAbsent;        // Where it rests.
  std::optional<Role> role;  // For an input.
  bool wants_grad = false;
  bool is_annotated = false;
  std::string copy_of;
  int64_t limit = 0;  // As in Graph::Input.
};

struct Pipeline {
  // Their meshes share no device. Empty for one stage.
  std::vector<Mesh> stages;
  int chunks = 1;  // The runs of ops that a stage has.
  int microbatches = 1;

  bool operator==(const Pipeline&) const = default;
};

inline constexpr int kMaxStages = 1024;
inline constexpr int kMaxMicrobatches = 1 << 16;

// Refuses counts past those limits, and meshes that share a device.
absl::Status CheckPipeline(const Pipeline& pipeline);

struct Program {
  Mesh mesh;  // The first stage's.
  Pipeline pipeline;
  std::vector<Slot> slots;
  std::vector<Site> sites;
  std::vector<Step> steps;
  // Slots, with kAbsent for an absent operand.
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<GraphFact> facts;

  std::vector<Mesh> Stages() const {
    return pipeline.stages.empty() ? std::vector{mesh} : pipeline.stages;
  }
  int Repeats(const Step& step) const {
    return step.is_once ? 1 : pipeline.microbatches;
  }
  // The batch's shape, with the layout that each micro-batch has.
  TensorSpec BatchSpec(int slot) const;
  // If the slot varies, that of all its shards: the mesh has one more axis, the
  // last, along which the micro-batches lie.
  TensorSpec Unrolled(int slot) const;

  // For each step, the round in which it runs, as late as it can. In an odd one
  // the micro-batches take turns, and each runs all its steps.
  std::vector<int> Rounds() const;
  // For each step, the slots that nothing needs once it is done. An output is
  // never among them. With an `order` of the steps, it goes by that.
  std::vector<std::vector<int>> LastUses(
      absl::Span<const int> order = {}) const;

  // The figures of Plan. Bytes saturate, and any may be kUnknown.
  int64_t CommBytes(bool at_worst = false) const;
  int64_t MemoryBytes() const;
  double Flops() const;
  double Seconds() const;
};

// Refuses a size of -1, which `what` cannot do with.
absl::Status CheckSizesKnown(const Program& program, absl::string_view what);

// What a step that is no kernel makes the busiest device receive, and the time
// that this takes. `cost` may be null.
int64_t BytesOf(const Step& step, const Program& program);
double SecondsOf(const Step& step, const Program& program,
                 const CostModel* cost);

// Numbers the devices of a program. On one mesh, a device's place is its rank.
// On several, it is the position of its process id among all of theirs.
class Places {
 public:
  explicit Places(const Program& program);

  bool has_one_mesh() const { return ids_.empty(); }
  // Its ranks are the places.
  const Mesh& world() const { return world_; }
  int size() const { return world_.num_devices(); }
  int Of(const Mesh& mesh, int rank) const;

 private:
  Mesh world_;
  std::vector<int64_t> ids_;
};

class ProgramBuilder {
 public:
  // `cost` may be null.
  ProgramBuilder(Mesh mesh, const CostModel* cost);

  // These return slots.
  int AddSlot(std::string tensor, TensorSpec spec, Across across);
  int AddInput(std::string tensor, TensorSpec spec, Across across = {});
  int Reshard(int slot, const Layout& layout, const std::string& reason);
  // The same, to any mesh.
  int Transfer(int slot, const TensorSpec& target, const std::string& reason);
  int Accumulate(int slot);
  // Brings `call.inputs` to the strategy's layouts and runs its stages. The
  // results take the names in `result_names`, where there are any. With `live`,
  // as LiveTensors gives it, it leaves the other tensors alone.
  TensorIds Call(Site call, absl::Span<const std::string> result_names = {},
                 const std::vector<bool>& live = {},
                 const FactorNames& factor_names = {});

  Program& program() { return program_; }

 private:
  int AddMove(int slot, Step step);
  // Between two of the layouts that `tensor` has in the last call.
  int MoveWithin(int slot, int tensor, const Layout& layout, int ids,
                 const FactorNames& names);

  Program program_;
  const CostModel* cost_;
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_PROGRAM_H_
