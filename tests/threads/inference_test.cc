// Many threads infer and read shared plans, while ops are registered.
// The tsan preset runs this under ThreadSanitizer.
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "shardwise/infer/infer.h"
#include "shardwise/rule/notation.h"

namespace shardwise {
namespace {

constexpr int kThreads = 8;
constexpr int kRounds = 40;

template <typename Work>
void OnThreads(Work work) {
  std::latch start(kThreads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int t = 0; t < kThreads; ++t) {
    threads.emplace_back([&, t] {
      start.arrive_and_wait();
      work(t);
    });
  }
}

Specs ConflictingInputs() {
  const Mesh mesh = *Mesh::Create({2, 3, 2, 2});
  return {*TensorSpec::FromPlacements({50, 24}, mesh, "S(0),S(1),P,R"),
          *TensorSpec::FromPlacements({24, 36}, mesh, "S(1),S(1),S(0),P")};
}

TEST(Threads, InferWhileOthersRegisterOps) {
  static std::atomic<int> runs = 0;  // A name can be registered only once.
  const int run = runs++;
  const Specs inputs = ConflictingInputs();
  const Plan expected = *InferForward("matmul", inputs);
  const auto name = [&](int thread, int round) {
    return absl::StrCat("product_", run, "_", thread, "_", round);
  };
  OnThreads([&](int thread) {
    for (int round = 0; round < kRounds; ++round) {
      const Notation notation =
          *Notation::Parse("x[m k] y[k n] -> out[m n] sum k {x y}");
      ASSERT_EQ(RegisterOp(*OpFromNotation(name(thread, round), notation)),
                absl::OkStatus());
      EXPECT_EQ(InferForward(name(thread, round), inputs)->outputs(),
                expected.outputs());
      // A neighbour's op is either whole or unknown.
      const auto other =
          InferForward(name((thread + 1) % kThreads, round), inputs);
      EXPECT_TRUE(other.ok() ? other->comm_bytes() == expected.comm_bytes()
                             : absl::IsInvalidArgument(other.status()));
      EXPECT_TRUE(*InferForward("matmul", inputs) == expected);
    }
  });
}

TEST(Threads, OnlyOneRegistrationOfANameWins) {
  static std::atomic<int> runs = 0;
  const std::string name = absl::StrCat("contested_", runs++);
  std::atomic<int> wins = 0;
  OnThreads([&](int /*thread*/) {
    const Notation notation = *Notation::Parse("x[..] -> out[..]");
    wins += RegisterOp(*OpFromNotation(name, notation)).ok() ? 1 : 0;
  });
  EXPECT_EQ(wins, 1);
}

TEST(Threads, ShareAPlanThatIsNotWorkedOutYet) {
  const Specs inputs = ConflictingInputs();
  const Plan expected = *InferForward("matmul", inputs);
  const Plan gradient = *InferGrad(expected);
  std::vector<Plan> plans;
  plans.reserve(kRounds);
  for (int i = 0; i < kRounds; ++i)
    plans.push_back(*InferForward("matmul", inputs));
  OnThreads([&](int thread) {
    for (const Plan& plan : plans) {
      if (thread % 2 == 0) {
        EXPECT_EQ(plan.outputs(), expected.outputs());
      }
      EXPECT_EQ(plan.comm_bytes(), expected.comm_bytes());
      EXPECT_TRUE(*InferGrad(plan) == gradient);
    }
  });
}

}  // namespace
}  // namespace shardwise
