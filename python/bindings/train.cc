// What _parallelize needs to know of a plan, for one rank.
#include "absl/strings/match.h"
#include "python/bindings/arrays.h"
#include "python/bindings/convert.h"
#include "python/bindings/device.h"
#include "shardwise/exec/calls.h"
#include "shardwise/graph/flow.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/train/likeness.h"
#include "shardwise/train/passage.h"
#include "shardwise/train/rank.h"

namespace shardwise::python {
namespace {

struct RankAgenda {
  const Program& program() const { return plan.source().program(); }
  const Step& Lead(int unit) const {
    return program().steps[agenda.units.at(unit).steps[0]];
  }

  Plan plan;
  int rank;
  Agenda agenda;
};

py::list FromCopies(const std::vector<StridedCopy>& copies) {
  py::list all;
  for (const auto& [shape, offsets, strides] : copies)
    all.append(py::make_tuple(TupleOf(shape), offsets[0], TupleOf(strides[0]),
                              offsets[1], TupleOf(strides[1])));
  return all;
}

// The arguments of _parallelize.moves.Passage.
py::tuple FromPassage(const RankAgenda& self, int unit) {
  const Step& step = self.Lead(unit);
  const Passage passage = PassageOf(step, self.rank);
  return py::make_tuple(
      std::string(passage.collective ? Name(*passage.collective) : ""),
      TupleOf(passage.axes.ToVector()), passage.sent, passage.received,
      FromCopies(passage.packed), FromCopies(passage.unpacked),
      FromCopies(passage.kept), passage.terms,
      FromArray(
          Unwrap(Array::FromDoubles(step.target.dtype(), {1}, {passage.fill}))),
      std::string(Name(step.source.layout().reduce)));
}

// The arguments of _parallelize.routine.Unit.
py::list FromUnits(const RankAgenda& self) {
  const Program& program = self.program();
  const absl::flat_hash_set<int64_t> like = SeedsOfLikeShards(program);
  const auto shards = [&](const std::vector<int>& slots) {
    py::list all;
    for (const int slot : slots) {
      const TensorSpec& spec = program.slots[slot].spec;
      all.append(py::make_tuple(std::string(Name(spec.dtype())),
                                NumElements(spec.LocalShape(self.rank))));
    }
    return all;
  };
  py::list units;
  for (const Unit& unit : self.agenda.units) {
    const Step& lead = program.steps[unit.steps[0]];
    const OpCall* call =
        lead.site < 0 ? nullptr : &program.sites[lead.site].space->call();
    const bool draws = call != nullptr && call->declaration.draws;
    py::object dispatch = py::none();
    py::dict moved;
    for (const int s : unit.steps) {
      const Step& step = program.steps[s];
      if (step.kind != StepKind::kDispatch) continue;
      const auto place = [](const std::vector<int>& slots, int slot) {
        return static_cast<int>(absl::c_find(slots, slot) - slots.begin());
      };
      moved[py::int_(step.sends_rows() ? place(unit.reads, step.reads[0])
                                       : ~place(unit.writes, step.writes))] =
          step.target.LocalShape(self.rank)[1];
      dispatch = py::make_tuple(
          TupleOf(step.axes.ToVector()), place(unit.reads, step.reads[1]),
          moved, lead.source.LocalShape(self.rank)[0],
          program.slots[step.reads[1]].spec.LocalShape(self.rank)[1]);
    }
    units.append(py::make_tuple(
        std::string(Name(lead.kind)), call != nullptr ? call->op->name : "",
        lead.source, lead.target, shards(unit.reads), shards(unit.writes),
        draws, draws && like.contains(GetAttr<int64_t>(call->attrs, kSeed)),
        dispatch));
  }
  return units;
}

// For each of those slots and each micro-batch in which it differs: its value,
// and the ranges that the rank holds.
py::list FromEnds(const RankAgenda& self, const std::vector<int>& slots) {
  const Program& program = self.program();
  py::list all;
  for (const int slot : slots) {
    py::list turns;
    const int count =
        program.slots[slot].across.varies() ? program.pipeline.microbatches : 1;
    for (int turn = 0; turn < count; ++turn) {
      py::list dims;
      for (const Indices& held : RegionOf(program, slot, self.rank, turn))
        dims.append(FromIndices(held));
      turns.append(py::make_tuple(ValueOf(program, slot, turn), dims));
    }
    all.append(turns);
  }
  return all;
}

}  // namespace

void BindTrain(py::module_& module) {
  module.def("find_difference", &FindDifference);
  module.def("with_outputs_in",
             [](const Plan& plan,
                const std::vector<std::optional<TensorSpec>>& targets) {
               return WithOutputsIn(plan,
                                    Specs(targets.begin(), targets.end()));
             });
  module.def("roles", [](const Plan& plan) {
    py::dict roles;
    for (const GraphFact& fact : plan.source().program().facts) {
      if (fact.role && !absl::EndsWith(fact.tensor, kGradSuffix))
        roles[py::str(fact.tensor)] =
            py::make_tuple(std::string(Name(*fact.role)), fact.wants_grad);
    }
    return roles;
  });
  py::class_<RankAgenda>(module, "Agenda")
      .def(py::init([](const Plan& plan, int rank,
                       const std::vector<bool>& wanted,
                       const std::vector<std::string>& fused) {
        return RankAgenda{
            plan, rank,
            Unwrap(Agenda::Create(plan, wanted, {fused.begin(), fused.end()}))};
      }))
      .def("units", &FromUnits)
      .def("tasks",
           [](const RankAgenda& self) {
             constexpr std::array kKinds = {"run", "finish", "add", "emit"};
             py::list tasks;
             for (const auto& [kind, unit, turn, is_backward, reads, writes,
                               frees] : self.agenda.tasks)
               tasks.append(py::make_tuple(kKinds[kind], unit, turn,
                                           is_backward, reads, writes, frees));
             return tasks;
           })
      .def("inputs",
           [](const RankAgenda& self) {
             return FromEnds(self, self.program().inputs);
           })
      .def("outputs",
           [](const RankAgenda& self) {
             return FromEnds(self, self.program().outputs);
           })
      .def("passage", &FromPassage)
      .def("signature",
           [](const RankAgenda& self, int unit, int turn) {
             return py::bytes(
                 SignatureOf(self.program(), self.agenda.units.at(unit), turn));
           })
      .def("routes",
           [](const RankAgenda& self, int unit, py::handle ids) {
             const auto [sent, served] =
                 RoutesOf(self.program(), self.Lead(unit), self.rank,
                          ToArray(ids, "ids"));
             return py::make_tuple(sent, served);
           })
      .def("launch", [](const RankAgenda& self, int unit, int turn,
                        Device& device, const py::list& shards, int64_t draw) {
        Buffers reads;
        for (const py::handle shard : shards) reads.push_back(BufferOf(shard));
        py::list writes;
        for (const BufferPtr& buffer :
             Unwrap(LaunchUnit(self.program(), self.agenda.units.at(unit),
                               self.rank, turn, device, reads, draw)))
          writes.append(ShardOf(buffer));
        return writes;
      });
}

}  // namespace shardwise::python
