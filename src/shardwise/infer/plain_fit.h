// The answer, without a search, to most of the calls in a model.
#ifndef SHARDWISE_INFER_PLAIN_FIT_H_
#define SHARDWISE_INFER_PLAIN_FIT_H_

#include <optional>

#include "shardwise/infer/strategy.h"

namespace shardwise {

// The strategy in which each axis goes on splitting the one factor that it
// splits in `inputs`, if that is sure to be the best in bytes: it moves
// nothing, shares the work of every stage evenly, and is alone in doing both.
std::optional<Strategy> PlainFit(const StrategySpace& space,
                                 const Specs& inputs);

}  // namespace shardwise

#endif  // SHARDWISE_INFER_PLAIN_FIT_H_
