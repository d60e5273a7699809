// A plan as the executor sees it: steps that read and write numbered slots,
// each of which holds one tensor in one layout.
#ifndef SHARDWISE_INFER_PROGRAM_H_
#define SHARDWISE_INFER_PROGRAM_H_

#include <memory>
#include <string>
#include <vector>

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
};

struct Slot {
  std::string tensor;
  TensorSpec spec;
};

struct Program {
  Mesh mesh;
  std::vector<Slot> slots;
  std::vector<Site> sites;
  std::vector<Step> steps;
  // Slots, with kAbsent for an absent operand.
  std::vector<int> inputs;
  std::vector<int> outputs;

  // For each step, the slots that nothing needs once it is done. An output is
  // never among them.
  std::vector<std::vector<int>> LastUses() const;

  // The figures of Plan. Bytes saturate.
  int64_t CommBytes() const;
  int64_t MemoryBytes() const;
  double Flops() const;
  double Seconds() const;
};

class ProgramBuilder {
 public:
  // `cost` may be null.
  ProgramBuilder(Mesh mesh, const CostModel* cost);

  // These return slots.
  int AddInput(std::string tensor, TensorSpec spec);
  int Reshard(int slot, const Layout& layout, const std::string& reason);
  // Brings `site.inputs` to the strategy's layouts and runs its stages. The
  // results take the names in `result_names`, where there are any.
  TensorIds Call(Site site, absl::Span<const std::string> result_names = {});

  Program& program() { return program_; }

 private:
  int AddSlot(std::string tensor, TensorSpec spec);

  Program program_;
  const CostModel* cost_;
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_PROGRAM_H_
