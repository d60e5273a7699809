// Each file in inputs/<target>/ starts the fuzzer off, or once showed a fault.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "tests/fuzz/targets.h"

namespace shardwise {
namespace {

TEST(Fuzz, KeptInputsBreakNoPromise) {
  const std::filesystem::path inputs = SHARDWISE_FUZZ_INPUTS;
  for (const FuzzTarget& target : FuzzTargets()) {
    int count = 0;
    for (const auto& file : std::filesystem::directory_iterator(
             inputs / std::string(target.name))) {
      std::ostringstream bytes;
      bytes << std::ifstream(file.path(), std::ios::binary).rdbuf();
      // A broken promise ends the process, so the name goes first.
      std::cerr << file.path() << "\n";
      target.run(bytes.str());
      ++count;
    }
    EXPECT_GT(count, 0) << target.name;
  }
}

}  // namespace
}  // namespace shardwise
