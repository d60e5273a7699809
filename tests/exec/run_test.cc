// Run reads its inputs in place and makes its results in place, which Verify
// does not.
#include <gtest/gtest.h>

#include <atomic>
#include <new>
#include <thread>

#include "shardwise/base/parallel.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/verify/compare.h"
#include "shardwise/verify/sweep.h"
#include "shardwise/verify/trial.h"

namespace shardwise {
namespace {

void ExpectRunsRight(const Plan& plan, Random& random) {
  const OpCall& call = *plan.source().call();
  const Oracle oracle = *Oracle::For(call, *HostBackend().device);
  Trial trial = *Trial::Draw(oracle, plan.given().specs, {}, random.Next());
  Arrays arrays(trial.inputs().size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    const std::optional<TensorSpec>& spec = plan.given()[i];
    const std::optional<Values>& values = trial.inputs()[i];
    if (!spec || !values) continue;
    arrays[i] = *Array::FromDoubles(spec->dtype(), values->shape, values->data);
  }
  const absl::StatusOr<RunResult> result = shardwise::Run(plan, arrays);
  ASSERT_EQ(result.status(), absl::OkStatus());
  for (size_t i = 0; i < plan.outputs().size(); ++i) {
    const std::optional<TensorSpec>& spec = plan.outputs()[i];
    const std::optional<Array>& global = result->outputs[i];
    ASSERT_EQ(spec.has_value(), global.has_value());
    if (!spec || !global) continue;
    const int id = call.declaration.outputs[i];

    const TensorSpec whole =
        *TensorSpec::Replicated(spec->shape(), Mesh(), spec->dtype());
    for (const auto& [layout, shards] : {std::pair(*spec, result->shards[i]),
                                         std::pair(whole, Shards{*global})}) {
      const Comparison comparison =
          *Compare(trial, id, "a result", layout, shards);
      EXPECT_EQ(comparison.failure.value_or(Failure()).message, "")
          << plan.op() << " " << plan.strategy();
    }
  }
}

TEST(Run, EveryOpMatchesItsReferenceOnSplitInputs) {
  const Mesh mesh = *Mesh::Create({2, 3});
  Random random(0);
  for (const std::string& op : Ops()) {
    auto calls = SweptCalls(op, mesh, DType::kFloat32);
    if (!calls.ok()) calls = SweptCalls(op, mesh, DType::kInt32);
    for (SweptCall call : *calls) {
      for (std::optional<TensorSpec>& spec : call.inputs) {
        if (!spec) continue;
        const Layout layout = RandomLayout(*spec, random).layout();
        spec = spec->WithLayout(layout.Only(layout.split_axes()));
      }
      ExpectRunsRight(
          *InferForward(op, call.inputs, call.attrs, {.mesh = mesh}), random);
    }
  }
}

TEST(Run, RanksRunSideBySideForSeveralCallersAtOnce) {
  const TensorSpec x = *TensorSpec::FromPlacements(
      {300, 512}, *Mesh::Create({4, 2}), "S(0),S(1)");
  const Plan plan = *InferForward("rms_norm", {x});
  const auto run = [&](uint64_t seed) {
    Random random(seed);
    for (int round = 0; round < 2; ++round) ExpectRunsRight(plan, random);
  };
  const std::jthread other(run, 1);
  run(2);
}

TEST(ParallelFor, HandsAWorkersLackOfMemoryToTheCallerAndGoesOn) {
  const auto fail = [](int64_t /*begin*/, int64_t /*end*/) {
    throw std::bad_alloc();
  };
  EXPECT_THROW(ParallelFor(64, kParallelWork, fail), std::bad_alloc);
  std::atomic<int64_t> done = 0;
  ParallelFor(64, kParallelWork,
              [&](int64_t begin, int64_t end) { done += end - begin; });
  EXPECT_EQ(done, 64);
}

}  // namespace
}  // namespace shardwise
