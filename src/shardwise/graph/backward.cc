// Differentiates a flow, in reverse mode.
#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/flow.h"
#include "shardwise/graph/stages.h"
#include "shardwise/rule/gradient.h"

namespace shardwise {
namespace {

class Backward {
 public:
  Backward(Flow& flow, bool regather)
      : flow_(flow),
        num_forward_(flow.nodes.size()),
        needed_(flow.tensors.size()),
        weight_bytes_(flow.tensors.size()),
        regathered_(flow.tensors.size()),
        grads_(flow.tensors.size(), kAbsent),
        sums_(flow.tensors.size()),
        pending_(flow.tensors.size()),
        gradients_(flow.calls.size()) {
    flow.nodes.reserve(3 * flow.nodes.size());
    flow.tensors.reserve(3 * flow.tensors.size());
    for (int id : flow.inputs) {
      needed_[id] = flow.tensors[id].wants_grad;
      if (needed_[id]) weight_bytes_[id] = SizeOf(flow.TypeOf(id).dtype());
      regathered_[id] = regather;
    }
    for (size_t id = 0; regather && id < flow.tensors.size(); ++id) {
      if (flow.tensors[id].annotation) regathered_[id] = true;
    }
    for (const FlowNode& node : flow.nodes) {
      if (node.call == kAbsent && !flow.Crosses(node))
        resharded_from_[node.outputs[0]] = node.inputs[0];
    }
  }

  absl::Status Run() {
    const std::vector<int> inputs = flow_.inputs;
    MarkNeeded();
    for (int id : std::vector(flow_.outputs)) {
      if (!needed_[id]) continue;
      flow_.stage = flow_.tensors[id].stage;
      const int seed = flow_.AddTensor(GradName(id), flow_.tensors[id].type);
      flow_.tensors[seed].annotation = flow_.tensors[id].grad_annotation;
      flow_.tensors[seed].like = id;
      flow_.inputs.push_back(seed);
      grads_[id] = seed;
    }
    if (flow_.inputs.size() == inputs.size()) {
      return Invalid(
          "no output depends on an input that wants a gradient; mark the "
          "weights "
          "with grad, or leave the backward pass out");
    }
    CountReaders();
    for (size_t n = num_forward_; n-- > 0;) {
      const FlowNode node = flow_.nodes[n];
      const absl::Status status = Differentiate(node);
      if (!status.ok()) {
        return WithContext(status, "the gradient of " + Quoted(node.name));
      }
    }
    SW_RETURN_IF_ERROR(AddUpdates());
    for (size_t n = num_forward_; n < flow_.nodes.size(); ++n)
      flow_.nodes[n].is_backward = true;
    for (int id : inputs) {
      // An input that no output depends on has no gradient.
      if (needed_[id] && grads_[id] != kAbsent &&
          flow_.tensors[grads_[id]].like == id)
        flow_.outputs.push_back(grads_[id]);
    }
    return absl::OkStatus();
  }

 private:
  std::string GradName(int id) const {
    return absl::StrCat(flow_.tensors[id].name, kGradSuffix);
  }

  // Whether `node` owes its input `i` a share of a gradient.
  bool IsOwed(const FlowNode& node, size_t i) const {
    if (node.inputs[i] == kAbsent || !needed_[node.inputs[i]]) return false;
    if (node.call == kAbsent) return true;
    const Declaration& declaration =
        flow_.calls[node.call].space->declaration();
    return !declaration.tensors[declaration.inputs[i]].is_shape_only;
  }

  bool IsDetached(const FlowNode& node, size_t output) const {
    if (node.call == kAbsent) return false;
    const OpDef& op = *flow_.calls[node.call].space->call().op;
    return !op.detached.empty() &&
           absl::c_linear_search(op.detached, OperandName(op.outputs, output));
  }

  // The floats that depend on an input that wants a gradient.
  void MarkNeeded() {
    for (const FlowNode& node : flow_.nodes) {
      bool depends = false;
      for (size_t i = 0; i < node.inputs.size(); ++i)
        depends |= IsOwed(node, i);
      if (!node.passes_grad || !depends) continue;
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        const int id = node.outputs[i];
        if (id == kAbsent || IsDetached(node, i)) continue;
        needed_[id] = IsFloat(flow_.TypeOf(id).dtype());
        weight_bytes_[id] = WeightBytes(node, id);
      }
    }
  }

  // A result is a form of weights if it depends on no activation and is at most
  // twice their size, as is their cast, or is a product of weights alone.
  int WeightBytes(const FlowNode& node, int result) const {
    const bool heavy = node.call != kAbsent &&
                       IsHeavy(flow_.calls[node.call].space->declaration());
    int bytes = 0;
    double elements = 0;
    for (int id : node.inputs) {
      if (id == kAbsent || (!needed_[id] && !heavy)) continue;
      if (weight_bytes_[id] == 0) return 0;
      bytes = std::max(bytes, weight_bytes_[id]);
      elements += static_cast<double>(NumElements(flow_.TypeOf(id).shape()));
    }
    const int64_t made = NumElements(flow_.TypeOf(result).shape());
    return heavy || static_cast<double>(made) <= 2 * elements ? bytes : 0;
  }

  // `share` is part of the gradient of `id`.
  void MarkShare(int id, int share) {
    flow_.tensors[share].keeps_terms |=
        weight_bytes_[id] > SizeOf(flow_.TypeOf(id).dtype()) &&
        !flow_.tensors[id].grad_annotation;
  }

  // So that a weight's gradient can be reduced as soon as it is complete.
  void CountReaders() {
    for (const FlowNode& node : flow_.nodes) {
      for (int id : node.inputs) {
        if (id != kAbsent) ++pending_[id];
      }
    }
  }

  // Takes one reader's share of the gradient of `id`, which may be absent.
  absl::Status Accumulate(int id, int share) {
    if (id == kAbsent || !needed_[id]) return absl::OkStatus();
    int& grad = grads_[id];
    if (share != kAbsent) MarkShare(id, share);
    if (grad != kAbsent && share != kAbsent) {
      const TensorIds terms = {grad, share};
      SW_ASSIGN_OR_RETURN(const int call,
                          flow_.AddCall(kAccumulateOp, terms, {}));
      share = flow_
                  .AddNode(call, absl::StrCat(GradName(id), ".", ++sums_[id]),
                           terms)
                  .outputs[0];
      MarkShare(id, share);
    }
    if (share != kAbsent) grad = share;
    if (--pending_[id] > 0 || grad == kAbsent) return absl::OkStatus();
    if (flow_.tensors[id].wants_grad || flow_.tensors[id].grad_annotation) {
      grad = flow_.AddCopy(grad, GradName(id));
      flow_.tensors[grad].annotation = flow_.tensors[id].grad_annotation;
      flow_.tensors[grad].like = id;
    }
    return absl::OkStatus();
  }

  // The forward tensor `id`, for the backward pass to read.
  int Saved(int id) {
    if (id == kAbsent || !regathered_[id]) return id;
    if (const auto known = saved_.find(id); known != saved_.end())
      return known->second;
    // A reshard node is done again, from what it started with.
    int source = id;
    while (resharded_from_.contains(source)) source = resharded_from_[source];
    const int copy = flow_.AddCopy(source, flow_.tensors[id].name);
    flow_.tensors[copy].annotation = flow_.tensors[id].annotation;
    flow_.tensors[copy].like = id;
    flow_.tensors[copy].is_regathered = true;
    return saved_[id] = copy;
  }

  // The shares of the inputs' gradients that come through `node`.
  absl::StatusOr<TensorIds> Shares(const FlowNode& node) {
    TensorIds shares(node.inputs.size(), kAbsent);
    const auto has_grad = [&](int id) {
      return id != kAbsent && grads_[id] != kAbsent;
    };
    if (absl::c_none_of(node.outputs, has_grad)) return shares;
    if (node.call == kAbsent) {
      // Whoever asks for a reshard asks for its gradient's too.
      return TensorIds{
          flow_.AddCopy(grads_[node.outputs[0]], node.name + ".backward")};
    }
    std::optional<GradientCall>& cached = gradients_[node.call];
    if (!cached) {
      SW_ASSIGN_OR_RETURN(cached,
                          GradientOf(flow_.calls[node.call].space->call()));
    }
    const GradientCall& gradient = cached.value();

    TensorIds inputs;
    TensorIds unread = node.outputs;
    for (const GradientInput& input : gradient.inputs) {
      int& id = inputs.emplace_back(kAbsent);
      if (input.unread) continue;
      if (input.kind == GradientInput::kInput)
        id = Saved(node.inputs[input.index]);
      if (input.kind == GradientInput::kOutput) id = node.outputs[input.index];
      if (input.kind == GradientInput::kOutputGrad) {
        id = grads_[std::exchange(unread[input.index], kAbsent)];
        if (id == kAbsent && !input.optional &&
            !IsVariadic(gradient.op->inputs)) {
          return Invalid(gradient.op->name, " needs the gradient of ",
                         Quoted(flow_.tensors[node.outputs[input.index]].name),
                         ", but no output depends on that tensor; use it, or "
                         "make it an output");
        }
      }
    }
    if (const auto* lost = absl::c_find_if(unread, has_grad);
        lost != unread.end()) {
      return Invalid(gradient.op->name, " takes no gradient for ",
                     Quoted(flow_.tensors[*lost].name),
                     ", yet an output depends on it");
    }
    std::vector<bool> present;
    for (int id : inputs) present.push_back(id != kAbsent);
    const auto [call, added] = grad_calls_.try_emplace({node.call, present});
    if (added) {
      SW_ASSIGN_OR_RETURN(call->second, flow_.AddCall(gradient.op->name, inputs,
                                                      gradient.attrs));
    }
    const TensorIds& results =
        flow_
            .AddNode(call->second, absl::StrCat(node.name, ".backward"), inputs)
            .outputs;
    for (size_t i = 0; i < shares.size(); ++i) {
      const int id = node.inputs[i];
      const int index = gradient.input_grads[i];
      if (!IsOwed(node, i)) continue;
      if (index == kAbsent || index >= std::ssize(results) ||
          results[index] == kAbsent ||
          flow_.tensors[results[index]].type != flow_.tensors[id].type) {
        return Invalid(gradient.op->name,
                       " gives no gradient of the shape and dtype of ",
                       Quoted(flow_.tensors[id].name));
      }
      shares[i] = results[index];
      // The only share of a gradient goes by that gradient's name.
      if (pending_[id] == 1 && grads_[id] == kAbsent &&
          !flow_.tensors[id].grad_annotation) {
        flow_.tensors[shares[i]].name = GradName(id);
      }
    }
    return shares;
  }

  absl::Status Differentiate(const FlowNode& node) {
    for (const int id : node.inputs) {
      if (id != kAbsent) flow_.stage = flow_.tensors[id].stage;
    }
    SW_ASSIGN_OR_RETURN(const TensorIds shares, Shares(node));
    for (size_t i = 0; i < shares.size(); ++i) {
      SW_RETURN_IF_ERROR(Accumulate(node.inputs[i], shares[i]));
    }
    return absl::OkStatus();
  }

  // Puts the gradients in the place of what stood for them.
  absl::Status AddUpdates() {
    for (FlowNode& node : flow_.updates) {
      for (int& id : node.inputs) {
        const int of = id == kAbsent ? id : flow_.tensors[id].grad_of;
        if (of == kAbsent) continue;
        id = grads_[of];
        if (id != kAbsent) continue;
        return Invalid(
            "node ", Quoted(node.name), " reads ", Quoted(GradName(of)),
            ", but no output of the forward pass depends on that tensor");
      }
    }
    StageUpdates(flow_);
    return absl::OkStatus();
  }

  Flow& flow_;
  const size_t num_forward_;
  // By forward tensor.
  std::vector<bool> needed_;
  // For a form of weights, the size of their elements. Otherwise 0.
  std::vector<int> weight_bytes_;
  std::vector<bool> regathered_;
  std::vector<int> grads_;    // The sum of its gradient's shares so far.
  std::vector<int> sums_;     // How many additions that took.
  std::vector<int> pending_;  // Its readers that have yet to give their share.
  absl::flat_hash_map<int, int> saved_;
  absl::flat_hash_map<int, int> resharded_from_;
  // By forward call, and by which of its gradient's inputs are there.
  std::vector<std::optional<GradientCall>> gradients_;
  absl::flat_hash_map<std::pair<int, std::vector<bool>>, int> grad_calls_;
};

}  // namespace

absl::Status AddBackward(Flow& flow, bool regather) {
  return Backward(flow, regather).Run();
}

}  // namespace shardwise
