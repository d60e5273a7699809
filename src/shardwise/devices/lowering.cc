#include "shardwise/devices/lowering.h"

#include <algorithm>
#include <bit>

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"

namespace shardwise {
namespace {

using expr::LabelSet;
using expr::Node;
using expr::Primitive;
using expr::Source;

constexpr size_t kMaxLabels = 64;

absl::Status Misfit(const Operand& operand) {
  return Invalid(operand.tensor->name, " has local shape ",
                 ShapeText(operand.shape),
                 ", which does not fit the other operands");
}

const Indices* Scattered(const Region& region, size_t i) {
  return region.empty() || region[i].is_range() ? nullptr : &region[i];
}

// Gives each factor of a call one label, and each other dim its own.
class Labeller {
 public:
  Labeller(const KernelCall& call, const Evaluator& device,
           absl::InlinedVector<Label, 8>& labels)
      : call_(call), device_(device), labels_(labels) {
    of_factor_.fill(-1);
  }

  // The dims that follow no factor.
  LabelSet own() const { return own_; }

  // `dims` gets a label for each.
  absl::Status Add(const Operand& operand, Source& source, Labels& dims) {
    if (operand.shape.size() != operand.tensor->dims.size())
      return Misfit(operand);
    source = {operand.buffer, operand.dtype()};
    dims.assign(operand.shape.size(), {});
    const Shape strides = device_.Strides(operand.buffer);
    int64_t stride = 1;
    for (size_t d = dims.size(); d-- > 0;) {
      if (!strides.empty()) stride = strides[d];
      const Dim& dim = operand.tensor->dims[d];
      const Label whole{-1,
                        {operand.offsets[d], operand.shape[d]},
                        dim.size,
                        -1,
                        Scattered(operand.scattered, d)};
      int64_t covered = 1;
      const auto add = [&](int factor, const Label& wanted) {
        const Label label = Find(factor, wanted);
        if (dims[d].id < 0) dims[d] = label;
        if (label.id < 0 || label.held.size != wanted.held.size) return false;
        source.strides.emplace_back(label.id, stride);
        covered = SaturatingMultiply(covered, label.held.size);
        // Nothing is read from an empty operand, so any stride serves.
        stride = operand.buffer->size() > 0 ? stride * label.held.size : 1;
        return true;
      };
      bool fits = true;
      if (dim.num_factors == 0 || dim.own ||
          dim.label() == operand.tensor->per_part) {
        if (operand.shape[d] != 1) fits = add(-1, whole);
        if (operand.shape[d] == 1) dims[d] = whole;
      } else if (dim.num_factors == 1 || IsGrouped(dim)) {
        fits = add(dim.factors().back(), whole);
      } else {
        for (size_t f = dim.num_factors; fits && f-- > 0;) {
          const int factor = dim.factors()[f];
          fits = add(factor, {-1, call_.factors[factor],
                              call_.declaration->factors[factor].size, -1,
                              Scattered(call_.scattered, factor)});
        }
      }
      if (!fits || covered != operand.shape[d]) return Misfit(operand);
    }
    return absl::OkStatus();
  }

  absl::Status AddOutput(Source& source, Labels& dims) {
    SW_RETURN_IF_ERROR(Add(call_.output, source, dims));
    LabelSet seen = 0;
    for (const auto& [id, stride] : source.strides) {
      if ((seen >> id & 1) != 0 && labels_[id].held.size > 1)
        return Invalid(call_.output.tensor->name,
                       " has one factor on two dims");
      seen |= LabelSet{1} << id;
    }
    return absl::OkStatus();
  }

 private:
  bool IsGrouped(const Dim& dim) const {
    return call_.declaration->factors[dim.factors().back()].within >= 0;
  }

  Label Find(int factor, Label label) {
    if (factor >= 0 && of_factor_[factor] >= 0)
      return labels_[of_factor_[factor]];
    if (labels_.size() == kMaxLabels) return label;
    label.id = static_cast<int>(labels_.size());
    label.factor = factor;
    if (factor >= 0) of_factor_[factor] = static_cast<int8_t>(label.id);
    if (factor < 0) own_ |= label.set();
    return labels_.emplace_back(label);
  }

  const KernelCall& call_;
  const Evaluator& device_;
  absl::InlinedVector<Label, 8>& labels_;
  std::array<int8_t, kMaxFactors> of_factor_{};
  LabelSet own_ = 0;
};

// A dim for each label of `set` that is not of size 1. `sources` go by slot.
LoopDims DimsOver(absl::Span<const Label> labels, LabelSet set,
                  const std::array<const Source*, kMaxInputs + 1>& sources) {
  LoopDims dims;
  for (; set != 0; set &= set - 1) {
    const Label& label = labels[std::countr_zero(set)];
    if (label.held.size == 1) continue;
    LoopDim& dim = dims.emplace_back(LoopDim{label.held.size});
    for (size_t slot = 0; slot < sources.size(); ++slot) {
      if (sources[slot] == nullptr) continue;
      // A factor on two dims reads the diagonal.
      for (const auto& [id, stride] : sources[slot]->strides)
        dim.strides[slot] += id == label.id ? stride : 0;
    }
  }
  return dims;
}

bool ReadsSlot(const Node& node) {
  return node.primitive == Primitive::kLoad ||
         node.primitive == Primitive::kPosition;
}

using Nodes = absl::InlinedVector<Node*, 32>;

// Each once, after its arguments. A fold's own are left out.
void ListNodes(Node* node, Nodes& nodes) {
  if (node == nullptr || absl::c_linear_search(nodes, node)) return;
  for (const Expr& argument : node->arguments) {
    if (node->primitive != Primitive::kFold) ListNodes(argument.node(), nodes);
  }
  nodes.push_back(node);
}

int64_t CountSlots(const Expr& x) {
  Nodes nodes;
  ListNodes(x.node(), nodes);
  return absl::c_count_if(nodes, [](Node* node) { return ReadsSlot(*node); });
}

// The largest part of `x` that one loop has slots for.
Expr PartThatFits(Expr x) {
  while (CountSlots(x) > kMaxInputs)
    x = Expr(*std::ranges::max_element(x.node()->arguments, {}, CountSlots));
  return x;
}

class Lowering final : public Scope {
 public:
  Lowering(const KernelCall& call, Evaluator& device)
      : call_(call), device_(device), rank_(call.output.buffer->rank()) {
    static const auto* const none = new Attrs;
    attrs_ = call.attrs != nullptr ? call.attrs : none;
    constants_ = call.stage->constants;
    part_ = call.part;
  }

  absl::Status Run(const Body& body) {
    if (body.num_inputs() > 0 && std::ssize(call_.inputs) > body.num_inputs()) {
      return Invalid("takes at most ", body.num_inputs(), " inputs, but has ",
                     call_.inputs.size());
    }
    Labeller labeller(call_, device_, labels_);
    operands_.resize(call_.inputs.size() + 1);
    Source output;
    SW_RETURN_IF_ERROR(labeller.AddOutput(output, operands_[0].labels));
    operands_[0].tensor = call_.output.tensor;
    kept_ = Expr(output).labels();
    for (size_t i = 0; i < call_.inputs.size(); ++i) {
      if (!call_.inputs[i].present()) continue;
      Source source;
      SW_RETURN_IF_ERROR(
          labeller.Add(call_.inputs[i], source, operands_[i + 1].labels));
      operands_[i + 1].value = Expr(std::move(source));
      operands_[i + 1].tensor = call_.inputs[i].tensor;
    }
    Expr value = body(*this);
    if (!value.present()) Fail("an input is missing");
    if ((value.labels() & labeller.own() & ~kept_) != 0)
      Fail("an input has a dim that follows no factor and is not of size 1");
    SW_RETURN_IF_ERROR(status_);
    value = Fold(Reduce::kSum, value);
    // A store only rounds or wraps.
    if (!value.node()->type ||
        (!IsFloat(output.dtype) &&
         (IsFloat(value.type()) || output.dtype == DType::kBool)))
      value = Cast(value, output.dtype);
    Store(value, output, kept_);
    return status_;
  }

  using Scope::Keep;
  Expr Keep(const Expr& x, const Labels& order) override {
    const Source target = Fresh(order, x.type());
    Store(Cast(x, x.type()), target, LabelSetOf(order));
    Expr stored(target);
    stored.node()->is_flag = x.node()->is_flag;
    return stored;
  }

  Expr Product(const Expr& a, const Expr& b,
               std::optional<LabelSet> over) override {
    const LabelSet both = a.labels() & b.labels();
    const LabelSet gone = over.value_or(both & ~kept_);
    const LabelSet left = (a.labels() | b.labels()) & ~gone;
    const auto dense = [&](const Expr& x) {
      return IsDense(x) ? x
                        : Keep(x, Ordered({both & ~gone, x.labels() & ~both,
                                           x.labels() & gone}));
    };
    const std::array<Expr, 3> matrices = {
        dense(a), dense(b),
        Expr(Fresh(Ordered({both & left, a.labels() & ~both & left,
                            b.labels() & ~both & left}),
                   a.type()))};
    if (!status_.ok() || NumHeld(LabelsIn(left)) == 0) return matrices[2];
    std::array<TensorDecl, 3> tensors;
    const auto operand = [&](int i) {
      const Source& source = matrices[i].node()->source;
      shardwise::Operand made{.buffer = source.buffer, .tensor = &tensors[i]};
      for (auto it = source.strides.rbegin(); it != source.strides.rend();
           ++it) {
        const int64_t size = labels_[it->first].held.size;
        if (size == 1) continue;
        tensors[i].dims.push_back({size, 1, {static_cast<uint8_t>(it->first)}});
        made.shape.push_back(size);
      }
      made.offsets.resize(made.shape.size());
      return made;
    };
    const Stage stage{.kernel = std::string(kContract)};
    status_.Update(device_.Launch({.rank = rank_,
                                   .attrs = attrs_,
                                   .stage = &stage,
                                   .inputs = {operand(0), operand(1)},
                                   .output = operand(2)}));
    return matrices[2];
  }

  std::vector<int64_t> Read(const Expr& x, const Labels& labels) override {
    std::vector<int64_t> values(NumHeld(labels));
    const Expr stored = Keep(Cast(x, DType::kInt64), labels);
    if (!status_.ok() || values.empty()) return values;
    const absl::StatusOr<Array> array =
        device_.Download(stored.node()->source.buffer);
    status_.Update(array.status());
    if (array.ok()) {
      std::copy_n(reinterpret_cast<const int64_t*>(array->data()),
                  values.size(), values.begin());
    }
    return values;
  }

  Expr Table(const Labels& labels, DType dtype,
             absl::Span<const double> values) override {
    const absl::StatusOr<Array> array =
        Array::FromDoubles(dtype, {NumHeld(labels)}, values);
    return Expr(
        Over(labels, dtype,
             array.ok() ? device_.Upload(rank_, *array) : array.status()));
  }

  Label NewLabel(int64_t size) override {
    if (labels_.size() == kMaxLabels) {
      Fail("needs more than ", kMaxLabels, " loop indices; use fewer dims");
      return {};
    }
    return labels_.emplace_back(
        Label{static_cast<int>(labels_.size()), {0, size}, size});
  }

 private:
  Labels Ordered(std::initializer_list<LabelSet> groups) const {
    Labels order;
    LabelSet seen = 0;
    for (const LabelSet group : groups) {
      for (const Label& label : LabelsIn(group & ~seen)) order.push_back(label);
      seen |= group;
    }
    return order;
  }

  // Whether it is a whole buffer of its own type.
  bool IsDense(const Expr& x) const {
    const Node& node = *x.node();
    if (node.primitive != Primitive::kLoad || node.arguments[0].present() ||
        node.source.dtype != x.type())
      return false;
    int64_t size = 1;
    for (const auto& [id, stride] : node.source.strides) {
      if (stride != size) return false;
      size *= labels_[id].held.size;
    }
    return size == node.source.buffer->size();
  }

  // Dense, with its strides from the innermost on.
  Source Over(const Labels& order, DType dtype,
              const absl::StatusOr<BufferPtr>& buffer) {
    status_.Update(buffer.status());
    Source source{buffer.value_or(nullptr), dtype};
    int64_t stride = 1;
    for (auto label = order.rbegin(); label != order.rend(); ++label) {
      if (label->id >= 0) source.strides.emplace_back(label->id, stride);
      stride =
          SaturatingMultiply(stride, std::max<int64_t>(label->held.size, 1));
    }
    return source;
  }

  Source Fresh(const Labels& order, DType dtype) {
    return Over(order, dtype,
                status_.ok() ? device_.Allocate(rank_, dtype, NumHeld(order))
                             : status_);
  }

  // Makes `node` a load, for all who use it.
  void Settle(Node& node) { node = *Keep(Expr(node)).node(); }

  void Store(const Expr& value, const Source& target, LabelSet kept) {
    if (!status_.ok() || target.buffer->size() == 0) return;
    const Node root = *value.node();
    const bool folds = root.primitive == Primitive::kFold;
    if (folds ? NumHeld(LabelsIn(root.over)) == 0
              : root.primitive == Primitive::kNumber && IsFloat(target.dtype)) {
      return status_.Update(device_.Fill(
          target.buffer, folds ? Identity(root.reduce) : root.number.real));
    }
    const Expr term = folds ? root.arguments[0] : value;
    // To settle one node may settle others, so they are listed anew each time.
    Nodes nodes;
    while (status_.ok()) {
      nodes.clear();
      ListNodes(term.node(), nodes);
      const auto fold =
          std::ranges::find(nodes, Primitive::kFold, &Node::primitive);
      if (fold == nodes.end() && CountSlots(term) <= kMaxInputs) break;
      Settle(fold != nodes.end() ? **fold : *PartThatFits(term).node());
    }
    if (!status_.ok()) return;
    Loop loop{.output = device_.Address(target.buffer),
              .output_dtype = target.dtype,
              .reduce = root.reduce};
    std::array<const Source*, kMaxInputs + 1> sources{};
    sources[kOutput] = &target;
    Code code;
    for (const Node* node : nodes) {
      if (!Takes(node->primitive, *node->type))
        return Fail("does not take ", Name(*node->type));
      Instruction& instruction = code.emplace_back(Instruction{
          node->primitive, *node->type, {-1, -1, -1}, 0, node->number});
      for (size_t i = 0; i < 3 && node->arguments[i].present(); ++i) {
        instruction.arguments[i] = static_cast<int>(
            absl::c_find(nodes, node->arguments[i].node()) - nodes.begin());
      }
      if (!ReadsSlot(*node)) continue;
      const Source& source = node->source;
      instruction.slot = static_cast<int>(loop.inputs.size());
      sources[instruction.slot] = &source;
      loop.start[instruction.slot] = source.offset;
      loop.inputs.push_back(
          {source.buffer ? device_.Address(source.buffer) : nullptr,
           source.dtype});
    }
    loop.dims = DimsOver(labels_, kept | root.over, sources);
    status_.Update(device_.Evaluate(rank_, loop, code));
  }

  const KernelCall& call_;
  Evaluator& device_;
  const int rank_;
};

}  // namespace

absl::StatusOr<Loop> FollowFactors(const KernelCall& call,
                                   const Evaluator& device) {
  if (call.inputs.size() > kMaxInputs) return Invalid("has too many inputs");
  absl::InlinedVector<Label, 8> labels;
  Labeller labeller(call, device, labels);
  std::array<Source, kMaxInputs + 1> all;
  std::array<const Source*, kMaxInputs + 1> sources{};
  Labels dims;
  Loop loop{.output = device.Address(call.output.buffer),
            .output_dtype = call.output.dtype()};
  for (const Operand& input : call.inputs) {
    const size_t slot = loop.inputs.size();
    LoopInput& made = loop.inputs.emplace_back();
    if (!input.present()) continue;
    SW_RETURN_IF_ERROR(labeller.Add(input, all[slot], dims));
    if (labeller.own() != 0) return Misfit(input);
    made = {device.Address(input.buffer), input.dtype()};
    sources[slot] = &all[slot];
  }
  SW_RETURN_IF_ERROR(labeller.AddOutput(all[kOutput], dims));
  if (labeller.own() != 0) return Misfit(call.output);
  sources[kOutput] = &all[kOutput];
  loop.dims = DimsOver(labels, LabelSetOf(labels), sources);
  return loop;
}

absl::Status RunBody(const Body& body, const KernelCall& call,
                     Evaluator& device) {
  return Lowering(call, device).Run(body);
}

}  // namespace shardwise
