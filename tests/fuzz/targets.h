// What is done with each fuzzed input, by the fuzzer and by the test that
// replays its finds.
#ifndef TESTS_FUZZ_TARGETS_H_
#define TESTS_FUZZ_TARGETS_H_

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace shardwise {

struct FuzzTarget {
  absl::string_view name;
  // Reads the input, and uses what is accepted as a caller would. It ends the
  // process if Shardwise breaks a promise on the way.
  void (*run)(absl::string_view input);
};

absl::Span<const FuzzTarget> FuzzTargets();

}  // namespace shardwise

#endif  // TESTS_FUZZ_TARGETS_H_
