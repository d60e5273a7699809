// Solutions between others. Where two differ, they do so in patches that no
// link joins, such as one in each layer, and any of them can be taken alone.
#ifndef SHARDWISE_SOLVE_BLEND_H_
#define SHARDWISE_SOLVE_BLEND_H_

#include "shardwise/solve/goal.h"

namespace shardwise {

// Takes those patches of `others` that bring `values` nearest to the cap, and
// then lower the objective most. That is a knapsack, which it anneals. `credit`
// is about what the whole cap is worth.
void Blend(const Problem& problem, const Goal& goal, double credit,
           absl::Span<const Assignment> others, Assignment& values);

// Takes all of `other` from some depth on, if any depth makes for such a gain.
// That serves where they differ throughout, and so in one patch.
void Splice(const Problem& problem, const Goal& goal, const Assignment& other,
            Assignment& values);

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_BLEND_H_
