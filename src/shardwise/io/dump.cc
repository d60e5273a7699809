#include "shardwise/io/dump.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/dump_tables.h"
#include "shardwise/layout/placements.h"
#include "shardwise/rule/gradient.h"

namespace shardwise {
namespace {

// What passes both. Its axes are sorted, so that equal filters look alike.
StrategyFilter Both(const StrategyFilter& a, const StrategyFilter& b) {
  StrategyFilter both{
      a.even_only || b.even_only, a.partial_inputs && b.partial_inputs,
      a.all_axis_orders && b.all_axis_orders, a.axes ? a.axes : b.axes};
  if (!both.axes) return both;
  std::vector<int>& axes = *both.axes;
  std::erase_if(axes, [&](int axis) {
    return b.axes && !absl::c_linear_search(*b.axes, axis);
  });
  absl::c_sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return both;
}

// "matmul(x: float32[8, 4], y: float32[4, 2], trans_x=False, trans_y=False)".
// An interleaved input adds its placements, since strategies may keep them.
std::string Signature(const OpCall& call, const Specs& given) {
  std::vector<std::string> parts;
  const TensorIds& inputs = call.declaration.inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] == kAbsent) continue;
    const TensorDecl& tensor = call.declaration.tensors[inputs[i]];
    parts.push_back(absl::StrCat(OperandName(call.op->inputs, i), ": ",
                                 Name(tensor.dtype),
                                 ShapeText(tensor.shape())));
    const std::optional<TensorSpec> spec =
        i < given.size() ? given[i] : std::nullopt;
    if (spec && !spec->layout().IsPlain())
      absl::StrAppend(&parts.back(), " ",
                      PlacementsText(spec->layout(), call.mesh));
  }
  for (const auto& [name, value] : call.attrs) {
    const auto* text = std::get_if<std::string>(&value);
    // AttrText would cut a long string short.
    parts.push_back(absl::StrCat(
        name, "=", text != nullptr ? "'" + *text + "'" : AttrText(value)));
  }
  return absl::StrCat(call.op->name, "(", absl::StrJoin(parts, ", "), ")");
}

void WriteStage(const Declaration& declaration, const Stage& stage,
                proto::Declaration::Stage* message) {
  const auto add_names = [&](const TensorIds& ids, auto* names) {
    for (int id : ids) {
      if (id != kAbsent) *names->Add() = declaration.tensors[id].name;
    }
  };
  message->set_kernel(stage.kernel);
  if (stage.optional) message->set_only_if_split(true);
  add_names(stage.inputs, message->mutable_inputs());
  message->set_output(declaration.tensors[stage.output].name);
  for (int f = 0; f < std::ssize(declaration.factors); ++f) {
    if (!HasFactor(stage.reduced, f)) continue;
    message->add_reduced(declaration.factors[f].name);
    message->set_reduce(std::string(Name(stage.reduce)));
  }
  for (const TensorIds& term : stage.terms) {
    add_names(term, message->add_terms()->mutable_one_or_list());
  }
}

void WriteDeclaration(const Declaration& declaration,
                      proto::Declaration* message) {
  for (const Factor& factor : declaration.factors) {
    proto::Declaration::Factor* entry = message->add_factors();
    entry->set_name(factor.name);
    entry->set_size(factor.size);
    entry->set_whole(factor.whole);
  }
  for (const TensorDecl& tensor : declaration.tensors) {
    proto::Declaration::Tensor* entry = message->add_tensors();
    entry->set_name(tensor.name);
    entry->set_dtype(std::string(Name(tensor.dtype)));
    if (tensor.per_part >= 0)
      entry->set_per_part(declaration.factors[tensor.per_part].name);
    for (const Dim& dim : tensor.dims) {
      entry->add_shape(dim.size);
      proto::Strings* factors = entry->add_dims();
      for (int f : dim.factors()) {
        factors->add_one_or_list(declaration.factors[f].name);
      }
    }
  }
  for (const Stage& stage : declaration.stages) {
    WriteStage(declaration, stage, message->add_stages());
  }
}

// What an op's entry is found by.
proto::Dump::Op HeaderOf(const OpCall& call, const StrategyFilter& filter,
                         const Specs& given = {}) {
  proto::Dump::Op header;
  header.set_signature(Signature(call, given));
  Write(filter, header.mutable_filter());
  return header;
}

// Sizes a dump up. Making its strategies into plans takes far longer, and far
// more memory.
class Survey {
 public:
  absl::Status AddCall(const Request& request, const StrategyFilter& filter) {
    if (request.op == kReshardOp) return absl::OkStatus();
    SW_ASSIGN_OR_RETURN(
        const Plan plan,
        InferForward(
            request.op, Replicated(request.inputs), request.attrs,
            {.mesh = request.mesh ? request.mesh : MeshOf(request.outputs)}));
    SW_RETURN_IF_ERROR(AddOp(*plan.source().call(), filter));
    const absl::StatusOr<Plan> gradient = InferGrad(plan);
    return gradient.ok() ? AddOp(*gradient->source().call(), filter)
                         : absl::OkStatus();
  }

 private:
  static Specs Replicated(Specs specs) {
    for (std::optional<TensorSpec>& spec : specs) {
      if (spec) spec = spec->WithLayout(Layout::Replicated(spec->num_dims()));
    }
    return specs;
  }

  absl::Status AddOp(const OpCall& call, const StrategyFilter& filter) {
    if (!seen_.insert(HeaderOf(call, filter).SerializeAsString()).second) {
      return absl::OkStatus();
    }
    SW_ASSIGN_OR_RETURN(const StrategySpace space, StrategySpace::Create(call));
    SW_ASSIGN_OR_RETURN(const auto strategies, space.List(filter));
    strategies_ += std::ssize(strategies);
    if (strategies_ > kMaxDumpStrategies) {
      return TooLarge(
          "dump: with ", call.op->name, " it would have ",
          WithCommas(strategies_), " strategies, past the limit of ",
          WithCommas(kMaxDumpStrategies),
          "; choose fewer axes, one axis order or no partial inputs");
    }
    for (const TensorIds* ids :
         {&call.declaration.inputs, &call.declaration.outputs}) {
      for (const int id : *ids) {
        if (id == kAbsent) continue;
        absl::flat_hash_set<Layout> layouts;
        for (const Strategy& strategy : strategies) {
          const auto [layout, added] = layouts.insert(space.Used(strategy, id));
          if (added) tables_.AddLayout(call.SpecOf(id, *layout));
        }
        SW_RETURN_IF_ERROR(tables_.CheckSize());
      }
    }
    return absl::OkStatus();
  }

  absl::flat_hash_set<std::string> seen_;
  int64_t strategies_ = 0;
  DumpTables tables_;
};

class DumpBuilder {
 public:
  DumpBuilder(Mesh mesh, std::optional<CostModel> cost, proto::Dump& dump)
      : mesh_(std::move(mesh)), cost_(std::move(cost)), dump_(dump) {}

  absl::Status AddCall(const DumpCall& call, const StrategyFilter& filter) {
    const Request& request = call.request;
    proto::Dump::Call& message = *dump_.add_calls();
    message.set_name(request.name);
    if (request.op != kReshardOp) {
      SW_ASSIGN_OR_RETURN(const int op, AddOp(request.op, request.inputs,
                                              request.attrs, filter));
      message.set_op(op);
      SW_RETURN_IF_ERROR(AddGradients(op, filter));
      if (!call.strategy.empty()) {
        SW_ASSIGN_OR_RETURN(const int index,
                            Listed(op, request, call.strategy));
        message.set_strategy(index);
      }
    }
    if (call.graph) AddGraphTensors(*call.graph);
    for (const auto& spec : request.inputs) {
      if (spec) message.add_input_layouts(tables_.AddLayout(*spec));
    }
    for (const Specs* specs : {&request.outputs, &request.out_grads}) {
      for (const auto& spec : *specs) {
        if (spec) tables_.AddLayout(*spec);
      }
    }
    Fill(call.reads, message.mutable_reads());
    Fill(call.writes, message.mutable_writes());
    return absl::OkStatus();
  }

  absl::Status Finish(const Mesh& mesh) {
    Write(mesh, dump_.mutable_mesh());
    if (cost_) Write(*cost_, dump_.mutable_cost());
    return tables_.WriteTo(mesh, cost_ ? &*cost_ : nullptr, dump_);
  }

 private:
  // Beside each of the dump's ops.
  struct Entry {
    std::vector<Plan> plans;  // Until their gradients are written.
    absl::flat_hash_map<std::string, int> strategies;
  };

  void AddGraphTensors(const Plan& plan) {
    const Program& program = plan.source().program();
    const absl::flat_hash_set<std::string> outputs(plan.outputs().names.begin(),
                                                   plan.outputs().names.end());
    for (const GraphFact& fact : program.facts) {
      const TensorSpec& spec = program.slots[fact.slot].spec;
      proto::GraphTensor* entry = dump_.add_graph_tensors();
      Write(fact, entry);
      entry->set_output(outputs.contains(fact.tensor));
      entry->set_tensor(tables_.AddTensor(spec));
      entry->set_layout(tables_.AddLayout(spec));
    }
  }

  // The index of a strategy that is in use, which the filter may have dropped.
  absl::StatusOr<int> Listed(int op, const Request& call,
                             const std::string& strategy) {
    if (!entries_[op].strategies.contains(strategy)) {
      const ForwardOptions options{
          .strategy = strategy, .cost = cost_, .mesh = mesh_};
      SW_ASSIGN_OR_RETURN(const Plan plan, InferForward(call.op, call.inputs,
                                                        call.attrs, options));
      SW_ASSIGN_OR_RETURN(
          const Plan alone,
          InferForward(call.op, plan.inputs().specs, call.attrs, options));
      AddStrategy(op, alone);
    }
    return entries_[op].strategies[strategy];
  }

  absl::StatusOr<int> AddOp(absl::string_view op, const Specs& inputs,
                            const Attrs& attrs, const StrategyFilter& filter) {
    SW_ASSIGN_OR_RETURN(const OpCall call, Declare(op, inputs, attrs, mesh_));
    const proto::Dump::Op header = HeaderOf(call, filter, inputs);
    const auto [found, added] =
        op_indices_.try_emplace(header.SerializeAsString(), entries_.size());
    const int index = found->second;
    if (!added) return index;

    SW_ASSIGN_OR_RETURN(std::vector<Plan> plans,
                        Strategies(op, inputs, attrs, filter, cost_, mesh_));
    proto::Dump::Op& message = *dump_.add_ops() = header;
    message.set_name(call.op->name);
    Write(call.attrs, message.mutable_attrs());
    WriteDeclaration(call.declaration, message.mutable_declaration());
    // Replicating on every axis passes any filter, so there is a first plan.
    WriteOperands(plans[0].inputs(), message.mutable_inputs());
    WriteOperands(plans[0].outputs(), message.mutable_outputs());
    entries_.emplace_back();
    for (const Plan& plan : plans) {
      SW_RETURN_IF_ERROR(CheckInterrupt());
      AddStrategy(index, plan);
    }
    entries_[index].plans = std::move(plans);
    return index;
  }

  void WriteOperands(const Operands& operands,
                     Repeated<proto::Dump::Operand>* message) {
    for (size_t i = 0; i < operands.size(); ++i) {
      const std::optional<TensorSpec>& spec = operands[i];
      if (!spec) continue;
      proto::Dump::Operand* entry = message->Add();
      entry->set_name(operands.names[i]);
      entry->set_tensor(tables_.AddTensor(*spec));
    }
  }

  template <typename Message>
  void WriteCost(int64_t bytes, double seconds, Message* message) const {
    message->set_comm_bytes(bytes);
    if (cost_) message->set_comm_seconds(seconds);
  }

  void AddStrategy(int op, const Plan& plan) {
    proto::Dump::Op& owner = *dump_.mutable_ops(op);
    entries_[op].strategies[plan.strategy()] = owner.strategies_size();
    proto::Dump::Strategy* message = owner.add_strategies();
    message->set_id(plan.strategy());
    const auto add = [&](const Operands& operands, auto* layouts,
                         auto* shapes) {
      for (const auto& spec : operands.specs) {
        if (!spec) continue;
        layouts->Add(tables_.AddLayout(*spec));
        Fill(spec->LocalShape(0), shapes->Add()->mutable_list());
      }
    };
    add(plan.inputs(), message->mutable_input_layouts(),
        message->mutable_input_shapes());
    add(plan.outputs(), message->mutable_output_layouts(),
        message->mutable_output_shapes());
    message->set_memory_bytes(plan.memory_bytes());
    message->set_flops(plan.flops());
    WriteCost(plan.comm_bytes(), plan.comm_seconds(), message);
    for (const Step& step : plan.steps()) {
      if (!Communicates(step.kind)) continue;
      proto::Dump::Collective* collective = message->add_collectives();
      collective->set_kind(std::string(Name(step.kind)));
      collective->set_tensor_name(step.tensor);
      Write(step.axes.ToVector(), collective->mutable_axes());
      WriteCost(step.comm_bytes, step.comm_seconds, collective);
    }
  }

  // Does nothing for a call without a gradient, or a second time.
  absl::Status AddGradients(int op, const StrategyFilter& filter) {
    const std::vector<Plan> plans = std::exchange(entries_[op].plans, {});
    if (plans.empty()) return absl::OkStatus();
    const absl::StatusOr<Plan> first = InferGrad(plans[0]);
    if (absl::IsInvalidArgument(first.status())) return absl::OkStatus();
    SW_RETURN_IF_ERROR(first.status());
    SW_ASSIGN_OR_RETURN(const GradientCall wiring,
                        GradientOf(*plans[0].source().call()));
    SW_ASSIGN_OR_RETURN(
        const int gradient_op,
        AddOp(first->op(), first->given().specs, first->attrs(), filter));
    proto::Dump::Op& message = *dump_.mutable_ops(op);
    message.set_gradient_op(gradient_op);
    for (size_t i = 0; i < plans.size(); ++i) {
      SW_RETURN_IF_ERROR(CheckInterrupt());
      proto::Dump::Strategy& strategy =
          *message.mutable_strategies(static_cast<int>(i));
      int64_t saved = 0;
      for (const GradientInput& input : wiring.inputs) {
        const bool made = input.kind == GradientInput::kOutput;
        if (!made && input.kind != GradientInput::kInput) continue;
        const Operands& side = made ? plans[i].outputs() : plans[i].inputs();
        if (i == 0) message.add_saved(side.names[input.index]);
        if (const auto& spec = side[input.index]) {
          saved = SaturatingAdd(saved, spec->LocalBytes(0));
        }
      }
      strategy.set_saved_bytes(saved);
      SW_RETURN_IF_ERROR(
          WriteGradient(plans[i], gradient_op, strategy.mutable_gradient()));
    }
    return absl::OkStatus();
  }

  absl::Status WriteGradient(const Plan& forward, int op,
                             proto::Dump::Gradient* message) {
    SW_ASSIGN_OR_RETURN(const Plan plan, InferGrad(forward));
    SW_ASSIGN_OR_RETURN(const int index, Listed(op,
                                                {.op = plan.op(),
                                                 .inputs = plan.inputs().specs,
                                                 .attrs = plan.attrs()},
                                                plan.strategy()));
    for (const auto& spec : plan.given().specs) {
      if (spec) tables_.AddLayout(*spec);
    }
    message->set_id(plan.strategy());
    message->set_index(index);
    WriteCost(plan.comm_bytes(), plan.comm_seconds(), message);
    return absl::OkStatus();
  }

  const Mesh mesh_;
  const std::optional<CostModel> cost_;
  proto::Dump& dump_;
  DumpTables tables_;
  std::vector<Entry> entries_;
  absl::flat_hash_map<std::string, int> op_indices_;
};

// Refuses what Infer would, and gives the request's mesh.
absl::StatusOr<Mesh> CheckRequest(const Request& request) {
  SW_ASSIGN_OR_RETURN(const Plan plan, Infer(request));
  const auto is_known = [](const std::optional<TensorSpec>& spec) {
    return !spec || IsKnown(spec->shape());
  };
  if (!absl::c_all_of(request.inputs, is_known) ||
      !absl::c_all_of(plan.outputs().specs, is_known))
    return CheckSizesKnown(plan.source().program(), "a dump");
  if (const auto mesh = MeshOf(request.outputs); mesh && *mesh != plan.mesh()) {
    const auto [one, another] = Contrast(plan.mesh(), *mesh);
    return Invalid("dump: a reshard goes from mesh ", one, " to mesh ", another,
                   ", but a dump has one mesh; ask reshard for its price");
  }
  return plan.mesh();
}

bool IsWhole(const proto::Dump& dump) {
  const auto within = [](const auto& indices, int size) {
    return absl::c_all_of(indices, [&](int i) { return i >= 0 && i < size; });
  };
  const auto has = [&](int i, int size) { return within(std::array{i}, size); };
  bool whole = true;
  for (const proto::Dump::Call& call : dump.calls()) {
    whole &= (!call.has_op() || has(call.op(), dump.ops_size())) &&
             within(call.input_layouts(), dump.layouts_size());
    whole = whole &&
            (!call.has_strategy() ||
             (call.has_op() &&
              has(call.strategy(), dump.ops(call.op()).strategies_size())));
  }
  for (const proto::GraphTensor& tensor : dump.graph_tensors()) {
    whole &= has(tensor.tensor(), dump.tensors_size()) &&
             has(tensor.layout(), dump.layouts_size());
  }
  for (const proto::Dump::Op& op : dump.ops()) {
    if (!has(op.gradient_op(), dump.ops_size())) return false;
    for (const auto* operands : {&op.inputs(), &op.outputs()}) {
      for (const proto::Dump::Operand& operand : *operands) {
        whole &= has(operand.tensor(), dump.tensors_size());
      }
    }
    for (const proto::Dump::Strategy& strategy : op.strategies()) {
      whole &= strategy.input_layouts_size() == op.inputs_size() &&
               strategy.output_layouts_size() == op.outputs_size() &&
               within(strategy.input_layouts(), dump.layouts_size()) &&
               within(strategy.output_layouts(), dump.layouts_size()) &&
               has(strategy.gradient().index(),
                   dump.ops(op.gradient_op()).strategies_size());
    }
  }
  for (const proto::Dump::Tensor& tensor : dump.tensors()) {
    const auto square = [&](const auto& matrix, int rows) {
      return matrix.size() == rows && absl::c_all_of(matrix, [&](auto& row) {
               return row.list_size() == rows;
             });
    };
    const int size = tensor.layouts_size();
    whole &= within(tensor.layouts(), dump.layouts_size()) &&
             tensor.local_bytes_size() == size &&
             square(tensor.comm_bytes(), size) &&
             square(tensor.comm_seconds(), dump.has_cost() ? size : 0);
  }
  return whole;
}

}  // namespace

absl::StatusOr<Dump> MakeDump(const std::vector<DumpCall>& calls,
                              const DumpOptions& options) {
  if (calls.empty()) return Invalid("dump: give at least one request");
  for (const DumpCall& call : calls) {
    if (!call.graph || call.graph->source().program().pipeline == Pipeline())
      continue;
    return Invalid(
        "dump: it is of whole calls on one mesh, but the plan has stages or "
        "micro-batches; dump a plan of the graph without them");
  }
  SW_ASSIGN_OR_RETURN(const Mesh mesh, CheckRequest(calls[0].request));
  std::optional<CostModel> cost = options.cost;
  for (size_t i = 0; i < calls.size(); ++i) {
    const Request& request = calls[i].request;
    SW_ASSIGN_OR_RETURN(const Mesh other, CheckRequest(request));
    if (!cost) cost = request.cost;
    if (other != mesh) {
      const auto [one, another] = Contrast(other, mesh);
      return Invalid("dump: request ", i + 1, " has another mesh, ", one,
                     ", than those before it, ", another,
                     "; give it a dump of its own");
    }
    if (!options.cost && request.cost && request.cost != cost) {
      return Invalid("dump: request ", i + 1, " has another cost model",
                     " than those before it; give it a dump of its own");
    }
  }
  if (cost) SW_RETURN_IF_ERROR(WithContext(cost->CheckFor(mesh), "dump"));
  const auto filter_of = [&](const DumpCall& call) {
    return Both(options.filter, call.request.filter.value_or(StrategyFilter()));
  };
  Survey survey;
  for (const DumpCall& call : calls) {
    SW_RETURN_IF_ERROR(survey.AddCall(call.request, filter_of(call)));
  }
  proto::Document document;
  DumpBuilder builder(mesh, cost, *document.mutable_dump());
  for (const DumpCall& call : calls) {
    SW_RETURN_IF_ERROR(builder.AddCall(call, filter_of(call)));
  }
  SW_RETURN_IF_ERROR(builder.Finish(mesh));
  return Dump{Document(std::move(document))};
}

template <>
absl::StatusOr<Dump> FromDocument(const Document& document) {
  const auto read = [&](const proto::Document& all) -> absl::StatusOr<Dump> {
    SW_ASSIGN_OR_RETURN(const Mesh mesh, At("mesh", Read(all.dump().mesh())));
    SW_RETURN_IF_ERROR(ReadCost(all.dump(), mesh).status());
    if (IsWhole(all.dump())) return Dump{document};
    return Invalid(
        "the dump is damaged or edited: its indices and lists do not agree");
  };
  return ReadAs(document, "dump", read);
}

}  // namespace shardwise
