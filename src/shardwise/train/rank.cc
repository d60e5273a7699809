#include "shardwise/train/rank.h"

#include "absl/container/flat_hash_map.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/calls.h"

namespace shardwise {

namespace {

// For a kernel that only the host has, as that of a user's op.
absl::StatusOr<BufferPtr> LaunchOnHost(KernelCall call, Device& device) {
  const std::shared_ptr<Device> host = HostBackend().device;
  for (Operand& input : call.inputs) {
    if (!input.present()) continue;
    SW_ASSIGN_OR_RETURN(const Array array, device.Download(input.buffer));
    SW_ASSIGN_OR_RETURN(input.buffer, host->Upload(0, array));
  }
  BufferPtr& made = call.output.buffer;
  SW_ASSIGN_OR_RETURN(made, host->Allocate(0, made->dtype(), made->size()));
  SW_RETURN_IF_ERROR(host->Launch(call));
  SW_ASSIGN_OR_RETURN(const Array result, host->Download(made));
  return device.Upload(0, result);
}

}  // namespace

absl::StatusOr<Buffers> LaunchUnit(const Program& program, const Unit& unit,
                                   int rank, int turn, Device& device,
                                   const Buffers& reads, int64_t draw) {
  absl::flat_hash_map<int, BufferPtr> buffers;
  for (size_t i = 0; i < reads.size(); ++i) buffers[unit.reads[i]] = reads[i];
  const OpCall& op =
      program.sites[program.steps[unit.steps[0]].site].space->call();
  Attrs attrs = op.attrs;
  if (op.declaration.draws) {
    SetAttr(attrs, kSeed,
            static_cast<int64_t>(
                static_cast<uint64_t>(GetAttr<int64_t>(attrs, kSeed)) +
                static_cast<uint64_t>(draw) * 0x9E3779B97F4A7C15));
  }
  std::vector<KernelCall> calls;
  for (const int s : unit.steps) {
    const Step& step = program.steps[s];
    if (step.kind == StepKind::kDispatch) {
      buffers[step.writes] = BufferPtr(buffers[step.reads[0]]);
      continue;
    }
    KernelCall& call = calls.emplace_back(CallFor(program, step));
    call.attrs = &attrs;
    Aim(program, step, rank, turn, call);
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (step.reads[i] != kAbsent)
        call.inputs[i].buffer = buffers[step.reads[i]];
    }
    SW_ASSIGN_OR_RETURN(call.output.buffer,
                        device.Allocate(0, step.target.dtype(),
                                        NumElements(call.output.shape)));
    if (call.output.buffer->size() > 0 &&
        !device.Supports(step.kernel, DType::kFloat32)) {
      SW_ASSIGN_OR_RETURN(BufferPtr made, LaunchOnHost(call, device));
      return Buffers{std::move(made)};
    }
    buffers[step.writes] = call.output.buffer;
  }
  SW_ASSIGN_OR_RETURN(const bool is_fused, device.Fuses(op.op->name)
                                               ? device.LaunchFused(calls)
                                               : false);
  for (const KernelCall& call : calls) {
    if (!is_fused && call.output.buffer->size() > 0)
      SW_RETURN_IF_ERROR(device.Launch(call));
  }
  Buffers writes;
  for (const int slot : unit.writes) writes.push_back(buffers[slot]);
  return writes;
}

std::string SignatureOf(const Program& program, const Unit& unit, int turn) {
  const Site& site = program.sites[program.steps[unit.steps[0]].site];
  const StrategySpace& space = *site.space;
  std::string text = absl::StrCat(space.call().op->name, " ",
                                  space.Id(site.strategy), " ", turn);
  if (space.is_portion())
    absl::StrAppend(&text, " ", space.whole().Id(space.across()));
  for (const auto& [name, value] : space.call().attrs) {
    const auto* words = std::get_if<std::string>(&value);
    absl::StrAppend(&text, " ", words != nullptr ? *words : AttrText(value));
  }
  for (const TensorDecl& tensor : space.declaration().tensors)
    absl::StrAppend(&text, " ", tensor.name, Name(tensor.dtype),
                    ShapeText(tensor.shape()));
  const auto place = [](const std::vector<int>& slots, int slot) {
    return absl::c_find(slots, slot) - slots.begin();
  };
  for (const int s : unit.steps) {
    const Step& step = program.steps[s];
    absl::StrAppend(&text, " ", step.stage, ">",
                    place(unit.writes, step.writes));
    for (const int slot : step.reads)
      absl::StrAppend(&text, ",", place(unit.reads, slot));
  }
  return text;
}

absl::flat_hash_set<int64_t> SeedsOfLikeShards(const Program& program) {
  absl::flat_hash_map<int64_t, std::pair<Layout, Across>> first;
  absl::flat_hash_set<int64_t> unlike;
  for (const Step& step : program.steps) {
    if (step.kind != StepKind::kKernel) continue;
    const StrategySpace& space = *program.sites[step.site].space;
    if (!space.declaration().draws) continue;
    const auto seed = GetAttr<int64_t>(space.call().attrs, kSeed);
    const bool reads = !step.reads.empty() && step.reads[0] != kAbsent;
    const Slot& read = program.slots[reads ? step.reads[0] : step.writes];
    std::pair shards(read.spec.layout().Only(read.spec.layout().split_axes()),
                     read.across);
    shards.second.is_partial = false;
    const int made = space.declaration().stages[step.stage].output;
    if (first.try_emplace(seed, shards).first->second != shards ||
        space.declaration().tensors[made].per_part >= 0)
      unlike.insert(seed);
  }
  absl::flat_hash_set<int64_t> like;
  for (const auto& [seed, shards] : first) {
    if (!unlike.contains(seed)) like.insert(seed);
  }
  return like;
}

Routes RoutesOf(const Program& program, const Step& step, int rank,
                const Array& ids) {
  const Indices own =
      (step.sends_rows() ? step.source : step.target).LocalRanges(rank)[0];
  const Indices all = program.slots[step.reads[1]].spec.LocalRanges(rank)[0];
  const std::vector<double> values = ids.ToDoubles();
  Routes routes;
  for (const int member : program.mesh.Group(rank, step.axes)) {
    for (int64_t& row : routes.sent.emplace_back(
             RowsServed(program, step, values, rank, member)))
      row = own.Below(row);
    for (int64_t& row : routes.served.emplace_back(
             RowsServed(program, step, values, member, rank)))
      row = all.Below(row);
  }
  return routes;
}

}  // namespace shardwise
