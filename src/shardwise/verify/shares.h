// Cuts drawn values into each rank's shard, and a partial input's into terms.
#ifndef SHARDWISE_VERIFY_SHARES_H_
#define SHARDWISE_VERIFY_SHARES_H_

#include <vector>

#include "shardwise/exec/array.h"
#include "shardwise/verify/random.h"
#include "shardwise/verify/reference.h"

namespace shardwise {

// How many of the shares of a partial sum or average are off by a random
// amount, of up to the value's own size. One more makes up for them.
int ShareOffsets(const TensorSpec& spec, bool integers);

// How far the magnitudes of a small integer's shares, added up, can exceed its
// own.
double ShareExcess(const TensorSpec& spec);

// One global array for each position along the partial axes of `spec`. They are
// unequal, of mixed sign, and reduce to exactly `values`. For max and min any
// one position holds the extreme. With `wide`, floats are float64. With
// `lone_nans`, only one position holds the NaN of a max or min.
absl::StatusOr<std::vector<Array>> DrawShares(const TensorSpec& spec,
                                              const Values& values,
                                              bool integers, bool wide,
                                              Random& random,
                                              bool lone_nans = false);

class ShardedInputs {
 public:
  // It refers to `specs`.
  static absl::StatusOr<ShardedInputs> Draw(const Specs& specs,
                                            const ValueList& values,
                                            bool integers, bool wide,
                                            Random& random,
                                            bool lone_nans = false);
  absl::StatusOr<Array> operator()(size_t input, int rank) const;

 private:
  std::vector<const TensorSpec*> specs_;
  std::vector<std::vector<Array>> shares_;
};

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_SHARES_H_
