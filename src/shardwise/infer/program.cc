#include "shardwise/infer/program.h"

#include <algorithm>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/infer/reasons.h"
#include "shardwise/reshard/receipt.h"
#include "shardwise/reshard/route.h"
#include "shardwise/reshard/transfer.h"

namespace shardwise {
namespace {

// By slot: how many of it are held throughout, if any. The caller keeps the
// inputs, and a micro-batch keeps what outlasts its round.
std::vector<int> HeldThroughout(const Program& program) {
  std::vector<int> counts(program.slots.size());
  const int each = program.pipeline.microbatches;
  const auto hold = [&](int slot) {
    if (slot != kAbsent)
      counts[slot] = program.slots[slot].across.varies() ? each : 1;
  };
  absl::c_for_each(program.inputs, hold);
  if (each == 1) return counts;
  absl::c_for_each(program.outputs, hold);
  const std::vector<int> rounds = program.Rounds();
  std::vector<int> made_in(program.slots.size());
  for (size_t i = 0; i < rounds.size(); ++i) {
    made_in[program.steps[i].writes] = rounds[i];
    for (const int slot : program.steps[i].reads) {
      if (slot != kAbsent && made_in[slot] != rounds[i]) hold(slot);
    }
  }
  return counts;
}

// `bytes` goes by slot.
int64_t PeakOf(const Program& program,
               const std::vector<std::vector<int>>& last_uses,
               const std::vector<int>& throughout, std::vector<int64_t> bytes) {
  int64_t live = 0;
  for (size_t slot = 0; slot < bytes.size(); ++slot) {
    if (throughout[slot] == 0) continue;
    live = SaturatingAdd(live, SaturatingMultiply(std::exchange(bytes[slot], 0),
                                                  throughout[slot]));
  }
  int64_t peak = live;
  for (size_t i = 0; i < program.steps.size() && peak != kSaturated; ++i) {
    live = SaturatingAdd(live, bytes[program.steps[i].writes]);
    peak = std::max(peak, live);
    for (int slot : last_uses[i]) live -= bytes[slot];
  }
  return peak;
}

}  // namespace

absl::Status CheckPipeline(const Pipeline& pipeline) {
  for (const auto& [name, count, most] :
       {std::tuple("stages", std::max<int>(pipeline.stages.size(), 1),
                   kMaxStages),
        {"chunks", pipeline.chunks, kMaxStages},
        {"microbatches", pipeline.microbatches, kMaxMicrobatches}}) {
    if (count < 1 || count > most)
      return Invalid(name, " is ", count, "; give 1 to ", most);
  }
  absl::flat_hash_map<int64_t, const Mesh*> owners;
  for (const Mesh& mesh : pipeline.stages) {
    if (owners.size() + mesh.num_devices() > kMaxDevices)
      return Invalid("the stages are past the limit of ", kMaxDevices,
                     " devices");
    for (int rank = 0; rank < mesh.num_devices(); ++rank) {
      const auto [owner, added] = owners.emplace(mesh.process_id(rank), &mesh);
      if (added) continue;
      const auto [one, another] = Contrast(mesh, *owner->second);
      return Invalid("mesh ", one, " shares process ", owner->first,
                     " with mesh ", another,
                     "; give each stage its own process_ids");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSizesKnown(const Program& program, absl::string_view what) {
  for (const auto& [tensor, spec, across] : program.slots) {
    if (IsKnown(spec.shape())) continue;
    return Invalid(what, " needs real sizes, but ", Printable(tensor),
                   " has shape ", ShapeText(spec.shape()), "; replace each -1");
  }
  return absl::OkStatus();
}

int64_t Step::worst_bytes() const {
  return kind == StepKind::kDispatch ? LargestReceipt(source, move())
                                     : comm_bytes;
}

int64_t BytesOf(const Step& step, const Program& program) {
  if (step.kind == StepKind::kAccumulate) return 0;
  if (step.kind == StepKind::kTransfer)
    return TransferReceipt(step.source, step.target);
  const int64_t bytes = LargestReceipt(step.source, step.move());
  if (step.kind != StepKind::kDispatch) return bytes;
  const Site& site = program.sites[step.site];
  return Dispatch(*site.space, site.strategy).EvenBytes(bytes);
}

double SecondsOf(const Step& step, const Program& program,
                 const CostModel* cost) {
  if (cost == nullptr) return 0;
  const auto bytes = static_cast<double>(step.comm_bytes);
  if (bytes < 0) return kUnknown;
  return step.kind != StepKind::kTransfer &&
                 (step.target.mesh() == program.mesh ||
                  !program.pipeline.stages.empty())
             ? cost->Seconds(step.axes, bytes)
             : cost->Seconds(bytes);
}

Places::Places(const Program& program) : world_(program.mesh) {
  std::vector<Mesh> meshes = program.Stages();
  for (const Slot& slot : program.slots) {
    if (!program.pipeline.stages.empty()) break;
    if (std::ranges::find(meshes, slot.spec.mesh()) == meshes.end())
      meshes.push_back(slot.spec.mesh());
  }
  if (meshes.size() == 1) return;
  for (const Mesh& mesh : meshes) {
    for (int rank = 0; rank < mesh.num_devices(); ++rank)
      ids_.push_back(mesh.process_id(rank));
  }
  std::ranges::sort(ids_);
  ids_.erase(std::unique(ids_.begin(), ids_.end()), ids_.end());
  world_ = *Mesh::Create({std::min<int64_t>(std::ssize(ids_), kMaxDevices)});
}

int Places::Of(const Mesh& mesh, int rank) const {
  if (has_one_mesh()) return rank;
  return static_cast<int>(
      std::ranges::lower_bound(ids_, mesh.process_id(rank)) - ids_.begin());
}

TensorSpec Program::BatchSpec(int slot) const {
  const auto& [tensor, spec, across] = slots[slot];
  return {across.Whole(spec.shape(), pipeline.microbatches), spec.dtype(),
          spec.dist_attr()};
}

TensorSpec Program::Unrolled(int slot) const {
  const auto& [tensor, spec, across] = slots[slot];
  if (!across.varies()) return spec;
  std::vector<int64_t> shape = spec.mesh().shape();
  shape.push_back(pipeline.microbatches);
  return {BatchSpec(slot).shape(), spec.dtype(),
          DistAttr(*Mesh::Create(shape),
                   across.Over(spec.layout(), spec.mesh().num_axes()))};
}

std::vector<int> Program::Rounds() const {
  std::vector<int> rounds(steps.size());
  const int last = 2 * static_cast<int>(steps.size()) + 2;
  std::vector<int> due(slots.size(), last);
  for (size_t i = steps.size(); i-- > 0;) {
    const int latest = due[steps[i].writes];
    rounds[i] = latest - (steps[i].is_once == (latest % 2 == 1) ? 1 : 0);
    for (const int slot : steps[i].reads) {
      if (slot != kAbsent) due[slot] = std::min(due[slot], rounds[i]);
    }
  }
  return rounds;
}

std::vector<std::vector<int>> Program::LastUses(
    absl::Span<const int> order) const {
  std::vector<int> last(slots.size(), -1);
  for (int place = 0; place < std::ssize(steps); ++place) {
    const int i = order.empty() ? place : order[place];
    last[steps[i].writes] = i;
    for (int slot : steps[i].reads) {
      if (slot != kAbsent) last[slot] = i;
    }
  }
  for (int slot : outputs) {
    if (slot != kAbsent) last[slot] = -1;
  }
  std::vector<std::vector<int>> uses(steps.size());
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    if (last[slot] >= 0) uses[last[slot]].push_back(slot);
  }
  return uses;
}

int64_t Program::CommBytes(bool at_worst) const {
  int64_t bytes = 0;
  for (const Step& step : steps) {
    if (step.comm_bytes == kUnknown) return kUnknown;
    bytes = SaturatingAdd(
        bytes,
        SaturatingMultiply(at_worst ? step.worst_bytes() : step.comm_bytes,
                           Repeats(step)));
  }
  return bytes;
}

int64_t Program::MemoryBytes() const {
  const Places places(*this);
  // By place, then by slot. Unless meshes overlap, the first device of each
  // stands for all.
  std::map<int, std::vector<int64_t>> bytes;
  for (size_t i = 0; i < slots.size(); ++i) {
    const TensorSpec& spec = slots[i].spec;
    if (!IsKnown(spec.shape())) return kUnknown;
    const int ranks = places.has_one_mesh() || !pipeline.stages.empty()
                          ? 1
                          : spec.mesh().num_devices();
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<int64_t>& held = bytes[places.Of(spec.mesh(), rank)];
      held.resize(slots.size());
      held[i] = ranks == 1 ? spec.LargestShardBytes() : spec.LocalBytes(rank);
    }
  }
  const std::vector<std::vector<int>> last_uses = LastUses();
  const std::vector<int> throughout = HeldThroughout(*this);
  int64_t peak = 0;
  for (auto& [place, held] : bytes)
    peak =
        std::max(peak, PeakOf(*this, last_uses, throughout, std::move(held)));
  return peak;
}

double Program::Flops() const {
  absl::flat_hash_map<Mesh, double> by_stage;
  double most = 0;
  for (const Step& step : steps) {
    if (step.kind != StepKind::kKernel) continue;
    const Site& site = sites[step.site];
    const Declaration& declaration = site.space->declaration();
    const Stage& stage = declaration.stages[step.stage];
    for (int f = 0; stage.flops > 0 && f < std::ssize(declaration.factors);
         ++f) {
      if (declaration.factors[f].unknown && HasFactor(stage.factors, f))
        return kUnknown;
    }
    most = std::max(most, by_stage[step.target.mesh()] +=
                          site.space->StageFlops(site.strategy, step.stage) *
                          Repeats(step));
  }
  return most;
}

double Program::Seconds() const {
  double seconds = 0;
  for (const Step& step : steps) {
    if (step.comm_seconds < 0) return kUnknown;
    seconds += step.comm_seconds * Repeats(step);
  }
  return seconds;
}

ProgramBuilder::ProgramBuilder(Mesh mesh, const CostModel* cost)
    : program_{.mesh = std::move(mesh)}, cost_(cost) {}

int ProgramBuilder::AddSlot(std::string tensor, TensorSpec spec,
                            Across across) {
  program_.slots.push_back({std::move(tensor), std::move(spec), across});
  return static_cast<int>(program_.slots.size()) - 1;
}

int ProgramBuilder::AddInput(std::string tensor, TensorSpec spec,
                             Across across) {
  const int slot = AddSlot(std::move(tensor), std::move(spec), across);
  program_.inputs.push_back(slot);
  return slot;
}

int ProgramBuilder::AddMove(int slot, Step step) {
  step.tensor = program_.slots[slot].tensor;
  step.source = program_.slots[slot].spec;
  step.comm_bytes = BytesOf(step, program_);
  step.comm_seconds = SecondsOf(step, program_, cost_);
  step.reads.insert(step.reads.begin(), slot);
  step.writes =
      AddSlot(step.tensor, step.target,
              step.kind == StepKind::kAccumulate ? Across()
                                                 : program_.slots[slot].across);
  return program_.steps.emplace_back(std::move(step)).writes;
}

int ProgramBuilder::Reshard(int slot, const Layout& layout,
                            const std::string& reason) {
  const TensorSpec spec = program_.slots[slot].spec;
  const Shape shape = WithStandIns(spec.shape(), spec.mesh());
  const Router router(shape, spec.dtype(), spec.mesh(),
                      spec.mesh() == program_.mesh ? cost_ : nullptr);
  for (const Move& move : router.Moves(spec.layout(), layout)) {
    slot = AddMove(slot, {.kind = move.kind,
                          .target = spec.WithLayout(move.to),
                          .axes = move.axes,
                          .reason = reason});
  }
  return slot;
}

int ProgramBuilder::Transfer(int slot, const TensorSpec& target,
                             const std::string& reason) {
  if (const TensorSpec source = program_.slots[slot].spec;
      source.mesh() != target.mesh()) {
    const auto [leaving, landing] = PlanTransfer(source, target, cost_);
    slot = AddMove(Reshard(slot, leaving, reason),
                   {.kind = StepKind::kTransfer,
                    .target = target.WithLayout(landing),
                    .reason = reason});
  }
  return Reshard(slot, target.layout(), reason);
}

int ProgramBuilder::Accumulate(int slot) {
  return AddMove(slot, {.kind = StepKind::kAccumulate,
                        .target = program_.slots[slot].spec,
                        .reason = "each micro-batch has a term of it",
                        .is_once = true});
}

int ProgramBuilder::MoveWithin(int slot, int tensor, const Layout& layout,
                               int ids, const FactorNames& names) {
  const Site& site = program_.sites.back();
  const std::string reason = InnerReason(site, tensor, names);
  const Dispatch dispatch(*site.space, site.strategy);
  if (!dispatch.Moves(tensor)) return Reshard(slot, layout, reason);
  return AddMove(slot, {.kind = StepKind::kDispatch,
                        .target = program_.slots[slot].spec.WithLayout(layout),
                        .axes = dispatch.axes(),
                        .reason = reason,
                        .reads = {ids},
                        .site = static_cast<int>(program_.sites.size()) - 1});
}

TensorIds ProgramBuilder::Call(Site call,
                               absl::Span<const std::string> result_names,
                               const std::vector<bool>& live,
                               const FactorNames& factor_names) {
  const auto is_live = [&](int id) { return live.empty() || live[id]; };
  Site& site = program_.sites.emplace_back(std::move(call));
  const StrategySpace& space = *site.space;
  const Declaration& declaration = space.declaration();
  std::vector<int> slot_of(declaration.tensors.size(), kAbsent);
  const int ids = declaration.routing.ids;
  const auto move = [&](int id, const Layout& layout) {
    if (layout == program_.slots[slot_of[id]].spec.layout()) return;
    slot_of[id] =
        MoveWithin(slot_of[id], id, layout,
                   ids == kAbsent ? kAbsent : slot_of[ids], factor_names);
  };
  for (size_t i = 0; i < site.inputs.size(); ++i) {
    int& slot = site.inputs[i];
    if (slot == kAbsent) continue;
    const int id = declaration.inputs[i];
    if (!is_live(id)) continue;
    const Layout needed = space.Used(site.strategy, id);
    if (needed != program_.slots[slot].spec.layout()) {
      slot = Reshard(slot, needed, InputReason(site, id, program_.slots[slot]));
    }
    slot_of[id] = slot;
  }
  // Rows can go only once every rank has the ids.
  const auto fetch = [&](int id) {
    if (space.fetches() && id != kAbsent && slot_of[id] != kAbsent)
      move(id, space.Read(site.strategy, id));
  };
  fetch(ids);
  absl::c_for_each(declaration.inputs, fetch);
  for (int s = 0; s < std::ssize(declaration.stages); ++s) {
    const Stage* running = space.Running(site.strategy, s);
    if (running == nullptr || !is_live(running->output)) continue;
    const Stage& stage = *running;
    std::string name = declaration.tensors[stage.output].name;
    if (!site.name.empty()) name = absl::StrCat(site.name, ".", name);
    for (size_t i = 0; i < result_names.size(); ++i) {
      if (declaration.outputs[i] == stage.output) name = result_names[i];
    }
    const Layout made = space.Made(site.strategy, stage.output);
    const TensorSpec spec = space.SpecOf(site.strategy, stage.output, made);
    Step step{.tensor = name,
              .kernel = stage.kernel,
              .source = spec,
              .target = spec,
              .writes = AddSlot(name, spec, space.MadeAcross(stage.output)),
              .site = static_cast<int>(program_.sites.size()) - 1,
              .stage = s};
    for (int id : stage.inputs) {
      step.reads.push_back(id == kAbsent ? kAbsent : slot_of[id]);
    }
    slot_of[stage.output] = step.writes;
    program_.steps.push_back(std::move(step));
    const Layout used = space.Used(site.strategy, stage.output);
    if (space.MadeAcross(stage.output) != space.UsedAcross(stage.output)) {
      if (made.HasWindows()) move(stage.output, used);
      slot_of[stage.output] = Accumulate(slot_of[stage.output]);
    }
    move(stage.output, used);
  }
  TensorIds results;
  for (int id : declaration.outputs) {
    results.push_back(id == kAbsent ? kAbsent : slot_of[id]);
  }
  return results;
}

}  // namespace shardwise
