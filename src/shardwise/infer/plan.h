// An answer: how the operands lie, what runs, and what must be communicated.
#ifndef SHARDWISE_INFER_PLAN_H_
#define SHARDWISE_INFER_PLAN_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/infer/step.h"
#include "shardwise/reshard/cost_model.h"
#include "shardwise/rule/op.h"

namespace shardwise {

// Specs in the op's order that also answer to the operands' names.
struct Operands {
  std::vector<std::string> names;
  Specs specs;

  size_t size() const { return specs.size(); }
  const std::optional<TensorSpec>& operator[](size_t index) const {
    return specs[index];
  }
  // Null for an absent operand or an unknown name.
  const TensorSpec* Find(absl::string_view name) const;

  bool operator==(const Operands&) const = default;
};

class PlanSource;

// An immutable value, cheap to copy and safe to read from many threads.
class Plan {
 public:
  explicit Plan(std::shared_ptr<const PlanSource> source)
      : source_(std::move(source)) {}

  const std::string& op() const;
  // With the defaults filled in.
  const Attrs& attrs() const;
  // The first stage's, in a pipeline.
  const Mesh& mesh() const;
  // docs/pipelines.md has these three.
  std::vector<Mesh> stages() const;
  int chunks() const;
  int microbatches() const;
  // The inputs as they arrived, and as the op needs them.
  const Operands& given() const;
  const Operands& inputs() const;
  const Operands& outputs() const;
  // An id that InferForward takes back.
  const std::string& strategy() const;
  const std::optional<CostModel>& cost() const;
  const std::vector<Step>& steps() const;

  // Each figure is kUnknown if it depends on a size that is.
  //
  // The sum, over each run of each step, of the largest receipt by one device.
  int64_t comm_bytes() const;
  // The same, however rows are routed.
  int64_t worst_bytes() const;
  // The time that those steps take under the cost model, or 0 without one.
  double comm_seconds() const;
  // On the busiest device.
  double flops() const;
  // The peak on the fullest device: the inputs as given, and every other shard
  // from the step that makes it to its last use.
  int64_t memory_bytes() const;

  // For a graph's plan. The first has each node's name with its strategy's id,
  // which PropagateOptions takes back. The second has each tensor as it rests:
  // as it is annotated, enters or leaves, or else as its op leaves it.
  std::vector<std::pair<std::string, std::string>> strategies() const;
  Operands layouts() const;
  // The elements of its weights.
  int64_t parameters() const;

  // For the engine alone.
  const PlanSource& source() const { return *source_; }

  bool operator==(const Plan& other) const;

 private:
  std::shared_ptr<const PlanSource> source_;
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_PLAN_H_
