// One step of a plan: a local kernel, or a move of one tensor.
#ifndef SHARDWISE_INFER_STEP_H_
#define SHARDWISE_INFER_STEP_H_

#include <cstdint>
#include <string>

#include "shardwise/reshard/move.h"
#include "shardwise/rule/declaration.h"

namespace shardwise {

struct Step {
  StepKind kind = StepKind::kKernel;
  std::string tensor;  // The tensor that it moves or makes.
  std::string kernel;  // For a kernel step.
  TensorSpec source;   // A kernel step's is its target.
  TensorSpec target;
  AxisSet axes;             // The mesh axes that it spans.
  int64_t comm_bytes = 0;   // The largest receipt by one device.
  double comm_seconds = 0;  // With a cost model.
  std::string reason;

  // The rest is the wiring, for the executor alone.
  TensorIds reads;  // Slots, with kAbsent for a kernel's missing input.
  int writes = kAbsent;
  // A kernel step's call in Program::sites, and its stage there.
  int site = -1;
  int stage = -1;

  Move move() const { return {kind, source.layout(), target.layout(), axes}; }
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_STEP_H_
