// What one mesh axis can do for an op, derived from its declaration.
#ifndef SHARDWISE_INFER_CHOICE_H_
#define SHARDWISE_INFER_CHOICE_H_

#include <bitset>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "shardwise/rule/declaration.h"

namespace shardwise {

// How a tensor lies along one mesh axis: replicated, split along a factor, or
// partial.
class AxisState {
 public:
  constexpr AxisState() = default;
  static constexpr AxisState Replicated() { return AxisState(kReplicated); }
  static constexpr AxisState Split(int factor) { return AxisState(factor); }
  static constexpr AxisState Partial(Reduce reduce) {
    return AxisState(kFirstPartial - static_cast<int>(reduce));
  }

  bool is_set() const { return code_ != kUnset; }
  bool is_split() const { return code_ >= 0; }
  bool is_partial() const { return code_ <= kFirstPartial; }
  int factor() const { return code_; }  // Negative unless it is split.
  Reduce reduce() const { return static_cast<Reduce>(kFirstPartial - code_); }
  bool operator==(const AxisState&) const = default;

 private:
  static constexpr int kUnset = -1;
  static constexpr int kReplicated = -2;
  static constexpr int kFirstPartial = -3;
  explicit constexpr AxisState(int code) : code_(static_cast<int16_t>(code)) {}
  int16_t code_ = kUnset;
};

// One axis's choice for the whole op: replicate, split `factor`, or carry a
// partial through one input of every term. It includes what becomes of each
// partial intermediate.
struct Choice {
  // A tensor as its stage makes it, and as later stages and the caller get it.
  // They differ only where a partial is reduced, or a summary is gathered. An
  // input that is dispatched is `made` as the stages read it.
  struct States {
    AxisState made;
    AxisState used;
  };

  absl::InlinedVector<States, 12> tensors;
  int factor = -1;
  std::optional<Reduce> carried;
  // The intermediate that is reduced to a split, which the stages after it take
  // in the place of `factor`.
  int scattered = kAbsent;
  // The factor that the stages split instead, if `factor` is dispatched to it.
  int routed_to = -1;

  // The other factor that it splits, in one of those two ways, or -1.
  int second_factor() const {
    return scattered == kAbsent ? routed_to : tensors[scattered].used.factor();
  }
  bool dispatches() const { return routed_to >= 0; }
  bool replicates() const { return factor < 0 && !carried; }
  bool carries_order() const {
    return carried == Reduce::kMax || carried == Reduce::kMin;
  }
};

// Tensors of a declaration, by id. Those of a large one share bits.
using TensorSet = std::bitset<64>;

// Whether `choice` carries a partial where an infinity could make NaN of a
// term, though not of the value: 0 / 0 or 0 * inf for a sum, and for a maximum,
// its padding plus inf. In a graph, `unbounded` are the tensors that may be
// infinite, and a float16 term that may grow counts too.
bool MayMeetInfinity(const Declaration& declaration, const Choice& choice,
                     std::optional<TensorSet> unbounded);

// Splits in the order of the factors, then replication, then the ways to carry
// each reduction of `carried`, then dispatch.
absl::StatusOr<std::shared_ptr<const std::vector<Choice>>> ListChoices(
    const Declaration& declaration, absl::Span<const Reduce> carried);

// "R", "m", "P(x,bias)", "t@e" for a dispatch, or "k+P(bias)>n": split k, take
// bias as partial, and reduce the intermediate to a split along n. No two
// choices share a name.
std::string ChoiceName(const Declaration& declaration, const Choice& choice);

}  // namespace shardwise

#endif  // SHARDWISE_INFER_CHOICE_H_
