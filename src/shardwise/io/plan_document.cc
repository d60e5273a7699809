// Stores a plan whole, so that it opens unchanged whatever the search and the
// routes have become since.
#include <limits>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "shardwise/infer/plan_check.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/messages.h"
#include "shardwise/layout/placements.h"

namespace shardwise {
namespace {

template <typename Message>
void WriteStage(const Program& program, const Mesh& mesh, Message* message) {
  const std::vector<Mesh>& stages = program.pipeline.stages;
  if (stages.empty() || mesh == stages[0]) return;
  message->set_pipeline_stage(
      static_cast<int>(absl::c_find(stages, mesh) - stages.begin()));
}

// The mesh that a tensor on `mesh` need not state.
const Mesh& HomeMesh(const Program& program, const Mesh& mesh) {
  return program.pipeline.stages.empty() ? program.mesh : mesh;
}

void WriteSite(const Site& site, proto::Site* message) {
  const OpCall& call = site.space->whole().call();
  const bool is_portion = site.space->is_portion();
  if (is_portion)
    message->set_across(site.space->whole().Id(site.space->across()));
  message->set_name(site.name);
  message->set_op(call.op->name);
  Write(call.attrs, message->mutable_attrs());
  message->set_strategy(site.space->Id(site.strategy));
  for (int id : call.declaration.inputs) {
    proto::Operand* input = message->add_inputs();
    if (id == kAbsent) continue;
    const Layout used = site.space->Used(site.strategy, id);
    Write(call.SpecOf(id, is_portion ? used.Only({}) : used), call.mesh,
          input->mutable_tensor());
  }
  Fill(site.inputs, message->mutable_input_slots());
  if (site.is_recomputed) message->set_recomputed(true);
}

// A file numbers only the stages that run.
std::vector<int> RunningStages(const Site& site) {
  std::vector<int> stages;
  for (int s = 0; s < std::ssize(site.space->declaration().stages); ++s) {
    if (site.space->Running(site.strategy, s) != nullptr) stages.push_back(s);
  }
  return stages;
}

void WriteStep(const Program& program, const Step& step, bool timed,
               proto::Step* message) {
  message->set_kind(std::string(Name(step.kind)));
  message->set_tensor(step.tensor);
  Write(step.axes.ToVector(), message->mutable_axes());
  message->set_comm_bytes(step.comm_bytes);
  if (timed) message->set_comm_seconds(step.comm_seconds);
  if (!step.reason.empty()) message->set_reason(step.reason);
  const Mesh& home = HomeMesh(program, step.target.mesh());
  WriteStage(program, home, message);
  Write(step.source, home, message->mutable_source());
  Write(step.target, home, message->mutable_target());
  if (step.is_backward) message->set_backward(true);
  if (step.is_once) message->set_once(true);
  Fill(step.reads, message->mutable_reads());
  message->set_writes(step.writes);
  if (step.site >= 0) message->set_site(step.site);
  if (step.kind == StepKind::kDispatch)
    message->set_worst_bytes(step.worst_bytes());
  if (step.kind != StepKind::kKernel) return;
  message->set_kernel(step.kernel);
  const std::vector<int> stages = RunningStages(program.sites[step.site]);
  message->set_stage(
      static_cast<int>(absl::c_find(stages, step.stage) - stages.begin()));
}

// A plan stores every attribute, so one that it lacks came in a later release.
Attrs StoredAttrs(const std::string& name, Attrs attrs) {
  const absl::StatusOr<const OpDef*> op = FindOp(name);
  if (!op.ok()) return attrs;
  for (const AttrDef& def : (*op)->attrs) {
    const auto named = [&](const auto& attr) { return attr.first == def.name; };
    if (def.in_older_plans != AttrValue() && absl::c_none_of(attrs, named))
      attrs.emplace_back(def.name, def.in_older_plans);
  }
  return attrs;
}

absl::StatusOr<Site> ReadSite(const proto::Site& message, const Mesh& mesh,
                              const Mesh& turns) {
  SW_ASSIGN_OR_RETURN(const Specs inputs,
                      Read(message.inputs(), mesh, "inputs"));
  SW_ASSIGN_OR_RETURN(
      OpCall call,
      Declare(message.op(), inputs,
              StoredAttrs(message.op(), Read(message.attrs())), mesh));
  SW_ASSIGN_OR_RETURN(StrategySpace space,
                      StrategySpace::CreateForIds(std::move(call)));
  if (message.has_across()) {
    const auto whole = std::make_shared<const StrategySpace>(space.On(turns));
    SW_ASSIGN_OR_RETURN(Strategy across, whole->Parse(message.across()));
    SW_ASSIGN_OR_RETURN(space,
                        StrategySpace::Portion(whole, std::move(across), mesh));
  }
  SW_ASSIGN_OR_RETURN(Strategy strategy, space.Parse(message.strategy()));
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<TensorSpec>& input = inputs[i];
    if (input && !space.is_portion() &&
        input->layout() !=
            space.Used(strategy, space.declaration().inputs[i])) {
      return Invalid("inputs[", i, "] does not lie as its strategy needs");
    }
  }
  const auto& slots = message.input_slots();
  return Site{std::make_shared<const StrategySpace>(std::move(space)),
              std::move(strategy), message.name(),
              TensorIds(slots.begin(), slots.end()), message.recomputed()};
}

absl::StatusOr<StepKind> ParseStepKind(absl::string_view name) {
  std::vector<std::string> names;
  for (int i = 0; i <= static_cast<int>(StepKind::kAccumulate); ++i) {
    const auto kind = static_cast<StepKind>(i);
    if (Name(kind) == name) return kind;
    names.emplace_back(Name(kind));
  }
  return UnknownName("kind of step", name, names);
}

absl::StatusOr<Step> ReadStep(const proto::Step& message, const Mesh& mesh,
                              const Mesh& /*turns*/) {
  Step step{.tensor = message.tensor(),
            .kernel = message.kernel(),
            .comm_bytes = message.comm_bytes(),
            .comm_seconds = message.comm_seconds(),
            .reason = message.reason(),
            .is_backward = message.backward(),
            .is_once = message.once(),
            .reads = TensorIds(message.reads().begin(), message.reads().end()),
            .writes = message.writes(),
            .site = message.has_site() ? message.site() : -1,
            .stage = message.has_stage() ? message.stage() : -1};
  SW_ASSIGN_OR_RETURN(step.kind, ParseStepKind(message.kind()));
  SW_ASSIGN_OR_RETURN(step.source, At("source", Read(message.source(), mesh)));
  SW_ASSIGN_OR_RETURN(step.target, At("target", Read(message.target(), mesh)));
  SW_ASSIGN_OR_RETURN(const std::vector<int> axes,
                      At("axes", Read(message.axes(), step.source.mesh())));
  for (int axis : axes) step.axes.insert(axis);
  return step;
}

absl::StatusOr<Slot> ReadSlot(const proto::Slot& message, const Mesh& mesh,
                              const Mesh& turns) {
  SW_ASSIGN_OR_RETURN(TensorSpec spec, Read(message.spec(), mesh));
  if (!message.has_across()) return Slot{message.tensor(), std::move(spec)};
  SW_ASSIGN_OR_RETURN(
      const Layout across,
      ParsePlacements(message.across(), spec.num_dims(), turns));
  if (across.reduce != Reduce::kSum)
    return Invalid("across: micro-batches add up only sums");
  return Slot{message.tensor(), std::move(spec), Across::Of(across)};
}

absl::StatusOr<GraphFact> ReadFact(const proto::GraphTensor& message) {
  GraphFact fact{.tensor = message.name(),
                 .slot = message.has_slot() ? message.slot() : kAbsent,
                 .wants_grad = message.wants_grad(),
                 .is_annotated = message.annotated(),
                 .copy_of = message.copy_of(),
                 .limit = message.limit()};
  if (message.has_role()) {
    SW_ASSIGN_OR_RETURN(fact.role, ParseRole(message.role()));
  }
  return fact;
}

template <typename Message, typename T>
absl::Status ReadAll(const Repeated<Message>& messages, absl::string_view path,
                     absl::StatusOr<T> (*read)(const Message&, const Mesh&,
                                               const Mesh&),
                     const Program& program, std::vector<T>& items) {
  const std::vector<Mesh> stages = program.Stages();
  const Mesh turns = *Mesh::Create({program.pipeline.microbatches});
  for (const Message& message : messages) {
    const std::string place = absl::StrCat(path, "[", items.size(), "]");
    const int stage = message.pipeline_stage();
    if (stage < 0 || stage >= std::ssize(stages))
      return Invalid(place, ": there is no pipeline_stage ", stage);
    SW_ASSIGN_OR_RETURN(T item, At(place, read(message, stages[stage], turns)));
    items.push_back(std::move(item));
  }
  return absl::OkStatus();
}

absl::StatusOr<Pipeline> ReadPipeline(const proto::Plan& message) {
  Pipeline pipeline;
  for (const proto::Mesh& mesh : message.stages()) {
    SW_ASSIGN_OR_RETURN(pipeline.stages.emplace_back(),
                        At("stages", Read(mesh)));
  }
  if (message.has_chunks()) pipeline.chunks = message.chunks();
  if (message.has_microbatches())
    pipeline.microbatches = message.microbatches();
  SW_RETURN_IF_ERROR(CheckPipeline(pipeline));
  return pipeline;
}

// Format version 1 does not mark it. It starts where a gradient is first read.
void MarkBackwardPass(const std::vector<std::string>& names, Program& program) {
  std::vector<bool> is_seed(program.slots.size());
  for (size_t i = 0; i < names.size(); ++i) {
    if (absl::EndsWith(names[i], ".grad") && program.inputs[i] != kAbsent)
      is_seed[program.inputs[i]] = true;
  }
  for (bool has_begun = false; Step& step : program.steps) {
    for (const int slot : step.reads)
      has_begun |= slot != kAbsent && is_seed[slot];
    step.is_backward = has_begun;
  }
}

absl::StatusOr<Plan> ReadPlan(const proto::Document& document) {
  const proto::Plan& message = document.plan();
  SW_ASSIGN_OR_RETURN(const Mesh mesh, At("mesh", Read(message.mesh())));
  PlanSource::Summary summary{
      .op = message.op(),
      .attrs = StoredAttrs(message.op(), Read(message.attrs())),
      .given = {ToVector(message.input_names())},
      .inputs = {ToVector(message.input_names())},
      .outputs = {ToVector(message.output_names())},
      .strategy = message.strategy()};
  SW_ASSIGN_OR_RETURN(summary.given.specs,
                      Read(message.given(), mesh, "given"));
  SW_ASSIGN_OR_RETURN(summary.inputs.specs,
                      Read(message.inputs(), mesh, "inputs"));
  SW_ASSIGN_OR_RETURN(summary.outputs.specs,
                      Read(message.outputs(), mesh, "outputs"));
  SW_ASSIGN_OR_RETURN(summary.pinned, Read(message.pinned(), mesh, "pinned"));
  SW_ASSIGN_OR_RETURN(summary.cost, ReadCost(message, mesh));
  SW_ASSIGN_OR_RETURN(summary.planning, ReadPlanning(message));

  Program program{.mesh = mesh,
                  .inputs = ToVector(message.input_slots()),
                  .outputs = ToVector(message.output_slots())};
  SW_ASSIGN_OR_RETURN(program.pipeline, ReadPipeline(message));
  SW_RETURN_IF_ERROR(
      ReadAll(message.slots(), "slots", ReadSlot, program, program.slots));
  SW_RETURN_IF_ERROR(
      ReadAll(message.sites(), "sites", ReadSite, program, program.sites));
  SW_RETURN_IF_ERROR(
      ReadAll(message.steps(), "steps", ReadStep, program, program.steps));
  for (const proto::GraphTensor& tensor : message.graph_tensors()) {
    SW_ASSIGN_OR_RETURN(program.facts.emplace_back(),
                        At("graph_tensors", ReadFact(tensor)));
  }
  for (Step& step : program.steps) {
    if (step.site < 0 || step.site >= std::ssize(program.sites) ||
        step.stage < 0)
      continue;
    const std::vector<int> stages = RunningStages(program.sites[step.site]);
    step.stage = step.stage < std::ssize(stages)
                     ? stages[step.stage]
                     : std::numeric_limits<int>::max();
  }

  absl::Status status = CheckPlan(summary, program);
  // FLOPs and memory are counted anew, since releases may count them
  // differently.
  if (status.ok() && (message.comm_bytes() != program.CommBytes() ||
                      !Agree(message.comm_seconds(), program.Seconds()))) {
    status = Invalid("its figures are not those of its steps");
  }
  SW_RETURN_IF_ERROR(WithContext(status, "the plan is damaged or edited"));
  if (document.format_version() == 1)
    MarkBackwardPass(summary.given.names, program);
  return CheckFigures(MakePlan(std::move(summary), std::move(program)));
}

}  // namespace

Document ToDocument(const Plan& plan) {
  const PlanSource::Summary& summary = plan.source().summary();
  const Program& program = plan.source().program();
  proto::Document document;
  proto::Plan& message = *document.mutable_plan();
  message.set_op(summary.op);
  Write(program.mesh, message.mutable_mesh());
  Write(summary.attrs, message.mutable_attrs());
  message.set_strategy(summary.strategy);
  if (summary.cost) {
    Write(*summary.cost, message.mutable_cost());
    message.set_comm_seconds(program.Seconds());
  }
  Fill(summary.given.names, message.mutable_input_names());
  Fill(summary.outputs.names, message.mutable_output_names());
  Write(summary.given.specs, program.mesh, message.mutable_given());
  Write(summary.inputs.specs, program.mesh, message.mutable_inputs());
  Write(summary.outputs.specs, program.mesh, message.mutable_outputs());
  Write(summary.pinned, program.mesh, message.mutable_pinned());
  for (const Step& step : program.steps) {
    WriteStep(program, step, summary.cost.has_value(), message.add_steps());
  }
  message.set_comm_bytes(program.CommBytes());
  message.set_flops(program.Flops());
  message.set_memory_bytes(program.MemoryBytes());
  for (const Slot& slot : program.slots) {
    proto::Slot* entry = message.add_slots();
    entry->set_tensor(slot.tensor);
    const Mesh& home = HomeMesh(program, slot.spec.mesh());
    WriteStage(program, home, entry);
    Write(slot.spec, home, entry->mutable_spec());
    if (!slot.across.varies()) continue;
    entry->set_across(PlacementsText(
        slot.across.Over(Layout::Replicated(slot.spec.num_dims()), 0), Mesh()));
  }
  for (const Site& site : program.sites) {
    proto::Site* entry = message.add_sites();
    WriteSite(site, entry);
    WriteStage(program, site.space->mesh(), entry);
  }
  const auto& [stages, chunks, microbatches] = program.pipeline;
  for (const Mesh& stage : stages) Write(stage, message.add_stages());
  if (chunks > 1) message.set_chunks(chunks);
  if (microbatches > 1) message.set_microbatches(microbatches);
  Fill(program.inputs, message.mutable_input_slots());
  Fill(program.outputs, message.mutable_output_slots());
  for (const GraphFact& fact : program.facts) {
    proto::GraphTensor* entry = message.add_graph_tensors();
    Write(fact, entry);
    entry->set_slot(fact.slot);
    if (fact.limit > 0) entry->set_limit(fact.limit);
  }
  if (summary.planning) Write(*summary.planning, &message);
  return Document(std::move(document));
}

template <>
absl::StatusOr<Plan> FromDocument(const Document& document) {
  return ReadAs(document, "plan", ReadPlan);
}

}  // namespace shardwise
