// Solutions between two others. Where those differ, they do so in patches that
// no link joins, such as one in each layer, and any of them can be taken alone.
#ifndef SHARDWISE_SOLVE_BLEND_H_
#define SHARDWISE_SOLVE_BLEND_H_

#include "shardwise/solve/goal.h"

namespace shardwise {

// Takes the patches of `other` that bring `values` nearer to the cap, or that
// keep it and lower the objective.
void Blend(const Problem& problem, const Goal& goal, const Assignment& other,
           Assignment& values);

// Takes all of `other` from some depth on, if any depth makes for such a gain.
// That serves where they differ throughout, and so in one patch.
void Splice(const Problem& problem, const Goal& goal, const Assignment& other,
            Assignment& values);

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_BLEND_H_
