#include "shardwise/exec/calls.h"

namespace shardwise {

Region RegionOf(const Program& program, int slot, int rank, int turn) {
  if (!program.slots[slot].across.varies())
    return program.slots[slot].spec.LocalRanges(rank);
  return program.Unrolled(slot).LocalRanges(
      rank * program.pipeline.microbatches + turn);
}

KernelCall CallFor(const Program& program, const Step& step) {
  const Site& site = program.sites[step.site];
  const Declaration& declaration = site.space->whole().declaration();
  const Stage& stage = *site.space->Running(site.strategy, step.stage);
  return {.op = site.space->call().op->name,
          .attrs = &site.space->call().attrs,
          .declaration = &declaration,
          .stage = &stage,
          .factors = Box(declaration.factors.size()),
          .inputs = std::vector<Operand>(stage.inputs.size())};
}

void Aim(const Program& program, const Step& step, int rank, int turn,
         KernelCall& call) {
  const auto describe = [&](int slot, int id, Operand& operand) {
    Region region = RegionOf(program, slot, rank, turn);
    operand.tensor = &call.declaration->tensors[id];
    operand.shape = ShapeOf(region);
    operand.offsets.clear();
    for (const Indices& held : region)
      operand.offsets.push_back(held.range().start);
    operand.scattered = IsBox(region) ? Region() : std::move(region);
  };
  describe(step.writes, call.stage->output, call.output);
  const Site& site = program.sites[step.site];
  const Mesh& mesh = step.target.mesh();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const int id = call.stage->inputs[i];
    if (id == kAbsent) continue;
    describe(step.reads[i], id, call.inputs[i]);
    if (call.inputs[i].tensor->per_part < 0) continue;
    const AxisList axes = site.space->PartAxes(site.strategy, id);
    call.part = ShardRange(mesh.Count(axes), axes, mesh, rank).start;
  }
  call.scattered.clear();
  for (int f = 0; f < std::ssize(call.factors); ++f) {
    Indices held = site.space->BatchIndices(
        site.space->StageIndices(site.strategy, step.stage, f, rank),
        step.stage, f, turn);
    call.factors[f] = held.range();
    if (!site.strategy.IsPlain() || !site.space->across().IsPlain())
      call.scattered.push_back(std::move(held));
  }
}

}  // namespace shardwise
