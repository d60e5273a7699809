// The order in which every rank works through a plan when it trains.
#ifndef SHARDWISE_TRAIN_AGENDA_H_
#define SHARDWISE_TRAIN_AGENDA_H_

#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "shardwise/infer/plan.h"
#include "shardwise/infer/program.h"

namespace shardwise {

// Steps that run as one: a move, a kernel, or all those of a fused call with
// its dispatches.
struct Unit {
  std::vector<int> steps;
  // Slots. The second leaves out those that nothing else needs.
  std::vector<int> reads;
  std::vector<int> writes;
};

struct Task {
  enum Kind : uint8_t {
    kRun,     // The unit. A collective is only started.
    kFinish,  // Waits for that, and so turns the value into a shard.
    kAdd,     // Adds a term to its sum, which it reads second, unless it is the
              // first.
    kEmit,    // Hands out a result. `unit` is its place among the outputs.
  };

  Kind kind;
  int unit;
  int turn;
  bool is_backward;
  // Values, as ValueOf numbers them. Nothing later reads those of `frees`.
  std::vector<int64_t> reads;
  std::vector<int64_t> writes;
  std::vector<int64_t> frees;
};

struct Agenda {
  // For the outputs that are `wanted`. A call of an op among `fused` is one
  // unit unless something moves between its stages.
  static absl::StatusOr<Agenda> Create(
      const Plan& plan, const std::vector<bool>& wanted,
      const absl::flat_hash_set<std::string>& fused);

  std::vector<Unit> units;
  std::vector<Task> tasks;
};

// A slot has one value, or if it varies, one for each micro-batch.
int64_t ValueOf(const Program& program, int slot, int turn);

// With further steps that leave each output in the layout of its entry, if any.
Plan WithOutputsIn(const Plan& plan, const Specs& targets);

}  // namespace shardwise

#endif  // SHARDWISE_TRAIN_AGENDA_H_
