// Holds the price, its lower bound and the exact figure against each other.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "shardwise/infer/edge.h"
#include "shardwise/infer/infer.h"
#include "shardwise/io/request_json.h"
#include "shardwise/layout/placements.h"
#include "shardwise/layout/spelling.h"
#include "shardwise/reshard/receipt.h"
#include "shardwise/verify/random.h"

namespace shardwise {
namespace {

// A reshard between random layouts.
struct Pair {
  Pair(Random& random, int64_t longest_axis, bool even,
       bool interleaves = false, int most_axes = 4) {
    std::vector<int64_t> sizes(1 + random.Below(most_axes));
    for (int64_t& size : sizes) {
      size = 1 + random.Below(longest_axis);
      model.latency.push_back(random.Chance(0.5) ? 0 : 1e-8);
      model.bandwidth.push_back(std::pow(10, 8 + random.Below(3)));
    }
    const Mesh mesh = *Mesh::Create(sizes);
    Shape shape(random.Below(4));
    for (int64_t& size : shape) {
      size = even ? mesh.num_devices() * (1 + random.Below(3))
                  : random.Below(random.Chance(0.5) ? 12 : 300);
    }
    const TensorSpec whole = *TensorSpec::Replicated(shape, mesh);
    from = RandomLayout(whole, random);
    to = RandomLayout(whole, random);
    if (!interleaves) return;
    from = RandomBlocks(from, random);
    to = RandomBlocks(to, random);
  }

  double Price(const CostModel* cost) const {
    return Router(from.shape(), from.dtype(), from.mesh(), cost)
        .Price(from.layout(), to.layout());
  }

  std::string ToString() const {
    return RequestJson({.op = std::string(kReshardOp),
                        .inputs = {from},
                        .outputs = {to},
                        .cost = model},
                       0);
  }

  TensorSpec from;
  TensorSpec to;
  CostModel model;
};

TEST(Price, EqualsThePlansFigure) {
  Random random(0);
  for (int round = 0; round < 8000; ++round) {
    const Pair pair(random, 4, /*even=*/round % 4 > 0,
                    /*interleaves=*/round % 8 < 2);
    ASSERT_EQ(pair.Price(nullptr), Reshard(pair.from, pair.to)->comm_bytes())
        << pair.ToString();
    const double seconds = pair.Price(&pair.model);
    ASSERT_NEAR(seconds,
                Reshard(pair.from, pair.to, pair.model)->comm_seconds(),
                1e-12 * seconds)
        << pair.ToString();
  }
}

Edge EdgeOf(const Pair& pair, bool fixes_source, int slowest) {
  Edge edge{.shape = pair.from.shape(),
            .bytes = 4.0 * static_cast<double>(NumElements(pair.from.shape())),
            .is_even = pair.from.num_dims() > 0};
  (fixes_source ? edge.source : edge.target) =
      &(fixes_source ? pair.from : pair.to).layout();
  edge.Survey(pair.from.mesh(), slowest);
  return edge;
}

TEST(Price, IsNeverBelowItsBoundOnEvenShards) {
  Random random(1);
  for (int round = 0; round < 30000; ++round) {
    const Pair pair(random, 3, /*even=*/true, /*interleaves=*/false,
                    /*most_axes=*/6);
    const Mesh& mesh = pair.from.mesh();
    const CostModel* cost = round % 4 > 0 ? &pair.model : nullptr;
    const PriceBound bound(mesh, cost);
    const Edge edge = EdgeOf(pair, random.Chance(0.7), bound.slowest());
    const auto from = EdgeOf(pair, true, -1).fixed_along;
    const auto to = EdgeOf(pair, false, -1).fixed_along;
    Effect all;
    Effect some;
    for (int axis = 0; axis < mesh.num_axes(); ++axis) {
      const Effect effect = edge.EffectOf(mesh, axis, from[axis], to[axis]);
      all = all | effect;
      // The search knows only some of the bits, until it reaches a leaf.
      const std::array mask = {random.Next(), random.Next()};
      some = some | (effect & std::bit_cast<Effect>(mask));
    }
    ASSERT_LE(std::max(bound(all, edge), bound(some, edge)),
              pair.Price(cost) * (1 + 1e-14))
        << pair.ToString();
  }
}

TEST(OrderSieve, LetsThroughAnOrderOfEachPrice) {
  Random random(4);
  int sifted = 0;
  for (int round = 0; round < 3000; ++round) {
    const Pair pair(random, 4, /*even=*/true, /*interleaves=*/false,
                    /*most_axes=*/5);
    const Mesh& mesh = pair.from.mesh();
    if (pair.from.num_dims() == 0 || mesh.wide_axes().size() < mesh.num_axes())
      continue;
    const int d = static_cast<int>(random.Below(pair.from.num_dims()));
    Layout to = pair.to.layout();
    OrderSieve sieve(mesh, &pair.model);
    sieve.Add(pair.from.layout(), to, d, /*lays_both=*/false);
    std::vector<int> axes = to.dims[d].ToSet().ToVector();
    std::vector<double> prices;
    do {
      to.dims[d] = {};
      for (const int axis : axes) to.dims[d].push_back(axis);
      const double price =
          Router(pair.from.shape(), pair.from.dtype(), mesh, &pair.model)
              .Price(pair.from.layout(), to);
      if (sieve.Passes(to.dims[d])) {
        prices.push_back(price);
        continue;
      }
      ++sifted;
      ASSERT_NE(std::ranges::find(prices, price), prices.end())
          << pair.ToString();
    } while (std::ranges::next_permutation(axes).found);
  }
  EXPECT_GT(sifted, 200);
}

TEST(LargestReceipt, IsThatOfTheBusiestRankOnUnevenShards) {
  Random random(2);
  for (int round = 0; round < 3000; ++round) {
    const Pair pair(random, round % 10 == 0 ? 9 : 5, /*even=*/false,
                    /*interleaves=*/round % 3 == 0);
    const Plan plan = *Reshard(pair.from, pair.to);
    for (const Step& step : plan.steps()) {
      int64_t largest = 0;
      for (int rank = 0; rank < plan.mesh().num_devices(); ++rank) {
        largest =
            std::max(largest, ReceivedBytes(step.source, step.move(), rank));
      }
      ASSERT_EQ(step.comm_bytes, largest) << pair.ToString();
    }
  }
}

TEST(BusiestReceipt, IsThatOfTheBusiestRankOnEvenInterleavings) {
  Random random(3);
  const auto pick = [&](std::vector<int64_t> among) {
    return among[random.Below(std::ssize(among))];
  };
  for (int round = 0; round < 6000;) {
    const Mesh mesh =
        *Mesh::Create({pick({2, 4, 6, 8}), pick({2, 3, 4}), pick({2, 4})});
    const Shape shape = {pick({256, 1728}), pick({5, 64, 72})};
    std::array<Layout, 2> ends = {Layout::Replicated(2), Layout::Replicated(2)};
    for (Layout& layout : ends) {
      const int64_t first = random.Below(3);
      for (int turn = 0; turn < 3; ++turn) {
        const int axis = static_cast<int>(first + turn) % 3;
        if (random.Chance(0.2)) continue;
        layout.dims[random.Chance(0.7) ? 0 : 1].push_back(axis);
        layout.SetBlocks(axis, Blocks::Factor(pick({1, 1, 2, 3, 4, 8, 16})));
      }
    }
    const auto& [from, to] = ends;
    if (!CheckBlocks(shape, from, mesh).ok() ||
        !CheckBlocks(shape, to, mesh).ok())
      continue;
    int64_t largest = 0;
    for (int rank = 0; rank < mesh.num_devices(); ++rank) {
      const Region held = ShardRegion(shape, from, mesh, rank);
      const Region wanted = ShardRegion(shape, to, mesh, rank);
      largest = std::max(largest, NumElements(ShapeOf(wanted)) -
                                      held[0].CountCommon(wanted[0]) *
                                          held[1].CountCommon(wanted[1]));
    }
    ASSERT_EQ(BusiestReceipt(shape, mesh, from, to, /*all_reduce=*/false),
              largest)
        << mesh.ToString() << ShapeText(shape) << PlacementsText(from, mesh)
        << " to " << PlacementsText(to, mesh);
    ++round;
  }
}

}  // namespace
}  // namespace shardwise
