// What the verifier knows of an op apart from its rule: the unsharded result in
// float64, the values that its inputs may take, and shapes worth sweeping. Each
// file of references/ registers some. None reads the op's declaration or shares
// code with a kernel, so that neither can vouch for itself.
#ifndef SHARDWISE_VERIFY_REFERENCE_H_
#define SHARDWISE_VERIFY_REFERENCE_H_

#include <array>
#include <bit>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/rule/op.h"
#include "shardwise/verify/random.h"

namespace shardwise {

// A dense row-major tensor, whatever its dtype.
struct Values {
  Shape shape;
  std::vector<double> data;

  static Values Zeros(const Shape& shape) {
    return {shape, std::vector<double>(NumElements(shape))};
  }
};

using ValueList = std::vector<std::optional<Values>>;

// The arguments and results of one evaluation.
class ReferenceCall {
 public:
  // `inputs` are in the op's order, and `results` go by the declaration's ids.
  ReferenceCall(const OpCall& call, const ValueList& inputs, ValueList& results,
                double noise = 0)
      : call_(call),
        inputs_(inputs),
        results_(results),
        noise_(noise),
        random_(std::bit_cast<uint64_t>(noise)) {}

  const OpCall& call() const { return call_; }
  const ValueList& inputs() const { return inputs_; }
  // Null for an absent one.
  const Values* input(absl::string_view name) const;
  template <typename T>
  T attr(absl::string_view name) const {
    return GetAttr<T>(call_.attrs, name);
  }

  // Every result must be set. An intermediate may be, which lets a failure name
  // its step. A name that this call lacks is passed over.
  void Set(absl::string_view name, Values values);

  // Zero, except while the verifier measures what rounding does to the results:
  // then about one rounding error of 1. Add it where any kernel must round and
  // then cancel, as in 1 + erf(x), which no change of the inputs would show.
  double Noise() { return noise_ == 0 ? 0 : noise_ * random_.Signed(); }

  // For long loops, which then return at once.
  bool Interrupted();

  absl::Status status;  // For a reference that can fail.

 private:
  const OpCall& call_;
  const ValueList& inputs_;
  ValueList& results_;
  double noise_;
  Random random_;
};

// The values that an input may take.
struct Domain {
  enum Kind : uint8_t {
    kAny,
    kPositive,
    kUnit,      // Close to 1 or -1, so that long products stay in range.
    kIndex,     // 0 to limit - 1, and now and then `special`.
    kFraction,  // Between 0 and 1.
    // These two are zero only where infinite values are drawn too.
    kNonZero,
    kNonNegative,
  };
  // The values that every right kernel agrees on, in any layout.
  enum Agreed : uint8_t { kFinite, kNanToo, kInfinityToo };

  Kind kind = kAny;
  int64_t limit = 0;
  std::optional<int64_t> special;
  Agreed agreed = kInfinityToo;
  Range frozen;  // Elements, row-major, whose gradient is zero by definition.
  // Where ordinary draws lie, if the op has no value on most others.
  std::optional<std::pair<double, double>> usual;
  bool adds_up = false;  // Indices are counts, whose total is limit - 1.
};

// One call for a sweep, on any mesh.
struct Example {
  struct Input {
    Shape shape;
    std::optional<DType> dtype;  // By default the sweep's.
  };
  std::vector<std::optional<Input>> inputs;
  Attrs attrs;

  // Replicated.
  absl::StatusOr<Specs> InputsOn(const Mesh& mesh, DType dtype) const;
};

// Sizes for an example's dims. The sweep picks them to make shards even, uneven
// or empty. The last ones are the smallest.
using Sizes = std::array<int64_t, 5>;

struct Reference {
  std::function<void(ReferenceCall&)> compute;
  std::function<std::vector<Example>(const Sizes&, DType)> examples;
  // Whether small integers give exact results, as for a multilinear op. The
  // reference on absolute values must then bound every partial sum. Optional.
  std::function<bool(const OpCall&)> exact;
  std::function<Domain(const OpCall&, absl::string_view input)>
      domain;              // Optional.
  bool uses_blas = false;  // A sweep can then afford far longer loops.
  // Overwrites drawn inputs with values that fit the others, as those must that
  // a forward op saves for its gradient. Optional.
  std::function<void(const OpCall&, ValueList& inputs)> prepare;
  // Whether it calls ReferenceCall::Noise wherever kernels cancel. Otherwise
  // they are given the benefit of the doubt: see docs/verification.md.
  bool marks_noise = false;
};

// Safe from any thread. A reference is never removed or replaced.
absl::Status RegisterReference(std::string op, Reference reference);
absl::StatusOr<const Reference*> FindReference(absl::string_view op);

// Registers references when the library is loaded.
struct ReferenceRegistration {
  explicit ReferenceRegistration(
      std::vector<std::pair<std::string, Reference>> references);
};

// The results and any intermediates of `call`, by the declaration's ids.
absl::StatusOr<ValueList> ComputeReference(const OpCall& call,
                                           const ValueList& inputs,
                                           double noise = 0);

}  // namespace shardwise

#endif  // SHARDWISE_VERIFY_REFERENCE_H_
