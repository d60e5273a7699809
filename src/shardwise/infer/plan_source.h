// Where a Plan's content comes from. Planners ask for many plans and read few,
// so each part is worked out on first use.
#ifndef SHARDWISE_INFER_PLAN_SOURCE_H_
#define SHARDWISE_INFER_PLAN_SOURCE_H_

#include <memory>
#include <optional>
#include <string>

#include "shardwise/base/lazy.h"
#include "shardwise/infer/plan.h"
#include "shardwise/infer/program.h"

namespace shardwise {

struct Planning;

class PlanSource {
 public:
  // All that is known without planning a reshard.
  struct Summary {
    std::string op;
    Attrs attrs;
    Operands given;
    Operands inputs;
    Operands outputs;
    Specs pinned;  // The outputs that the caller fixed; may be short.
    std::string strategy;
    std::optional<CostModel> cost;
    std::shared_ptr<const Planning> planning;  // If Autoshard made it.
  };

  virtual ~PlanSource() = default;
  const Summary& summary() const;
  const Program& program() const;
  // Often all that a caller reads, so a source may have them sooner.
  virtual const Operands& outputs() const { return summary().outputs; }
  // The op's call, for a plan of one op.
  virtual const OpCall* call() const { return nullptr; }

 private:
  virtual Summary MakeSummary() const = 0;
  virtual Program MakeProgram() const = 0;

  Lazy<Summary> summary_;
  Lazy<Program> program_;
};

// From parts that are worked out already.
Plan MakePlan(PlanSource::Summary summary, Program program);

// The call of a plan of one op, or null for a reshard or a graph.
const OpCall* SoleCall(absl::string_view op, const Program& program);

// `plan`, unless its figures overflow 64 bits. None exceeds `bytes`, that of
// all its tensors, times the devices, so most plans need not be worked out.
absl::StatusOr<Plan> CheckFigures(Plan plan, const Mesh& mesh, double bytes);
absl::StatusOr<Plan> CheckFigures(Plan plan);

}  // namespace shardwise

#endif  // SHARDWISE_INFER_PLAN_SOURCE_H_
