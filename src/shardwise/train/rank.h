// One rank's part in the kernels and dispatches of a unit.
#ifndef SHARDWISE_TRAIN_RANK_H_
#define SHARDWISE_TRAIN_RANK_H_

#include <string>
#include <vector>

#include "shardwise/exec/mover.h"
#include "shardwise/train/agenda.h"

namespace shardwise {

// Runs the unit's kernels, from and to buffers that go by its reads and writes.
// Those of dispatched tensors have only the rows that travel. `draw` is added
// to the call's seed.
absl::StatusOr<Buffers> LaunchUnit(const Program& program, const Unit& unit,
                                   int rank, int turn, Device& device,
                                   const Buffers& reads, int64_t draw);

// Units with the same text do the same on a rank.
std::string SignatureOf(const Program& program, const Unit& unit, int turn);

// The seeds of the calls that may draw by a framework's generator: all those
// with that seed, forward, backward and again, have the same shards.
absl::flat_hash_set<int64_t> SeedsOfLikeShards(const Program& program);

// Of a dispatch, by member of the group.
struct Routes {
  // Places in the rank's own shard, and among the rows of its ids.
  std::vector<std::vector<int64_t>> sent;
  std::vector<std::vector<int64_t>> served;
};

Routes RoutesOf(const Program& program, const Step& step, int rank,
                const Array& ids);

}  // namespace shardwise

#endif  // SHARDWISE_TRAIN_RANK_H_
