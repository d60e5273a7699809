// Dispatch: an axis splits an op's rows as they come and go, and the factor to
// which they are routed while it runs. A row travels only to the ranks that
// have something that it chose, and comes back as a sum.
//
// In layouts it is a gather and a reduce-scatter. What does not travel is zero.
#ifndef SHARDWISE_INFER_DISPATCH_H_
#define SHARDWISE_INFER_DISPATCH_H_

#include "shardwise/infer/strategy.h"
#include "shardwise/reshard/move.h"

namespace shardwise {

// Estimates take the busiest rank to get this many times its even share of
// routed rows, as far as there are that many.
inline constexpr double kUnevenRouting = 1.5;

class Dispatch {
 public:
  Dispatch(const StrategySpace& space, const Strategy& strategy);

  // Those of several devices.
  AxisSet axes() const { return axes_; }
  // Whether a dispatch step moves that tensor of the declaration.
  bool Moves(int tensor) const;
  // That step, for a tensor that it moves.
  Move MoveOf(int tensor) const;
  // What `rank` has of the factor to which rows are routed.
  Indices Targets(int rank) const;

  // The part of all rows that one rank gets if each makes distinct choices, and
  // all are as likely.
  double EvenShare() const;
  // Of a step whose bytes would be `worst` if every row went everywhere.
  int64_t EvenBytes(int64_t worst) const;
  // Bytes, or with a `cost` seconds.
  double Price(int tensor, const CostModel* cost) const;
  // What the busiest rank needs for its rows of a shard that has `all` bytes.
  int64_t Room(int64_t all) const;

 private:
  const StrategySpace& space_;
  const Strategy& strategy_;
  const Routing& routing_;
  AxisSet axes_;
};

// What a stage holds while it runs, beside its operands.
int64_t ScratchBytes(const StrategySpace& space, const Strategy& strategy,
                     int stage);

}  // namespace shardwise

#endif  // SHARDWISE_INFER_DISPATCH_H_
