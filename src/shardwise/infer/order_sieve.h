// Tells apart the orders of the axes on a dim that may differ in price.
#ifndef SHARDWISE_INFER_ORDER_SIEVE_H_
#define SHARDWISE_INFER_ORDER_SIEVE_H_

#include "absl/container/inlined_vector.h"
#include "shardwise/reshard/cost_model.h"

namespace shardwise {

// On even, plain shards, the order of a target's axes matters to a step only
// by whether the shards nest, and by how slow the axes that it shifts are. Of
// the 720 orders of six axes, that leaves a handful.
class OrderSieve {
 public:
  // No axis of `mesh` has size 1. Without a `cost`, all are as fast.
  OrderSieve(const Mesh& mesh, const CostModel* cost)
      : mesh_(mesh), cost_(cost) {}

  // Takes account of a reshard in which the order lays dim `d` of `to`. With
  // `lays_both`, that of `from` is the start of the order too.
  void Add(const Layout& from, const Layout& to, int d, bool lays_both);

  // False if an earlier order had the same price in each of those.
  bool Passes(AxisList order);

 private:
  // The axes that some step starts from, against places `first` to `end`.
  struct Start {
    AxisList axes;
    int first;
    int end;

    bool operator==(const Start&) const = default;
  };
  struct Mark {
    bool nests = true;
    bool cuts_alike = true;
    double latency = 0;
    double byte_seconds = 0;

    bool operator==(const Mark&) const = default;
  };

  Mark MarkOf(AxisList order, const Start& start) const;

  const Mesh& mesh_;
  const CostModel* cost_;
  absl::InlinedVector<Start, 8> starts_;
  absl::InlinedVector<Mark, 32> seen_;  // By order and start.
  bool is_first_ = true;
};

}  // namespace shardwise

#endif  // SHARDWISE_INFER_ORDER_SIEVE_H_
