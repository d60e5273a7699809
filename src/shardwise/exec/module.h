// Optional parts, each a shared library that is loaded on first use, so that
// nothing else depends on a driver or on MPI.
#ifndef SHARDWISE_EXEC_MODULE_H_
#define SHARDWISE_EXEC_MODULE_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

// A module's entry point, which runs once and registers what the module offers:
//
//   SHARDWISE_MODULE() { return RegisterDevice("toy", {Cards, Open}); }
//
// The number in its name rises when Device or Communicator changes, so that a
// module built against older headers is refused.
#define SHARDWISE_MODULE_ENTRY shardwise_module_2
#define SHARDWISE_MODULE()                                               \
  static absl::Status StartModule();                                     \
  extern "C" [[gnu::visibility("default")]] void SHARDWISE_MODULE_ENTRY( \
      absl::Status* status) {                                            \
    *status = StartModule();                                             \
  }                                                                      \
  static absl::Status StartModule()

namespace shardwise {

// Loads shardwise_<name>.so and runs its entry point, unless that is done. It
// looks in the folders of SHARDWISE_MODULE_PATH, then beside this library. The
// error is NotFound without such a file, and Unavailable if the file does not
// load, as when a library that it needs is missing. Safe from any thread.
absl::Status LoadModule(absl::string_view name);

// The modules whose names start with `prefix`, sorted and without it.
std::vector<std::string> FindModules(absl::string_view prefix);

}  // namespace shardwise

#endif  // SHARDWISE_EXEC_MODULE_H_
