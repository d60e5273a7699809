// Minimises a sum of cost tables over discrete variables, by eliminating one
// variable at a time. It is exact while no table outgrows a limit. Past that it
// eliminates from parts of a bucket separately, which only estimates. The limit
// falls until all the tables together fit a budget.
#ifndef SHARDWISE_SOLVE_ELIMINATION_H_
#define SHARDWISE_SOLVE_ELIMINATION_H_

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"

namespace shardwise {

// Variables, ascending.
using Scope = absl::InlinedVector<int, 6>;

// A cost for each value of a scope's variables, row-major.
using CostTable = std::vector<double>;

class Eliminator {
 public:
  // Picks the order, for tables over `scopes` and for variables with about
  // `sizes` values. No table gets more than `max_entries`.
  Eliminator(const std::vector<int>& sizes, std::vector<Scope> scopes,
             double max_entries = 1 << 19);

  // The best value of each variable, the lowest on a tie. `tables` go with the
  // scopes. Where buckets hold the same tables in the same way, as the layers
  // of a model do, the work is done once.
  absl::StatusOr<std::vector<int>> Minimise(
      const std::vector<int>& sizes, std::vector<const CostTable*> tables);

 private:
  // Adds up some tables, and takes the least over `variable`.
  struct Bucket {
    int variable;
    absl::InlinedVector<int, 6> tables;
    int result;   // Its table's index.
    int pattern;  // Equal for buckets whose scopes overlap in the same way.
  };

  void MakeBuckets(const std::vector<int>& sizes);
  void AddBucket(int variable, absl::InlinedVector<int, 6> tables, Scope scope);
  CostTable Eliminate(const Bucket& bucket, const std::vector<int>& sizes,
                      const std::vector<const CostTable*>& tables) const;

  // What Eliminate allocates besides its result. It also measures its time.
  double ScratchBytes(const Bucket& bucket,
                      const std::vector<int>& sizes) const;
  std::vector<int> BestValues(
      const std::vector<int>& sizes,
      const std::vector<const CostTable*>& tables) const;

  size_t num_given_;
  double max_entries_;         // Of a bucket.
  std::vector<Scope> scopes_;  // The given tables', then those of the results.
  std::vector<Bucket> buckets_;
  absl::flat_hash_map<absl::InlinedVector<int8_t, 32>, int> patterns_;
};

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_ELIMINATION_H_
