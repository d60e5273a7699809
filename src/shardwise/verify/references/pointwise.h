// The reference of an elementwise op is one line: its value at a point.
#ifndef SHARDWISE_VERIFY_REFERENCES_POINTWISE_H_
#define SHARDWISE_VERIFY_REFERENCES_POINTWISE_H_

#include "shardwise/verify/references/dual.h"
#include "shardwise/verify/references/indexing.h"

namespace shardwise::pointwise {

using dual::Dual;

struct Arguments {
  Dual x;
  Dual y;
  double condition;
  ReferenceCall& call;

  double attr(absl::string_view name, double unset = 0) const {
    return NumberAttr(call, name, unset);
  }
  DType dtype() const { return DTypeOf(call.call(), "x"); }
};

using Function = Dual (*)(const Arguments&);

// Sets out, or x_grad and y_grad if the call has out_grad.
void Evaluate(ReferenceCall& call, Function function);

std::vector<Example> UnaryExamples(const Sizes& s, DType dtype);
std::vector<Example> BinaryExamples(const Sizes& s, DType dtype);

// An op's value at a point. Small integers give an `exact` op exact results.
struct Line {
  const char* op;
  Function value;
  std::vector<Example> (*examples)(const Sizes&, DType) = UnaryExamples;
  bool exact = false;
  Domain::Kind x = Domain::kAny;
  Domain::Kind y = Domain::kAny;
  Attrs attrs;  // For its last example.
  decltype(Domain::usual) usual;
};

References Table(absl::Span<const Line> lines);

// Nothing is subtracted, so the tails keep their digits.
inline Dual Sigmoid(Dual x) {
  return x < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x));
}

}  // namespace shardwise::pointwise

#endif  // SHARDWISE_VERIFY_REFERENCES_POINTWISE_H_
