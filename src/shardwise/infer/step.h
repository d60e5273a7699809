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
  AxisSet axes;  // The mesh axes that it spans.
  // The largest receipt by one device. A dispatch's is for even routing.
  int64_t comm_bytes = 0;
  double comm_seconds = 0;  // With a cost model.
  std::string reason;
  bool is_backward = false;
  // It runs once a batch, and not for each of several micro-batches.
  bool is_once = false;

  // The rest is the wiring, for the executor alone.
  TensorIds reads;  // Slots, with kAbsent for a kernel's missing input.
  int writes = kAbsent;
  // A kernel step's call in Program::sites, and its stage there. A dispatch
  // has a call too, and reads its ids second.
  int site = -1;
  int stage = -1;

  // The same as `comm_bytes`, but for a dispatch in which every row goes
  // everywhere.
  int64_t worst_bytes() const;

  // Whether it is a dispatch on the way out, whose result lacks rows.
  bool sends_rows() const {
    return kind == StepKind::kDispatch && move().reduced().empty();
  }
  Move move() const { return {kind, source.layout(), target.layout(), axes}; }
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_STEP_H_
