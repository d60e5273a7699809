// One draw of inputs, with what must come out and how closely.
#ifndef SHARDWISE_VERIFY_TRIAL_H_
#define SHARDWISE_VERIFY_TRIAL_H_

#include <functional>
#include <vector>

#include "shardwise/exec/communicator.h"
#include "shardwise/infer/program.h"
#include "shardwise/verify/random.h"
#include "shardwise/verify/reference.h"

namespace shardwise {

// A computation to check against.
struct Oracle {
  // From the inputs' global values to those of the tensors that can be checked.
  std::function<absl::StatusOr<ValueList>(const ValueList&)> compute;
  std::vector<Domain> domains;       // For each input.
  bool exact = false;                // See Reference::exact.
  DType coarsest = DType::kFloat64;  // The least precise dtype on the way.
  double length = 1;                 // The longest reduction.
  int stages = 1;
  double bytes = 0;  // The memory that computing takes.

  // Its values go by the declaration's ids. It refers to `call`.
  static absl::StatusOr<Oracle> For(const OpCall& call);

  void Involve(DType dtype);
  // The error allowed, relative to a tensor's scale, where `shared` inputs
  // arrive as sums of shares. docs/verification.md derives it.
  double Tolerance(const Arithmetic& arithmetic, int shared) const;
};

struct Trial {
  ValueList inputs;
  ValueList expected;
  // For each expected tensor, the magnitude that its errors are relative to.
  std::vector<double> scales;
  bool integers = false;  // Results must match exactly.
  double tolerance = 0;

  // It suits any layouts of `inputs` with the same ShareExcess. Ask CheckRoom
  // first.
  static absl::StatusOr<Trial> Draw(const Oracle& oracle, const Specs& inputs,
                                    const Arithmetic& arithmetic,
                                    Random& random);
  // Sets `scales` from `expected`, and for small tensors from more results.
  absl::Status MeasureScales(const Oracle& oracle,
                             const std::function<ValueList()>& other_inputs);
};

// A trial's inputs as they lie in `specs`: with shares for the partial ones.
class ShardedInputs {
 public:
  static absl::StatusOr<ShardedInputs> Draw(const Trial& trial,
                                            const Specs& specs, Random& random);
  absl::StatusOr<Array> operator()(size_t input, int rank) const;

 private:
  std::vector<TensorSpec> specs_;
  std::vector<std::vector<Array>> shares_;
};

// Refuses a check whose trial, shares and comparison do not fit in memory
// beside the run of `program`.
absl::Status CheckRoom(const Oracle& oracle, const Program& program,
                       const Backend& backend);

// The largest magnitude that is finite.
double LargestMagnitude(const Values& values);

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_TRIAL_H_
