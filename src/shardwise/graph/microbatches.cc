// Cuts a flow into micro-batches. Each op takes one of its strategies for a
// mesh with a rank for each of them, so its rule says all that is needed.
#include <numeric>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/flow.h"
#include "shardwise/layout/spelling.h"

namespace shardwise {
namespace {

// Of handing wishes back to the makers of constants.
constexpr int kMostWishRounds = 8;

// What counts against a way, from the least to the worst.
constexpr int kNeedlessSplit = 1;
constexpr int kUnreadMisfit = 2;
constexpr int kEarlySum = 1 << 8;
constexpr int kNewWish = 1 << 16;
constexpr int kUnmetWish = 1 << 24;

// The inputs that micro-batches cut.
std::vector<int> Batches(const Flow& flow) {
  std::vector<bool> is_read(flow.tensors.size());
  for (const int id : flow.outputs) is_read[id] = true;
  for (const FlowNode& node : flow.nodes) {
    for (const int id : node.inputs) {
      if (id != kAbsent) is_read[id] = true;
    }
  }
  std::vector<int> ids;
  for (size_t i = 0; i < flow.given.size(); ++i) {
    const int id = flow.inputs[i];
    const Shape& shape = flow.TypeOf(id).shape();
    if (flow.given[i].role == Role::kInput && is_read[id] && !shape.empty() &&
        shape[0] > 1)
      ids.push_back(id);
  }
  return ids;
}

class Cutter {
 public:
  Cutter(Flow& flow, int count)
      : flow_(flow),
        count_(count),
        wholes_(flow.calls.size()),
        wishes_(flow.tensors.size()),
        leaves_(flow.tensors.size()),
        ways_(flow.nodes.size()),
        traits_(flow.tensors.size()) {
    for (const int id : flow.outputs) leaves_[id] = true;
  }

  absl::Status Run() {
    SW_RETURN_IF_ERROR(CutInputs());
    for (int round = 0; round < kMostWishRounds; ++round) {
      SW_RETURN_IF_ERROR(GoForward());
      SW_ASSIGN_OR_RETURN(const bool wished, HandWishesBack());
      if (!wished) break;
    }
    SW_RETURN_IF_ERROR(GoForward());
    const std::vector<FlowNode> nodes = std::exchange(flow_.nodes, {});
    for (size_t n = 0; n < nodes.size(); ++n)
      SW_RETURN_IF_ERROR(Rewrite(nodes[n], ways_[n]));
    SW_RETURN_IF_ERROR(SettleOutputs());
    for (int id = 0; id < std::ssize(flow_.tensors); ++id) {
      const TensorSpec whole = flow_.TypeOf(id);
      flow_.tensors[id].type = flow_.AddType(
          AcrossOf(id).Part(whole.shape(), count_), whole.dtype());
      SW_RETURN_IF_ERROR(CheckAnnotation(id));
    }
    flow_.pipeline.microbatches = count_;
    return absl::OkStatus();
  }

 private:
  // How the micro-batches share a call.
  struct Way {
    Strategy strategy;
    std::vector<Across> inputs;
    std::vector<Across> outputs;
  };

  // What a tensor comes from.
  struct Traits {
    bool is_learned = false;  // Some weight.
    bool is_settled = false;
    // The op that summed over the samples, for terms. For a settled tensor,
    // only if those were learned: it is then not known until all have had their
    // turn.
    std::string summer;
  };

  Across& AcrossOf(int id) { return flow_.tensors[id].across; }

  std::string Named(const FlowNode& node) const {
    return absl::StrCat(flow_.calls[node.call].space->call().op->name, " ",
                        Quoted(node.name));
  }

  absl::Status Couples(absl::string_view what, absl::string_view how) const {
    return Invalid("microbatches is ", count_, ", but ", what,
                   " couples the samples of a batch: ", how, hint_);
  }

  absl::Status CutInputs() {
    if (CommonBatch(flow_) == 0)
      return Invalid("microbatches is ", count_,
                     ", but no input has several samples along dim 0");
    for (size_t i = 0; i < flow_.given.size(); ++i) {
      const int id = flow_.inputs[i];
      traits_[id].is_learned =
          flow_.given[i].role == Role::kWeight || flow_.tensors[id].wants_grad;
    }
    const std::vector<int> batches = Batches(flow_);
    for (const int id : batches) {
      AcrossOf(id).dim = 0;
      if (flow_.TypeOf(id).shape()[0] != flow_.TypeOf(batches[0]).shape()[0]) {
        hint_ = absl::StrCat(
            ". Inputs ", Quoted(flow_.tensors[batches[0]].name), " and ",
            Quoted(flow_.tensors[id].name),
            " differ in dim 0; one that is no batch should be a buffer");
      }
      if (flow_.TypeOf(id).shape()[0] % count_ == 0) continue;
      return Invalid("microbatches is ", count_, ", which does not divide the ",
                     flow_.TypeOf(id).shape()[0], " of dim 0 of input ",
                     Quoted(flow_.tensors[id].name),
                     "; an input that is no batch should be a buffer");
    }
    return absl::OkStatus();
  }

  // As a gradient of `id` enters or leaves.
  Across Like(int id) {
    return AcrossOf(id).is_partial ? Across() : AcrossOf(id);
  }

  // -1 if it cannot take the inputs as they are.
  int Demerit(const FlowNode& node, const Way& way) {
    int demerit = 0;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] == kAbsent) continue;
      const Across has = AcrossOf(node.inputs[i]);
      const Across needs = way.inputs[i];
      if (has == needs) continue;
      if (!flow_.Reads(node, i)) {
        demerit += kUnreadMisfit;
      } else if (has.is_partial && !needs.varies()) {
        demerit += kEarlySum;
      } else if (!has.varies() && !needs.is_partial) {
        demerit += kNewWish;
      } else {
        return -1;
      }
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const int id = node.outputs[i];
      if (id != kAbsent && wishes_[id].varies() &&
          wishes_[id] != way.outputs[i])
        return std::max(demerit, kUnmetWish);
    }
    return demerit;
  }

  absl::StatusOr<const Way*> Choose(const FlowNode& node) {
    std::vector<Across> key;
    for (const int id : node.inputs)
      key.push_back(id == kAbsent ? Across() : AcrossOf(id));
    for (const int id : node.outputs)
      key.push_back(id == kAbsent ? Across() : wishes_[id]);
    std::unique_ptr<Way>& best = known_[{node.call, key}];
    if (best != nullptr) return best.get();
    if (wholes_[node.call] == nullptr) {
      wholes_[node.call] = std::make_shared<const StrategySpace>(
          flow_.calls[node.call].space->On(*Mesh::Create({count_})));
    }
    const StrategySpace& space = *wholes_[node.call];
    const Declaration& declaration = space.declaration();
    Offers offers;
    for (size_t i = 0; i < key.size(); ++i) {
      if (key[i].dim < 0) continue;
      const int id = i < node.inputs.size()
                         ? declaration.inputs[i]
                         : declaration.outputs[i - node.inputs.size()];
      space.AddOffers(
          id,
          key[i].Over(Layout::Replicated(declaration.tensors[id].dims.size()),
                      0),
          offers);
    }
    SW_ASSIGN_OR_RETURN(const std::vector<Strategy> all,
                        space.List({}, offers));
    int least = 0;
    for (const Strategy& strategy : all) {
      const Choice& choice = space.ChoiceOf(strategy, 0);
      if (!space.TakesTurns(strategy) ||
          MayMeetInfinity(declaration, choice, TensorSet()))
        continue;
      const auto across = [&](const TensorIds& ids) {
        std::vector<Across> found;
        for (const int id : ids)
          found.push_back(id == kAbsent ? Across()
                                        : Across::Of(space.Used(strategy, id)));
        return found;
      };
      Way way{strategy, across(declaration.inputs),
              across(declaration.outputs)};
      int demerit = Demerit(node, way);
      if (demerit < 0) continue;
      demerit += choice.replicates() ? 0 : kNeedlessSplit;
      if (best != nullptr && demerit >= least) continue;
      least = demerit;
      best = std::make_unique<Way>(std::move(way));
    }
    if (best != nullptr) return best.get();
    return Couples(Named(node), "its rule has no way to take them apart");
  }

  // Whether a copy takes the sum of its source's terms.
  bool Sums(const FlowNode& copy) const {
    return leaves_[copy.outputs[0]] || flow_.Crosses(copy);
  }

  absl::Status GoForward() {
    for (size_t n = 0; n < flow_.nodes.size(); ++n) {
      const FlowNode& node = flow_.nodes[n];
      if (node.is_backward && (n == 0 || !flow_.nodes[n - 1].is_backward)) {
        for (size_t i = flow_.given.size(); i < flow_.inputs.size(); ++i)
          AcrossOf(flow_.inputs[i]) = Like(flow_.tensors[flow_.inputs[i]].like);
      }
      if (node.call == kAbsent) {
        AcrossOf(node.outputs[0]) =
            Sums(node) ? Like(node.inputs[0]) : AcrossOf(node.inputs[0]);
        continue;
      }
      SW_ASSIGN_OR_RETURN(ways_[n], Choose(node));
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] != kAbsent)
          AcrossOf(node.outputs[i]) = ways_[n]->outputs[i];
      }
    }
    return absl::OkStatus();
  }

  // What is broadcast to the batch's size should be made a part at a time.
  absl::StatusOr<bool> HandWishesBack() {
    bool wished = false;
    const auto wish = [&](int id, Across across) {
      if (across.dim < 0 || AcrossOf(id).varies() || wishes_[id].varies())
        return;
      wishes_[id] = across;
      wished = true;
    };
    for (const int id : flow_.outputs) {
      if (flow_.tensors[id].like != kAbsent)
        wish(id, Like(flow_.tensors[id].like));
    }
    for (size_t n = flow_.nodes.size(); n-- > 0;) {
      const FlowNode& node = flow_.nodes[n];
      if (node.call == kAbsent) {
        wish(node.inputs[0], wishes_[node.outputs[0]]);
        continue;
      }
      SW_ASSIGN_OR_RETURN(const Way* way, Choose(node));
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (flow_.Reads(node, i)) wish(node.inputs[i], way->inputs[i]);
      }
    }
    return wished;
  }

  static Traits Summed(Traits terms) {
    terms.is_settled = true;
    if (!terms.is_learned) terms.summer.clear();
    return terms;
  }

  // `id`, or if it has terms, their sum.
  int SumOf(int id, bool is_backward) {
    if (!AcrossOf(id).is_partial) return id;
    const auto [sum, added] = sums_.try_emplace(id, flow_.tensors.size());
    if (!added) return sum->second;
    flow_.stage = flow_.tensors[id].stage;
    FlowTensor& copy = flow_.tensors[flow_.AddCopy(id, flow_.tensors[id].name)];
    copy.is_settled = true;
    copy.keeps_terms = flow_.tensors[id].keeps_terms;
    flow_.nodes.back().is_backward = is_backward;
    traits_.push_back(Summed(traits_[id]));
    return sum->second;
  }

  // Follows traits through the stages of a call. They go by declared tensor.
  absl::StatusOr<std::vector<Traits>> Trace(const FlowNode& node,
                                            const Way& way) const {
    const Flow::Call& call = flow_.calls[node.call];
    const Declaration& declaration = call.space->declaration();
    const Choice& choice = wholes_[node.call]->ChoiceOf(way.strategy, 0);
    std::vector<Traits> all(declaration.tensors.size());
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (flow_.Reads(node, i))
        all[declaration.inputs[i]] = traits_[node.inputs[i]];
    }
    for (const Stage& stage : declaration.stages) {
      if (!call.IsLive(stage.output)) continue;
      const auto [made, used] = choice.tensors[stage.output];
      Traits& own = all[stage.output];
      bool varies = made != AxisState::Replicated();
      for (const int id : stage.inputs) {
        if (id == kAbsent) continue;
        varies |= choice.tensors[id].used != AxisState::Replicated();
        own.is_learned |= all[id].is_learned;
        own.is_settled |= all[id].is_settled;
        if (own.summer.empty()) own.summer = all[id].summer;
      }
      for (const int id : stage.inputs) {
        if (id == kAbsent || !varies || !all[id].is_settled ||
            all[id].summer.empty())
          continue;
        return Couples(
            all[id].summer,
            absl::StrCat(Quoted(node.name), " needs its sum over all of them"));
      }
      own.is_settled &= !varies;
      if (!made.is_partial()) continue;
      if (own.summer.empty()) own.summer = Named(node);
      if (!used.is_partial()) own = Summed(own);
    }
    return all;
  }

  absl::Status RewriteCall(FlowNode& node, const Way& way) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      int& id = node.inputs[i];
      if (!flow_.Reads(node, i)) continue;
      if (!way.inputs[i].varies()) id = SumOf(id, node.is_backward);
      if (AcrossOf(id) == way.inputs[i]) continue;
      return Couples(Named(node),
                     absl::StrCat("it tells them apart by ",
                                  Quoted(flow_.tensors[id].name),
                                  ", which micro-batches do not cut"));
    }
    SW_ASSIGN_OR_RETURN(const std::vector<Traits> traits, Trace(node, way));
    Flow::Call call = flow_.calls[node.call];
    for (const Traits& one : traits) call.settled.push_back(one.is_settled);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kAbsent)
        traits_[node.outputs[i]] = traits[call.space->declaration().outputs[i]];
    }
    const auto [entry, added] =
        calls_.try_emplace({&way, call.settled}, flow_.calls.size());
    if (added && !call.space->ChoiceOf(way.strategy, 0).replicates()) {
      SW_ASSIGN_OR_RETURN(
          StrategySpace portion,
          StrategySpace::Portion(wholes_[node.call], way.strategy, flow_.mesh));
      call.space = std::make_shared<const StrategySpace>(std::move(portion));
    }
    if (added) flow_.calls.push_back(std::move(call));
    node.call = entry->second;
    if (absl::c_any_of(traits, std::mem_fn(&Traits::is_settled)))
      node.segment = kAbsent;
    return absl::OkStatus();
  }

  absl::Status Rewrite(FlowNode node, const Way* way) {
    if (node.call != kAbsent) {
      SW_RETURN_IF_ERROR(RewriteCall(node, *way));
    } else {
      int& source = node.inputs[0];
      if (flow_.Crosses(node)) source = SumOf(source, node.is_backward);
      traits_[node.outputs[0]] = AcrossOf(source) == AcrossOf(node.outputs[0])
                                     ? traits_[source]
                                     : Summed(traits_[source]);
    }
    if (node.call == kAbsent && traits_[node.outputs[0]].is_settled)
      node.segment = kAbsent;
    flow_.nodes.push_back(node);
    for (const int id : node.outputs) {
      if (id == kAbsent) continue;
      flow_.tensors[id].is_settled = traits_[id].is_settled;
      if (leaves_[id]) SumOf(id, node.is_backward);
    }
    return absl::OkStatus();
  }

  absl::Status SettleOutputs() {
    for (int& id : flow_.outputs) {
      const int like = flow_.tensors[id].like;
      if (like != kAbsent && AcrossOf(id) != Like(like))
        return Couples(Quoted(flow_.tensors[id].name),
                       "no micro-batch has its own part of it");
      if (!AcrossOf(id).is_partial) continue;
      const int terms = std::exchange(id, sums_.at(id));
      flow_.tensors[id].annotation.swap(flow_.tensors[terms].annotation);
      for (FlowTensor& tensor : flow_.tensors) {
        if (tensor.like == terms) tensor.like = id;
      }
    }
    return absl::OkStatus();
  }

  // It is for each micro-batch.
  absl::Status CheckAnnotation(int id) const {
    const FlowTensor& tensor = flow_.tensors[id];
    if (!tensor.annotation) return absl::OkStatus();
    const std::string context =
        absl::StrCat("the annotation of ", Quoted(tensor.name), ", on one of ",
                     count_, " micro-batches");
    if (tensor.across.is_partial && tensor.annotation->reduce != Reduce::kSum)
      return Invalid(context, ": their terms are added up, so only a sum fits");
    return WithContext(CheckBlocks(flow_.TypeOf(id).shape(), *tensor.annotation,
                                   flow_.pipeline.stages.empty()
                                       ? flow_.mesh
                                       : flow_.pipeline.stages[tensor.stage]),
                       context);
  }

  Flow& flow_;
  std::string hint_;
  const int count_;
  std::vector<std::shared_ptr<const StrategySpace>> wholes_;  // By call.
  // By tensor: how some reader needs it cut, and whether it is an output.
  std::vector<Across> wishes_;
  std::vector<bool> leaves_;
  std::vector<const Way*> ways_;  // By node.
  std::vector<Traits> traits_;
  absl::flat_hash_map<std::pair<int, std::vector<Across>>, std::unique_ptr<Way>>
      known_;
  absl::flat_hash_map<int, int> sums_;
  absl::flat_hash_map<std::pair<const Way*, std::vector<bool>>, int> calls_;
};

}  // namespace

int64_t CommonBatch(const Flow& flow) {
  int64_t batch = 0;
  for (const int id : Batches(flow))
    batch = std::gcd(batch, flow.TypeOf(id).shape()[0]);
  return batch;
}

absl::Status CutIntoMicrobatches(Flow& flow, int count) {
  SW_RETURN_IF_ERROR(CheckPipeline({.microbatches = count}));
  if (count == 1) return absl::OkStatus();
  const auto is_full = [](const Mesh& mesh) {
    return mesh.num_axes() == kMaxMeshAxes;
  };
  if (is_full(flow.mesh) || absl::c_any_of(flow.pipeline.stages, is_full))
    return TooLarge("with micro-batches a mesh has up to ", kMaxMeshAxes - 1,
                    " axes; merge two");
  return Cutter(flow, count).Run();
}

}  // namespace shardwise
