// Describes a program's kernel steps to a device.
#ifndef SHARDWISE_EXEC_CALLS_H_
#define SHARDWISE_EXEC_CALLS_H_

#include "shardwise/exec/device.h"
#include "shardwise/infer/program.h"

namespace shardwise {

// What `rank` holds of the whole batch's tensor in that micro-batch.
Region RegionOf(const Program& program, int slot, int rank, int turn);

// The part that all ranks share. It refers to `program`.
KernelCall CallFor(const Program& program, const Step& step);
// Fills in the rest, but for the buffers and the card.
void Aim(const Program& program, const Step& step, int rank, int turn,
         KernelCall& call);

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_CALLS_H_
