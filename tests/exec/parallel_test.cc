#include "shardwise/base/parallel.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <vector>

namespace shardwise {
namespace {

bool CoversOnce(int64_t rows, int64_t columns) {
  std::vector<int> visits(rows * columns);
  ParallelFor(rows, kParallelWork, [&](int64_t row, int64_t rows_end) {
    for (; row < rows_end; ++row) {
      ParallelFor(columns, kParallelWork, [&](int64_t column, int64_t end) {
        for (; column < end; ++column) ++visits[row * columns + column];
      });
    }
  });
  return std::ranges::count(visits, 1) == rows * columns;
}

TEST(ParallelForTest, NestedCallsFromSeveralThreadsCoverEachIndexOnce) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int rows = 0; rows < 100; ++rows) EXPECT_TRUE(CoversOnce(rows, 7));
    });
  }
}

TEST(ParallelForTest, SmallWorkIsOneCallOnTheCallersThread) {
  std::vector<std::thread::id> calls;
  ParallelFor(100, 8, [&](int64_t, int64_t) {
    calls.push_back(std::this_thread::get_id());
  });
  EXPECT_EQ(calls, std::vector{std::this_thread::get_id()});
}

// ThreadSanitizer does not allow new threads after a fork.
#ifndef __SANITIZE_THREAD__
TEST(ParallelForTest, WorksAfterAFork) {
  ASSERT_TRUE(CoversOnce(100, 3));
  const pid_t child = fork();
  if (child == 0) std::_Exit(CoversOnce(100, 3) ? 0 : 1);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}
#endif

}  // namespace
}  // namespace shardwise
