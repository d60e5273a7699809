// Whose elements a rank takes in a step that moves a tensor on one mesh.
#ifndef SHARDWISE_EXEC_SENDERS_H_
#define SHARDWISE_EXEC_SENDERS_H_

#include <vector>

#include "shardwise/infer/step.h"
#include "shardwise/layout/reduction.h"

namespace shardwise {

// A rank whose elements go to one term of another's new shard.
struct Sender {
  int rank;
  int term;
};

// The group of `to` along `axes`, with a term for each place along `reduced`.
std::vector<Sender> SendersAlong(const Mesh& mesh, int to, AxisSet axes,
                                 AxisSet reduced);

// For a step from a spill, whose terms are sums with gaps. `before` goes by
// rank.
std::vector<Sender> SendersOfSpills(const Step& step,
                                    absl::FunctionRef<Region(int)> before,
                                    int to, const Region& after);

// Whether `rank` keeps its values in a step that makes a tensor partial.
bool KeepsValues(const Step& step, int rank);

// What a rank holds of a partial tensor where it has no term: the identity.
// As a bool, the maximum's minus infinity would be true.
inline double Padding(Reduce reduce, DType dtype) {
  return dtype == DType::kBool && reduce == Reduce::kMax ? 0 : Identity(reduce);
}

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_SENDERS_H_
