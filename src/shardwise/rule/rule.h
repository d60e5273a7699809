// The vocabulary in which the files of rules/ declare an op:
//
//   const Dims m = r.Factor("m"), k = r.Factor("k"), n = r.Factor("n");
//   const Tensor x = r.Input("x", m + k);
//   const Tensor y = r.Input("y", k + n);
//   r.Stage("contract", {x, y}, "out", m + n).Terms({{x, y}});
//
// A rule sees shapes, dtypes and attributes, and never a placement. The first
// error sticks and later calls do no harm, so a rule need not test for one.
#ifndef SHARDWISE_RULE_RULE_H_
#define SHARDWISE_RULE_RULE_H_

#include <initializer_list>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "shardwise/base/status.h"
#include "shardwise/rule/op.h"

namespace shardwise {

// The dims of `a`, then those of `b`.
Dims operator+(Dims a, const Dims& b);

// One dim that runs over the factors of all of `dims`, outermost first. With a
// `size` above their product, the rest of it stays whole, innermost.
Dims Merged(const Dims& dims, int64_t size = -1);

// A dim without a factor, which is never split.
Dims Unsplit(int64_t size);

// A dim that is split when `factor` is, but by its own size: a piece of a
// tensor, or a tensor of such `sections`, each of which is cut by itself.
Dims Sectioned(const Dims& factor, absl::Span<const int64_t> sections);
// A dim of `size` that is split when `factor` is, which runs over the window's
// result. An input's neighbours are fetched before the stages run, and a
// result's overlaps are added up after them.
Dims Windowed(const Dims& factor, int64_t size, const Window& window);

// Bit d stands for dim d.
using DimSet = uint32_t;
constexpr bool HasDim(DimSet set, int d) { return (set >> d & 1) != 0; }

// The attribute by which a gradient op learns the shape of a forward input.
inline AttrDef InputShape(absl::string_view input) {
  return {.name = absl::StrCat(input, "_shape"),
          .type = AttrType::kShape,
          .required = true,
          .repeats_sizes = true};
}

// A declared tensor, or an absent one.
struct Tensor {
  int id = kAbsent;
  explicit operator bool() const { return id != kAbsent; }
};

// Says more about the stage just added, and stands for the tensor it makes.
class StageBuilder {
 public:
  StageBuilder(Declaration& declaration, int stage)
      : declaration_(declaration), stage_(stage) {}

  // Absent tensors drop out of a term, and empty terms drop out altogether.
  StageBuilder& Terms(
      std::initializer_list<std::initializer_list<Tensor>> terms);
  StageBuilder& Term(absl::Span<const Tensor> product);
  // The default is a sum.
  StageBuilder& ReducedBy(Reduce reduce);
  // See Stage::moves.
  StageBuilder& Moves();
  // It moves, has no FLOPs, and see Stage::is_view.
  StageBuilder& Views();
  // See Stage::rising. It must hold for the identities of max and min too.
  StageBuilder& RisesWith(Tensor input, std::optional<Reduce> only = {});
  StageBuilder& FallsWith(Tensor input);
  // See Stage::diverges.
  StageBuilder& Diverges();
  // The default is the dtype of the stage's first input.
  StageBuilder& As(DType dtype);
  StageBuilder& Constants(absl::Span<const double> constants);
  StageBuilder& Flops(double flops, Band band = {});
  // See Stage::scratch.
  StageBuilder& Scratch(double elements) {
    stage().scratch = elements;
    return *this;
  }
  // The result is a summary: where it would have `factor`, it has `size`
  // elements for each part into which the ranks cut that. Later stages get the
  // summaries of all parts.
  StageBuilder& ForEachPart(const Dims& factor, int64_t size);
  // The summary is left out where there is one part. It must come after its
  // readers' other inputs.
  StageBuilder& OnlyIfSplit();
  // See Stage::merging_kernel.
  StageBuilder& MergingBy(absl::string_view kernel);

  // NOLINTNEXTLINE(google-explicit-constructor)
  operator Tensor() const { return {declaration_.stages[stage_].output}; }

 private:
  shardwise::Stage& stage() { return declaration_.stages[stage_]; }
  Declaration& declaration_;
  int stage_;
};

class Rule {
 public:
  // How far the sizes agreed before the first error, and the two that did not.
  struct Clash {
    int agreed = 0;
    int64_t a = 0;
    int64_t b = 0;
  };

  // Fills in `call.declaration`.
  Rule(const Specs& inputs, OpCall& call);

  const std::string& op() const { return call_.op->name; }
  // False if there are too few devices to cut `size` elements down to one each
  // with an axis to spare. It lets a rule leave out a factor of no use.
  bool CanOvercut(int64_t size) const {
    return call_.mesh.wide_axes().size() > 1 &&
           size <= call_.mesh.num_devices() / 2;
  }

  // What the caller gave. An absent input has no dims.
  int num_inputs() const { return static_cast<int>(inputs_.size()); }
  bool Has(absl::string_view input) const { return Find(input) != nullptr; }
  const Shape& shape(absl::string_view input) const;
  int num_dims(absl::string_view input) const {
    return static_cast<int>(shape(input).size());
  }
  DType dtype(absl::string_view input) const;
  const Attrs& attrs() const { return call_.attrs; }
  template <typename T>
  T attr(absl::string_view name) const {
    return GetAttr<T>(call_.attrs, name);
  }
  // An attribute that holds a tensor's shape. Empty after an error.
  Shape ShapeAttr(absl::string_view name);

  // The attribute `dtype`, if it is set.
  DType DTypeOr(DType fallback) const;
  // The same for indices of `count` elements: int32, or by default int64.
  DType IndexDType(int64_t count);

  // Refuses a scalar attribute that bool or an integer `dtype` does not hold.
  void RequireHeld(absl::string_view name, DType dtype);
  // Says that the kernels draw random numbers.
  void Draws() { declaration_.draws = true; }

  // See Routing. An axis may then dispatch the rows.
  void Route(Tensor ids, const Dims& rows, const Dims& to) {
    declaration_.routing = {ids.id, rows[0].label(), to[0].label()};
  }

  // Says that an attribute tells apart elements `distance` apart along `dims`,
  // so that a check on fewer than twice as many would not show its effect.
  void Reaches(const Dims& dims, int64_t distance);

  // A new factor, as a list of one dim. Without a size here, the first input
  // that has it sets one.
  Dims Factor(absl::string_view name, int64_t size = -1);
  // One that no mesh axis may split.
  Dims WholeFactor(absl::string_view name, int64_t size = -1);
  // `count` new factors: b0, b1 and so on, or just b.
  Dims Factors(absl::string_view stem, int count);
  // The same, for dims that broadcast as NumPy's do: see BroadcastInput.
  Dims BroadcastFactors(absl::string_view stem, int count);
  // A new factor for each size of `shape`.
  Dims SizedFactors(absl::string_view stem, const Shape& shape);
  // One dim of `size` members for each index of the factor `groups`. Axes that
  // split the new factor `name` cut what `groups` leaves of the dim anywhere,
  // even across groups, so kernels must go by their operands' offsets. Tensors
  // have that factor only as part of this dim.
  Dims Grouped(const Dims& groups, absl::string_view name, int64_t size);
  // The dims of the tensor `name`, whose `shape` must broadcast to `dims`.
  Dims BroadcastFrom(absl::string_view name, const Shape& shape,
                     const Dims& dims);

  // Declares an input, and checks its shape against the factors' sizes.
  Tensor Input(absl::string_view name, const Dims& dims);
  // The same, but it may lack leading broadcast factors or have 1 for any.
  Tensor BroadcastInput(absl::string_view name, const Dims& dims);

  // An input whose values do not matter. It may be partial, and has no share in
  // a gradient.
  Tensor ShapeInput(absl::string_view name, const Dims& dims);

  // Adds a stage that runs `kernel` and makes the tensor `name`. It is a result
  // if the op has an output of that name. Factors that it lacks are reduced.
  StageBuilder Stage(absl::string_view kernel, absl::Span<const Tensor> inputs,
                     absl::string_view name, const Dims& dims);
  // Makes `tensor` the result `name` too.
  void Output(absl::string_view name, Tensor tensor);

  // A tensor's dims, once every input is declared.
  Dims DimsOf(Tensor tensor) const;
  // How many elements `dims` span.
  int64_t Count(const Dims& dims) const;

  // The dim that the attribute `name` means by `axis`, which counts from the
  // end if it is negative. 0 after an error.
  int Axis(absl::string_view name, int64_t axis, int num_dims);
  // The dims that the list attribute `name` means. It may name none twice.
  DimSet Axes(absl::string_view name, int num_dims);
  // Whether two sizes are equal, or one is a multiple of `of`. A rule that asks
  // this way before it fails lets an unknown size become what it needs.
  bool Agree(int64_t a, int64_t b);
  bool IsMultiple(int64_t size, int64_t of);
  // Refuses present tensors of another dtype than the first.
  void SameDType(std::initializer_list<Tensor> tensors);
  void RequireDType(Tensor tensor, DType dtype);
  void RequireFloat(Tensor tensor);
  // Any dtype but bool.
  void RequireNumber(Tensor tensor);
  // int32 or int64.
  void RequireIndex(Tensor tensor);
  template <typename... Parts>
  void Fail(const Parts&... parts) {
    if (ok()) status_ = Invalid(parts...);
  }
  bool ok() const { return status_.ok(); }

  // Checks the whole. The engine calls it after the rule.
  absl::Status Finish();
  const Clash& clash() const { return clash_; }

 private:
  // The index among the op's inputs or outputs, or -1.
  static int IndexOf(const std::vector<std::string>& names,
                     absl::string_view name);
  const TensorSpec* Find(absl::string_view input) const;
  Tensor Bind(absl::string_view name, absl::Span<const Dim> dims,
              bool broadcasts);
  void BindDim(TensorDecl& tensor, int d, bool broadcasts);
  void BindCompoundDim(const TensorDecl& tensor, int d);
  void FailOnMismatch(const TensorDecl& tensor, int d);

  const Specs& inputs_;
  OpCall& call_;
  Declaration& declaration_;
  FactorSet broadcast_factors_ = 0;
  Clash clash_;
  absl::Status status_;
};

}  // namespace shardwise

#endif  // SHARDWISE_RULE_RULE_H_
