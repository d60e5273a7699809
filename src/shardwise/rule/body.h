// Bodies: kernels that are written once, as expressions, and run on every
// device.
//
//   const Kernel kSumExp("sum_exp", [](Expr x, Expr max) { return Exp(x - max);
//   }); r.Stage(kSumExp, {x, max}, "sum_exp", rows);
//
// A body sees one rank's shards. An input is broadcast along the factors that
// it lacks, and the value is summed over those that the output lacks.
#ifndef SHARDWISE_RULE_BODY_H_
#define SHARDWISE_RULE_BODY_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "shardwise/base/status.h"
#include "shardwise/layout/reduction.h"
#include "shardwise/rule/attrs.h"
#include "shardwise/rule/declaration.h"
#include "shardwise/rule/expr.h"

namespace shardwise {

// One index of a body's loops: a factor, or a dim that has none.
struct Label {
  int id = -1;          // None for a broadcast dim.
  Range held = {0, 1};  // By this rank,
  int64_t size = 1;     // out of so many.
  int factor = -1;
  // If they are no range, the indices that it holds. `held` has their count.
  const Indices* scattered = nullptr;

  expr::LabelSet set() const { return id < 0 ? 0 : expr::LabelSet{1} << id; }
};

using Labels = absl::InlinedVector<Label, 4>;

expr::LabelSet LabelSetOf(absl::Span<const Label> labels);
// How many points this rank holds.
int64_t NumHeld(absl::Span<const Label> labels);

// An attribute that is a number of any type.
std::optional<expr::Number> ScalarOf(const Attrs& attrs,
                                     absl::string_view name);

// A place along a label, by its global index.
struct Pick {
  Label label;
  Expr index;
};

using Picks = std::vector<Pick>;

// What a body can ask about its call. As in a Rule, the first error sticks.
class Scope {
 public:
  // In the place of an input's number.
  static constexpr int kResult = -1;

  virtual ~Scope() = default;

  // Absent if there is no such input.
  Expr operator[](int input) const;
  // The number of the input that is the tensor `name`, or one past the last.
  int Find(absl::string_view name) const;
  Expr input(absl::string_view name) const { return (*this)[Find(name)]; }
  int num_inputs() const { return static_cast<int>(operands_.size()) - 1; }
  const TensorDecl& tensor(int operand) const {
    return *operands_[operand + 1].tensor;
  }
  // One for each dim. That of a dim with several factors is its innermost.
  const Labels& labels(int operand) const {
    return operands_[operand + 1].labels;
  }
  // A negative `dim` counts from the end.
  Label label(int operand, int64_t dim) const;
  // Those of `set`, which is often an Expr's.
  Labels LabelsIn(expr::LabelSet set) const;
  expr::LabelSet kept() const { return kept_; }  // The result's.

  // Which of the parts of a summary's factor this rank holds.
  int64_t part() const { return part_; }

  // The stage's, by StageBuilder::Constants.
  double constant(size_t index);
  Expr Constant(size_t index) { return Given(constant(index)); }
  const Attrs& attrs() const { return *attrs_; }
  template <typename T>
  T attr(absl::string_view name) const {
    return GetAttr<T>(*attrs_, name);
  }

  // See ScalarOf. Absent if it is not set.
  Expr Scalar(absl::string_view attr) const;

  // The global index along `labels`, row-major.
  Expr Position(absl::Span<const Label> labels);
  // By default over the labels of `x` that the result lacks.
  Expr Fold(Reduce reduce, const Expr& x,
            std::optional<expr::LabelSet> over = {}) const;
  // `x`, kept if need be, so that At can read it along `labels` where it lies.
  Expr Along(const Expr& x, absl::Span<const Label> labels);
  // `x` at a row-major `place` among the points that this rank holds of
  // `labels`. The place must be one of them.
  Expr At(const Expr& x, absl::Span<const Label> labels, const Expr& place);
  // `x` at `picks`, or `otherwise` where this rank does not hold them.
  Expr Gather(const Expr& x, const Picks& picks, const Expr& otherwise = 0);
  // Its transpose: at each point of the picks' labels, the reduction of the
  // values that pick it, in a fixed order. It runs over `over`, by default the
  // labels of the values and the indices that the result lacks.
  Expr Scatter(Reduce reduce, const Expr& values, const Picks& picks,
               std::optional<expr::LabelSet> over = {});
  // Refuses integers outside `valid`, unless they are `ignored`: all those of
  // the input, or a `part` of them.
  void RequireWithin(int input, Range valid,
                     std::optional<int64_t> ignored = {},
                     const Expr& part = {});
  // The largest of integers or flags, on the host.
  int64_t Largest(const Expr& x) {
    return Read(Fold(Reduce::kMax, x, x.labels()), {})[0];
  }

  // Computes `x` now, so that it is computed once. It lies along `order`.
  virtual Expr Keep(const Expr& x, const Labels& order) = 0;
  Expr Keep(const Expr& x) { return Keep(x, LabelsIn(x.labels())); }
  // The sum of a b over `over` as a matrix product. By default that is the
  // labels that both have and the result lacks.
  virtual Expr Product(const Expr& a, const Expr& b,
                       std::optional<expr::LabelSet> over = {}) = 0;
  // To and from the host, for indices and small tables. Both are row-major.
  virtual std::vector<int64_t> Read(const Expr& x, const Labels& labels) = 0;
  virtual Expr Table(const Labels& labels, DType dtype,
                     absl::Span<const double> values) = 0;
  // One more, which this rank holds whole.
  virtual Label NewLabel(int64_t size) = 0;

  template <typename... Parts>
  void Fail(const Parts&... parts) {
    if (status_.ok()) status_ = Invalid(parts...);
  }

 protected:
  struct Operand {
    Expr value;
    const TensorDecl* tensor = nullptr;
    Labels labels;
  };

  absl::InlinedVector<Operand, 5> operands_;  // The result, then the inputs.
  absl::InlinedVector<Label, 8> labels_;      // By id.
  expr::LabelSet kept_ = 0;
  int64_t part_ = 0;
  absl::Span<const double> constants_;
  const Attrs* attrs_ = nullptr;
  absl::Status status_;

 private:
  // Where `picks` lie among the points that this rank holds, and if it does.
  std::pair<Expr, Expr> Locate(const Picks& picks, Labels& labels);
  // The place of `index` along `label`, or else one outside it.
  Expr PlaceOf(const Label& label, const Expr& index);
};

// A function of a stage's first inputs, of the Scope, or of both in that form:
// (Scope& s, Expr x, Expr y).
class Body {
 public:
  Body() = default;
  template <typename Function>
    requires(!std::is_same_v<Function, Body>)
  Body(Function function) {  // NOLINT(*-explicit-constructor)
    Bind(std::function(std::move(function)));
  }

  explicit operator bool() const { return run_ != nullptr; }
  Expr operator()(Scope& scope) const { return run_(scope); }
  // 0 if it finds them itself.
  int num_inputs() const { return num_inputs_; }

 private:
  template <typename... Inputs>
  void Bind(std::function<Expr(Scope&, Inputs...)> function) {
    num_inputs_ = sizeof...(Inputs);
    run_ = [function = std::move(function)](Scope& s) {
      return [&]<int... kInput>(std::integer_sequence<int, kInput...>) {
        return function(s, s[kInput]...);
      }(std::make_integer_sequence<int, sizeof...(Inputs)>());
    };
  }
  template <typename First, typename... Rest>
    requires(!std::is_same_v<First, Scope&>)
  void Bind(std::function<Expr(First, Rest...)> function) {
    Bind(std::function(
        [function = std::move(function)](Scope&, First first, Rest... rest) {
          return function(first, rest...);
        }));
  }

  std::function<Expr(Scope&)> run_;
  int num_inputs_ = 0;
};

// Registers a body as its file is loaded, and stands for its name. A device may
// have a tuned kernel of that name, which it then runs instead.
class Kernel {
 public:
  Kernel(std::string name, Body body);
  operator absl::string_view() const { return name_; }  // NOLINT(*-explicit-*)

 private:
  std::string name_;
};

// Null if there is none.
const Body* FindBody(absl::string_view kernel);
std::vector<std::string> BodyNames();

}  // namespace shardwise

#endif  // SHARDWISE_RULE_BODY_H_
