// The table of ops. An entry says all that there is to say about one op:
//
//   const Family kOps("Products", {
//       Entry("matmul", "x y", "out", Matmul, {kTransX, kTransY})
//           .Grad("x y out_grad", "x_grad y_grad", MatmulGrad, {...})
//           .ATen("mm.default bmm.default")
//           .Note("As in NumPy."),
//       Pointwise("sin", expr::Sin).ATen("sin.default")});
//
// docs/adding-an-op.md walks through it.
#ifndef SHARDWISE_RULE_ENTRY_H_
#define SHARDWISE_RULE_ENTRY_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/rule/body.h"
#include "shardwise/rule/rule.h"

namespace shardwise {

// Names go in one text, with spaces between them. Those after a "|" are not
// listed when they are absent: see OpDef::listed_inputs.
class Entry {
 public:
  using Declarer = std::function<void(Rule&)>;

  Entry(std::string name, absl::string_view inputs, absl::string_view outputs,
        Declarer declare, std::vector<AttrDef> attrs = {});

  // Adds the op "<name>_grad". See Gradient for how names wire it up.
  Entry& Grad(absl::string_view inputs, absl::string_view outputs,
              Declarer declare, std::vector<AttrDef> attrs = {});
  // The same, with all of this op's attributes and the shapes of some inputs.
  Entry& GradWith(absl::string_view shapes, absl::string_view inputs,
                  absl::string_view outputs, Declarer declare);
  Entry& Wired(std::function<void(const OpCall&, Gradient&)> gradient);
  // See OpDef::resize. It serves the gradient op too, if that comes first.
  Entry& Resized(const decltype(OpDef::resize)& resize);
  // See OpDef::detached.
  Entry& Detached(absl::string_view outputs);
  // See OpFacts.
  Entry& Also(absl::string_view second_names);
  Entry& ATen(absl::string_view overloads);
  Entry& Paddle(absl::string_view names);
  Entry& Note(std::string text);

 protected:
  friend struct Family;

  OpDef op_;
  std::optional<OpDef> gradient_;
  std::vector<std::pair<std::string, Body>> gradient_kernels_;
};

// Registers the entries of one table of docs/ops.md as their file is loaded.
struct Family {
  Family(absl::string_view title, std::vector<Entry> entries);
};

// Says why there is no such op, as its file is loaded.
struct Refusal {
  Refusal(const std::string& op, std::string reason) {
    RefuseOp(op, std::move(reason));
  }
};

// The dtypes that an op takes.
enum class Takes : uint8_t { kFloats, kNumbers, kIntegers, kAll };

// Refuses any other. Integers include bool.
void Require(Rule& r, Tensor tensor, absl::string_view name, Takes takes);

// An op that works element by element on x, or on x and y, which broadcast. Its
// kernel and its gradient op both come from `value`.
class Pointwise : public Entry {
 public:
  Pointwise(const std::string& name, Body value, Takes takes = Takes::kFloats,
            std::vector<AttrDef> attrs = {});

  // The slope in x, where the derivative of `value` would cancel or overflow.
  // That in y may follow.
  Pointwise& Slope(Body slope, Body in_y = {});
  // `value` may then get an absent y.
  Pointwise& OptionalY();
  // It keeps order, so that a partial maximum or minimum passes through x:
  // always, or `where` the attributes let it.
  Pointwise& Rising(bool (*where)(Rule&) = [](Rule&) { return true; });
  // That one of the two passes through either operand.
  Pointwise& RisingFor(Reduce extreme);
  // It has a pole or soon overflows, as has its slope. Or its slope alone has.
  Pointwise& Diverges();
  Pointwise& SlopeDiverges();
  // It has no gradient. A test also gives bool.
  Pointwise& Flat();
  Pointwise& Test();
  // Refuses calls for reasons of its own.
  Pointwise& Check(Declarer check);

 private:
  struct Traits;
  std::shared_ptr<Traits> traits_;
};

// What a reduction of a tensor of `shape` keeps, by the attributes `axis` and
// `keepdim`. As in Paddle, no axis or an empty list means every dim.
struct Reducing {
  Reducing(Rule& r, const Shape& shape, bool every_dim = false);
  static std::vector<AttrDef> AttrsWith(std::vector<AttrDef> more = {});

  Dims in;
  Dims out;
  int64_t count = 0;  // Of the elements behind each result.
};

// An op that sums `term` of each element of x over some dims, with its
// gradient.
Entry SumOf(const std::string& name, const Body& term);

}  // namespace shardwise

#endif  // SHARDWISE_RULE_ENTRY_H_
