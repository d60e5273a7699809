#include "shardwise/graph/flow.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/infer.h"
#include "shardwise/reshard/route.h"

namespace shardwise {

int Flow::AddType(const Shape& shape, DType dtype) {
  TensorSpec spec(shape, dtype,
                  DistAttr(mesh, Layout::Replicated(shape.size())));
  const auto [entry, added] = type_ids_.try_emplace(spec, types.size());
  if (added) types.push_back(std::move(spec));
  return entry->second;
}

int Flow::AddTensor(std::string name, int type) {
  tensors.push_back({.name = std::move(name), .type = type, .stage = stage});
  return static_cast<int>(tensors.size()) - 1;
}

absl::StatusOr<int> Flow::AddCall(absl::string_view op, const TensorIds& inputs,
                                  const Attrs& attrs) {
  std::string key = absl::StrCat(op.size(), ":", op);
  for (int id : inputs)
    absl::StrAppend(&key, ",", id == kAbsent ? id : tensors[id].type);
  for (const auto& [name, value] : attrs) {
    const auto* text = std::get_if<std::string>(&value);
    const std::string written = text != nullptr ? *text : AttrText(value);
    absl::StrAppend(&key, ";", name.size(), ":", name, value.index(),
                    written.size(), ":", written);
  }
  if (const auto known = call_ids_.find(key); known != call_ids_.end()) {
    return known->second;
  }
  Specs specs(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] != kAbsent) specs[i] = TypeOf(inputs[i]);
  }
  SW_ASSIGN_OR_RETURN(OpCall declared, Declare(op, specs, attrs, mesh));
  SW_ASSIGN_OR_RETURN(
      StrategySpace space,
      StrategySpace::Create(std::move(declared),
                            {Reduce::kAvg, Reduce::kMax, Reduce::kMin,
                             Reduce::kProd, Reduce::kAny, Reduce::kAll}));
  Call call{std::make_shared<const StrategySpace>(std::move(space))};
  const Declaration& declaration = call.space->declaration();
  for (int id : declaration.outputs) {
    call.output_types.push_back(id == kAbsent
                                    ? kAbsent
                                    : AddType(declaration.tensors[id].shape(),
                                              declaration.tensors[id].dtype));
  }
  calls.push_back(std::move(call));
  return call_ids_[key] = static_cast<int>(calls.size()) - 1;
}

const FlowNode& Flow::AddNode(int call, std::string name, TensorIds inputs) {
  const auto& [space, output_types, live, settled] = calls[call];
  inputs.resize(space->declaration().inputs.size(), kAbsent);
  TensorIds results(output_types.size(), kAbsent);
  for (size_t i = 0; i < results.size(); ++i) {
    if (output_types[i] == kAbsent) continue;
    results[i] = AddTensor(
        i == 0 ? name
               : absl::StrCat(name, ".",
                              OperandName(space->call().op->outputs, i)),
        output_types[i]);
  }
  return nodes.emplace_back(
      FlowNode{call, std::move(name), std::move(inputs), std::move(results)});
}

int Flow::AddCopy(int source, std::string name) {
  const int copy = AddTensor(name, tensors[source].type);
  nodes.push_back({kAbsent, std::move(name), {source}, {copy}});
  return copy;
}

int Flow::StageOf(const FlowNode& node) const {
  return tensors[*absl::c_max_element(node.outputs)].stage;
}

double Flow::BytesOfAll() const {
  double bytes = 0;
  for (const TensorSpec& type : types)
    bytes += static_cast<double>(type.LocalBytes(0));
  return bytes * static_cast<double>(tensors.size());
}

absl::InlinedVector<double, 4> Flow::Call::InnerPrices(const Strategy& strategy,
                                                       const CostModel* cost,
                                                       int microbatches) const {
  absl::InlinedVector<double, 4> prices;
  const Declaration& declaration = space->declaration();
  for (int id = 0; id < std::ssize(declaration.tensors); ++id) {
    const TensorDecl& tensor = declaration.tensors[id];
    if (tensor.producer < 0 || !tensor.consumed || !IsLive(id)) continue;
    const Layout made = space->Made(strategy, id);
    const Layout used = space->Used(strategy, id);
    if (made == used) continue;
    const Shape shape = space->ShapeOf(strategy, id);
    prices.push_back(
        Router(shape, tensor.dtype, space->mesh(), cost).Price(made, used) /
        (IsSettled(id) ? microbatches : 1));
  }
  if (const double price = space->FetchPrice(strategy, cost, live); price > 0)
    prices.push_back(price);
  return prices;
}

absl::StatusOr<bool> WidenSums(Flow& flow,
                               absl::FunctionRef<bool(size_t node)> reduces) {
  bool any = false;
  for (size_t n = 0; n < flow.nodes.size(); ++n) {
    FlowNode& node = flow.nodes[n];
    if (node.call == kAbsent) continue;
    const OpCall& call = flow.calls[node.call].space->call();
    const std::optional<Attrs> attrs = WithFloat32Terms(call);
    if (!attrs || !reduces(n)) continue;
    SW_ASSIGN_OR_RETURN(node.call,
                        flow.AddCall(call.op->name, node.inputs, *attrs));
    any = true;
  }
  return any;
}

absl::Status Complete(Flow& flow, const PropagateOptions& options) {
  if (flow.outputs.empty())
    return Invalid("the graph has no outputs; name at least one");
  size_t operands = 0;
  const auto check = [&](const FlowNode& node) {
    operands += node.inputs.size();
    if (operands > kMaxGraphOperands) {
      return TooLarge("the graph is past the limit of ", kMaxGraphOperands,
                      " operands in all; plan it in parts");
    }
    if (node.call == kAbsent &&
        node.name != flow.tensors[node.inputs[0]].name &&
        !flow.tensors[node.outputs[0]].annotation) {
      return Invalid("the reshard node ", Quoted(node.name),
                     " has no layout; annotate it");
    }
    return absl::OkStatus();
  };
  for (const FlowNode& node : flow.nodes) SW_RETURN_IF_ERROR(check(node));
  for (const FlowNode& node : flow.updates) SW_RETURN_IF_ERROR(check(node));
  if (!flow.updates.empty() && !options.backward) {
    return Invalid("node ", Quoted(flow.updates[0].name),
                   " reads a gradient, so the plan needs a backward pass; give "
                   "propagate backward=True, or autoshard an optimizer");
  }
  if (options.cost) {
    SW_RETURN_IF_ERROR(options.cost->CheckFor(flow.mesh));
    for (const Mesh& mesh : flow.pipeline.stages)
      SW_RETURN_IF_ERROR(options.cost->CheckFor(mesh));
  }
  if (options.backward) {
    DropUnused(flow, /*stages=*/false);
    SW_RETURN_IF_ERROR(AddBackward(flow, options.regather));
  }
  DropUnused(flow, /*stages=*/true);
  return absl::OkStatus();
}

void DropUnused(Flow& flow, bool stages) {
  std::vector<bool> used(flow.tensors.size());
  for (const int id : flow.outputs) used[id] = true;
  const auto is_unused = [&](const FlowNode& node) {
    return absl::c_none_of(node.outputs,
                           [&](int id) { return id != kAbsent && used[id]; });
  };
  for (size_t n = flow.updates.size(); n-- > 0;) {
    if (is_unused(flow.updates[n])) continue;
    for (const int id : flow.updates[n].inputs) {
      if (id != kAbsent) used[id] = true;
    }
  }
  std::erase_if(flow.updates, is_unused);
  std::vector<int> sources(flow.tensors.size(), kAbsent);
  for (const FlowNode& node : flow.nodes) {
    if (node.call == kAbsent && !flow.Crosses(node))
      sources[node.outputs[0]] = node.inputs[0];
  }
  for (Flow::Call& call : flow.calls) {
    const Declaration& declaration = call.space->declaration();
    if (stages && call.live.empty())
      call.live = LiveTensors(declaration,
                              std::vector(declaration.outputs.size(), true));
  }
  absl::flat_hash_map<std::pair<int, std::vector<bool>>, int> lesser_calls;
  for (size_t n = flow.nodes.size(); n-- > 0;) {
    FlowNode& node = flow.nodes[n];
    if (is_unused(node)) continue;
    const auto is_idle = [&](int id) {
      return id != kAbsent && !used[id] && !flow.tensors[id].annotation;
    };
    if (stages && absl::c_any_of(node.outputs, is_idle)) {
      std::vector<bool> wanted;
      for (const int id : node.outputs)
        wanted.push_back(id != kAbsent && !is_idle(id));
      const auto [entry, added] =
          lesser_calls.try_emplace({node.call, wanted}, flow.calls.size());
      if (added) {
        Flow::Call call = flow.calls[node.call];
        call.live = LiveTensors(call.space->declaration(), wanted);
        flow.calls.push_back(std::move(call));
      }
      node.call = entry->second;
    }
    // An input that is not read stays wired, for the checker, but is not
    // copied.
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      int& id = node.inputs[i];
      if (id == kAbsent) continue;
      while (!flow.Reads(node, i) && sources[id] != kAbsent) id = sources[id];
      used[id] = true;
    }
  }
  std::erase_if(flow.nodes, is_unused);
}

}  // namespace shardwise
