#include "shardwise/verify/resizer.h"

#include <deque>
#include <map>
#include <numeric>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/layout/spelling.h"
#include "shardwise/verify/oracle.h"
#include "shardwise/verify/size_equations.h"

namespace shardwise {
namespace {

// Shorter dims would leave a wrong index too little room to show.
constexpr int64_t kLeastSize = 8;
// Of one extent, before it is taken to be fixed by an attribute.
constexpr int kMaxRefusals = 16;

// What holds for the dims and factors that must have one size.
struct Extent {
  int64_t least = 0;
  std::vector<DistAttr> cuts;  // Each of one dim.
  // It lies outside an interleaved factor, whose blocks count what a rank
  // holds.
  std::vector<std::pair<AxisList, Mesh>> counted;
  std::vector<int> sites;
  std::vector<int> sectioned;  // The extents of which it is a section.
  bool has_sections = false;
  bool follows = false;  // From others alone.
};

// The extents of a dim's blocks, by their given sizes.
using Pieces = absl::flat_hash_map<int64_t, int>;

// The extents of one call.
struct Call {
  int first_factor = 0;
  std::vector<int> first_dims;  // By declared tensor, as is the next.
  std::vector<int> slots;
  Pieces pieces;
  absl::flat_hash_map<int, int> starts;  // Of windows, by their dims' extents.
  std::vector<int> computed_inputs;
};

template <typename T>
void AddOnce(std::vector<T>& items, const T& item) {
  if (!absl::c_linear_search(items, item)) items.push_back(item);
}

class Resizer {
 public:
  Resizer(const Program& program, const Pipeline& smaller)
      : program_(program),
        smaller_(smaller),
        turns_(*Mesh::Create({smaller.microbatches})) {
    for (const Mesh& mesh : program.Stages()) {
      const Mesh& now = smaller.stages[meshes_.size()];
      meshes_.emplace(mesh, now);
      most_devices_ = std::max(most_devices_, now.num_devices());
    }
    AddExtents();
    FindSlots();
    JoinExtents();
    TieOwnDims();
    TieSections();
    DescribeExtents();
  }

  absl::StatusOr<Program> Run() {
    for (int id = 0; id < sizes_.count(); ++id) {
      SW_RETURN_IF_ERROR(CheckInterrupt());
      if (sizes_.Root(id) == id && !extents_[id].follows) Lessen(id);
    }
    Program resized{.mesh = Now(program_.mesh),
                    .pipeline = smaller_,
                    .inputs = program_.inputs,
                    .outputs = program_.outputs,
                    .facts = program_.facts};
    if (smaller_.stages.size() == 1) resized.pipeline.stages.clear();
    for (int slot = 0; slot < std::ssize(program_.slots); ++slot) {
      const auto& [tensor, given, across] = program_.slots[slot];
      resized.slots.push_back({tensor, SpecOf(slot), across});
      for (int d = 0; d < given.num_dims(); ++d) {
        if (KeepsItsCuts(sizes_.Root(first_dim_[slot] + d))) continue;
        return Invalid("no size of dim ", d, " of ", Printable(tensor),
                       " is split on mesh ", Now(given.mesh()).ToString(),
                       " as it was");
      }
    }
    for (int site = 0; site < std::ssize(program_.sites); ++site) {
      SW_ASSIGN_OR_RETURN(resized.sites.emplace_back(), Redeclare(site));
    }
    SetWindows(resized);
    return resized;
  }

 private:
  const Declaration& DeclarationOf(int site) const {
    return program_.sites[site].space->declaration();
  }
  Extent& ExtentOf(int id) { return extents_[sizes_.Root(id)]; }

  // Calls visit(site, tensor, dim, its extent) for each dim of each call.
  template <typename Visit>
  void ForEachDeclaredDim(Visit visit) {
    for (int site = 0; site < std::ssize(calls_); ++site) {
      const auto& tensors = DeclarationOf(site).tensors;
      for (int id = 0; id < std::ssize(tensors); ++id) {
        for (int d = 0; d < std::ssize(tensors[id].dims); ++d)
          visit(site, id, d, calls_[site].first_dims[id] + d);
      }
    }
  }

  void AddExtents() {
    const auto add = [&](const Shape& shape) {
      const int first = sizes_.count();
      for (const int64_t size : shape) sizes_.Add(size);
      return first;
    };
    for (const Slot& slot : program_.slots)
      first_dim_.push_back(add(slot.spec.shape()));
    for (const Site& site : program_.sites) {
      const Declaration& declaration = site.space->declaration();
      Call& call = calls_.emplace_back(Call{sizes_.count()});
      for (const Factor& factor : declaration.factors) sizes_.Add(factor.size);
      for (int id = 0; id < std::ssize(declaration.tensors); ++id)
        call.first_dims.push_back(add(site.space->ShapeOf(site.strategy, id)));
      call.slots.resize(declaration.tensors.size(), kAbsent);
    }
  }

  // It also finds the inputs that a check does not draw, but works out.
  void FindSlots() {
    std::vector<bool> computed(program_.slots.size());
    for (const Step& step : program_.steps) {
      computed[step.writes] = absl::c_any_of(step.reads, [&](int slot) {
        return slot != kAbsent && computed[slot];
      });
      if (step.kind != StepKind::kKernel) continue;
      const Stage& stage = DeclarationOf(step.site).stages[step.stage];
      calls_[step.site].slots[stage.output] = step.writes;
      if (!PassesValuesOn(stage)) computed[step.writes] = true;
    }
    for (int site = 0; site < std::ssize(calls_); ++site) {
      const TensorIds& inputs = program_.sites[site].inputs;
      for (int i = 0; i < std::ssize(inputs); ++i) {
        if (inputs[i] == kAbsent) continue;
        calls_[site].slots[DeclarationOf(site).inputs[i]] = inputs[i];
        if (computed[inputs[i]] &&
            !IsFloat(program_.slots[inputs[i]].spec.dtype()))
          calls_[site].computed_inputs.push_back(i);
      }
    }
  }

  bool IsSummary(int site, int tensor, int d) const {
    const TensorDecl& declared = DeclarationOf(site).tensors[tensor];
    return declared.per_part >= 0 &&
           declared.dims[d].label() == declared.per_part;
  }

  bool IsOneFactor(int site, const Dim& dim) const {
    return dim.num_factors == 1 && !dim.blocks.is_window() &&
           DeclarationOf(site).factors[dim.label()].size == dim.size;
  }

  void JoinExtents() {
    for (const Step& step : program_.steps) {
      if (step.kind == StepKind::kKernel) continue;
      for (int d = 0; d < step.source.num_dims(); ++d)
        sizes_.Join(first_dim_[step.reads[0]] + d, first_dim_[step.writes] + d);
    }
    ForEachDeclaredDim([&](int site, int tensor, int d, int id) {
      const Dim& dim = DeclarationOf(site).tensors[tensor].dims[d];
      if (const int slot = calls_[site].slots[tensor];
          slot != kAbsent &&
          sizes_.given(id) == sizes_.given(first_dim_[slot] + d))
        sizes_.Join(id, first_dim_[slot] + d);
      if (!IsSummary(site, tensor, d) && IsOneFactor(site, dim))
        sizes_.Join(calls_[site].first_factor + dim.label(), id);
    });
  }

  // Those of the extent `id` in `blocks`, which add up to it. Equal ones stay
  // so.
  const Pieces& PiecesOf(int id, Blocks blocks) {
    auto& known = pieces_[blocks.bits()];
    for (const auto& [whole, pieces] : known) {
      if (sizes_.Root(whole) == sizes_.Root(id)) return pieces;
    }
    std::vector<int64_t> sizes = {sizes_.given(id) / blocks.factor()};
    if (blocks.kind() == Blocks::kSections) sizes = blocks.numbers();
    Pieces pieces;
    SizeEquations::Equation sum{id, {}, 0, /*is_sum=*/true};
    for (const int64_t size : sizes) {
      if (pieces.contains(size)) continue;
      sum.parts.emplace_back(pieces[size] = sizes_.Add(size),
                             absl::c_count(sizes, size) * blocks.factor());
    }
    sizes_.Require(std::move(sum));
    return known.emplace_back(id, std::move(pieces)).second;
  }

  // A dim that an op cuts or joins is the sum of its pieces. One under a window
  // is that and what lies before and after it.
  void TieOwnDims() {
    ForEachDeclaredDim([&](int site, int tensor, int d, int id) {
      const Dim& dim = DeclarationOf(site).tensors[tensor].dims[d];
      Call& call = calls_[site];
      if (!dim.own || dim.blocks.is_plain()) return;
      if (!dim.blocks.is_window()) {
        for (const auto& [size, piece] : PiecesOf(id, dim.blocks))
          sizes_.Join(call.pieces.try_emplace(size, piece).first->second,
                      piece);
        return;
      }
      const Window window = dim.blocks.window();
      if (window.step < 0) return;
      SizeEquations::Equation sum{
          id,
          {{call.first_factor + dim.label(), window.step}},
          dim.size - window.size * window.step,
          /*is_sum=*/true};
      const auto loosen = [&](int64_t gap) {
        if (gap <= kLeastSize || !program_.sites[site].space->call().op->resize)
          return false;
        sum.parts.emplace_back(sizes_.Add(gap), 1);
        sum.rest -= gap;
        return true;
      };
      const int64_t after = sum.rest - window.start;
      if (loosen(window.start)) call.starts[id] = sum.parts.back().first;
      loosen(after);
      sizes_.Require(std::move(sum));
    });
    ForEachDeclaredDim([&](int site, int tensor, int d, int id) {
      const Dim& dim = DeclarationOf(site).tensors[tensor].dims[d];
      const auto piece = calls_[site].pieces.find(dim.size);
      if (piece != calls_[site].pieces.end() && dim.blocks.is_plain() &&
          dim.label() == LabelOfPieces(site))
        sizes_.Join(piece->second, id);
    });
  }

  int LabelOfPieces(int site) const {
    for (const TensorDecl& tensor : DeclarationOf(site).tensors) {
      for (const Dim& dim : tensor.dims) {
        if (dim.own && !dim.blocks.is_window()) return dim.label();
      }
    }
    return kAbsent;
  }

  // `blocks` of the extent `id` on the present sizes.
  Blocks Now(int id, Blocks blocks) {
    if (blocks.kind() != Blocks::kSections) return blocks;
    const Pieces& pieces = PiecesOf(id, blocks);
    std::vector<int64_t> sizes = blocks.numbers();
    for (int64_t& size : sizes) size = sizes_[pieces.at(size)];
    return Blocks::Sections(sizes);
  }

  // For a tensor whose dims have the extents from `first` on.
  Layout Now(int first, const Layout& given) {
    Layout layout = given.WithoutWindows();
    for (const int axis : layout.blocked)
      layout.SetBlocks(axis,
                       Now(first + layout.DimOf(axis), layout.blocks[axis]));
    return layout;
  }

  Strategy StrategyNow(int site) {
    Strategy strategy = program_.sites[site].strategy;
    for (int axis = 0; axis < program_.sites[site].space->mesh().num_axes();
         ++axis) {
      const int factor =
          program_.sites[site].space->ChoiceOf(strategy, axis).factor;
      strategy.blocks[axis] =
          Now(calls_[site].first_factor + factor, strategy.blocks[axis]);
    }
    return strategy;
  }

  // Asking for all sections once gives each its extents.
  void TieSections() {
    for (int slot = 0; slot < std::ssize(program_.slots); ++slot) SpecOf(slot);
    for (int site = 0; site < std::ssize(calls_); ++site) {
      const auto& [space, strategy, name, inputs, is_recomputed] =
          program_.sites[site];
      StrategyNow(site);
      for (int id = 0; id < std::ssize(calls_[site].slots); ++id) {
        Now(calls_[site].first_dims[id], space->Made(strategy, id));
        Now(calls_[site].first_dims[id], space->Used(strategy, id));
      }
    }
  }

  void DescribeExtents() {
    extents_.resize(sizes_.count());
    for (int slot = 0; slot < std::ssize(program_.slots); ++slot) {
      const TensorSpec& spec = program_.slots[slot].spec;
      const Layout layout = spec.layout().WithoutWindows();
      for (int d = 0; d < layout.num_dims; ++d) {
        Layout along = Layout::Replicated(1);
        along.Append(0, layout.dims[d], layout);
        Extent& extent = ExtentOf(first_dim_[slot] + d);
        AddOnce(extent.cuts, DistAttr(spec.mesh(), along));
        extent.has_sections |= along.Has(Blocks::kSections);
      }
    }
    for (const auto& [blocks, known] : pieces_) {
      for (const auto& [whole, pieces] : known) {
        for (const auto& [size, id] : pieces)
          ExtentOf(id).sectioned.push_back(sizes_.Root(whole));
      }
    }
    const auto involve = [&](int id, int site) {
      std::vector<int>& sites = ExtentOf(id).sites;
      if (sites.empty() || sites.back() != site) sites.push_back(site);
    };
    for (int site = 0; site < std::ssize(calls_); ++site) {
      const auto& factors = DeclarationOf(site).factors;
      for (int f = 0; f < std::ssize(factors); ++f) {
        Extent& extent = ExtentOf(calls_[site].first_factor + f);
        extent.least =
            std::clamp(factors[f].least, extent.least, factors[f].size);
        involve(calls_[site].first_factor + f, site);
      }
      for (const auto& [dim, start] : calls_[site].starts) involve(start, site);
    }
    ForEachDeclaredDim([&](int site, int tensor, int d, int id) {
      involve(id, site);
      DescribeDim(site, tensor, d, id);
    });
  }

  void DescribeDim(int index, int tensor, int d, int id) {
    const Site& site = program_.sites[index];
    const Dim& dim = DeclarationOf(index).tensors[tensor].dims[d];
    if (IsSummary(index, tensor, d)) {
      sizes_[id] =
          dim.size * Now(site.space->mesh())
                         .Count(site.space->PartAxes(site.strategy, tensor));
      ExtentOf(id).follows = true;
      return;
    }
    if (dim.own || dim.num_factors == 0 || dim.size == 0 ||
        IsOneFactor(index, dim))
      return;
    // It runs over several factors, as in a reshape.
    SizeEquations::Equation product{id, {}, dim.size, /*is_sum=*/false};
    const bool is_plain = site.space->Used(site.strategy, tensor).IsPlain(d);
    for (const int factor : dim.factors()) {
      const int part = calls_[index].first_factor + factor;
      product.parts.emplace_back(part, 1);
      product.rest /= std::max<int64_t>(sizes_.given(part), 1);
      if (!is_plain && factor != dim.factors().back())
        AddOnce(ExtentOf(part).counted,
                {site.strategy.orders[factor], site.space->mesh()});
    }
    ExtentOf(id).follows = true;
    sizes_.Require(std::move(product));
  }

  // The mesh that takes the place of `mesh`.
  const Mesh& Now(const Mesh& mesh) const {
    const auto found = meshes_.find(mesh);
    return found != meshes_.end() ? found->second : mesh;
  }

  // Whether its blocks still fit, the same axis is the first to cut it
  // unevenly, and a rank is left without elements only if one was.
  bool KeepsItsCuts(int id) {
    const Extent& extent = extents_[id];
    const int64_t size = sizes_[id];
    const int64_t given = sizes_.given(id);
    const auto keeps = [&](const DistAttr& cut) {
      const Layout layout = Now(id, cut.layout());
      const AxisList axes = layout.dims[0];
      const Mesh& mesh = Now(cut.mesh());
      if (!CheckBlocks({size}, layout, mesh).ok() ||
          Canonical({size}, layout, mesh) != layout)
        return false;
      const Cuts now = FollowCuts(size, axes, layout.blocks, mesh);
      const Cuts was = FollowCuts(given, axes, cut.layout().blocks, cut.mesh());
      return axes.Only(now.uneven).First(1) == axes.Only(was.uneven).First(1) &&
             (!absl::c_linear_search(now.lengths, 0) ||
              absl::c_linear_search(was.lengths, 0));
    };
    const auto counts_alike = [&](const std::pair<AxisList, Mesh>& cut) {
      return ShardRange(size, cut.first, Now(cut.second), 0).size ==
             ShardRange(given, cut.first, cut.second, 0).size;
    };
    return size >= extent.least && absl::c_all_of(extent.cuts, keeps) &&
           absl::c_all_of(extent.counted, counts_alike);
  }

  bool OpsAccept(const std::vector<int>& changed) {
    absl::flat_hash_set<int> asked;
    const auto accept = [&](int id) {
      return (!extents_[id].has_sections || KeepsItsCuts(id)) &&
             absl::c_all_of(extents_[id].sites, [&](int site) {
               return !asked.insert(site).second || Redeclare(site).ok();
             });
    };
    return absl::c_all_of(changed, [&](int id) {
      return accept(id) && absl::c_all_of(extents_[id].sectioned, accept);
    });
  }

  void Lessen(int id) {
    const int64_t now = sizes_[id];
    const bool may_stay = KeepsItsCuts(id);
    const int64_t first =
        std::max<int64_t>({std::min(now, kLeastSize), extents_[id].least, 2});
    // Twice the devices, less one, is uneven and starves nobody.
    int64_t last = 4 * int64_t{most_devices_} + 256;
    int64_t blocks = 1;
    for (const DistAttr& cut : extents_[id].cuts) {
      for (const Blocks one : cut.layout().blocks)
        blocks = std::min(std::lcm(blocks, one.factor()), kMaxSplitFactor);
    }
    last = SaturatingAdd(first, last * blocks);
    // Sections are judged once all of them are set.
    const auto fits = [&](int root) {
      return extents_[root].has_sections || KeepsItsCuts(root);
    };
    int refusals = 0;
    for (int64_t size = CeilDiv(first, blocks) * blocks;
         size < (may_stay ? std::min(now, last) : last) &&
         refusals < kMaxRefusals;
         size += blocks) {
      const SizeEquations::Outcome outcome = sizes_.Try(
          id, size, fits, [&](const auto& all) { return OpsAccept(all); });
      if (outcome == SizeEquations::kDone) return;
      if (outcome == SizeEquations::kRefused) ++refusals;
    }
  }

  Shape ShapeNow(int first, size_t num_dims) {
    Shape shape(num_dims);
    for (int d = 0; d < std::ssize(shape); ++d) shape[d] = sizes_[first + d];
    return shape;
  }

  // Without its windows.
  TensorSpec SpecOf(int slot) {
    const TensorSpec& given = program_.slots[slot].spec;
    return {ShapeNow(first_dim_[slot], given.num_dims()), given.dtype(),
            DistAttr(Now(given.mesh()), Now(first_dim_[slot], given.layout()))};
  }

  void SetWindows(Program& resized) const {
    for (const Step& step : program_.steps) {
      if (step.kind != StepKind::kKernel) continue;
      const auto& [space, strategy, name, inputs, is_recomputed] =
          resized.sites[step.site];
      const Stage& stage = *space->Running(strategy, step.stage);
      const auto set = [&](int slot, const Layout& layout) {
        TensorSpec& spec = resized.slots[slot].spec;
        spec = spec.WithLayout(layout);
      };
      set(step.writes, space->Made(strategy, stage.output));
      for (size_t i = 0; i < stage.inputs.size(); ++i) {
        if (stage.inputs[i] != kAbsent)
          set(step.reads[i], space->Read(strategy, stage.inputs[i]));
      }
    }
  }

  // The declaration of the batch's call, with the present sizes and windows.
  Declaration Wanted(int site) {
    const Call& call = calls_[site];
    Declaration wanted = DeclarationOf(site);
    for (size_t id = 0; id < wanted.tensors.size(); ++id) {
      for (int extent = call.first_dims[id];
           Dim& dim : wanted.tensors[id].dims) {
        dim.size = sizes_[extent];
        if (dim.blocks.is_window()) {
          Window window = dim.blocks.window();
          window.size = sizes_[call.first_factor + dim.label()];
          if (call.starts.contains(extent))
            window.start = sizes_[call.starts.at(extent)];
          dim.blocks = Blocks::Of(window);
        }
        ++extent;
      }
      const Across across =
          program_.sites[site].space->UsedAcross(static_cast<int>(id));
      if (across.dim >= 0)
        wanted.tensors[id].dims[across.dim].size *= smaller_.microbatches;
    }
    return wanted;
  }

  Attrs AttrsNow(int site) {
    const StrategySpace& space = *program_.sites[site].space;
    const OpCall& before = space.whole().call();
    const OpDef& op = *before.op;
    const Call& call = calls_[site];
    Attrs attrs = before.attrs;
    for (size_t i = 0; i < attrs.size(); ++i) {
      auto* list = std::get_if<std::vector<int64_t>>(&attrs[i].second);
      if (list == nullptr) continue;
      for (size_t p = 0; op.attrs[i].lists_pieces && p < list->size(); ++p) {
        // One number alone is a count of pieces.
        const auto piece = call.pieces.find((*list)[p]);
        if (list->size() > 1 && piece != call.pieces.end())
          (*list)[p] = sizes_[piece->second];
      }
      if (op.attrs[i].type != AttrType::kShape) continue;
      const int id =
          before.declaration.outputs[OutputShapedBy(op, op.attrs[i])];
      if (id == kAbsent) continue;
      const Shape shape = space.UsedAcross(id).Whole(
          ShapeNow(call.first_dims[id],
                   before.declaration.tensors[id].dims.size()),
          smaller_.microbatches);
      list->assign(shape.begin(), shape.end());
    }
    if (op.resize) op.resize(Wanted(site), before, attrs);
    return attrs;
  }

  // Indices that are worked out, as positions are, may need all that they had.
  bool KeepsItsRanges(int site, const OpCall& now) const {
    const OpCall& before = program_.sites[site].space->whole().call();
    if (calls_[site].computed_inputs.empty()) return true;
    const absl::StatusOr<const Reference*> found = FindReference(now.op->name);
    if (!found.ok() || !(*found)->domain) return true;
    return absl::c_all_of(calls_[site].computed_inputs, [&](int i) {
      const std::string name = OperandName(now.op->inputs, i);
      return (*found)->domain(now, name).limit >=
             (*found)->domain(before, name).limit;
    });
  }

  // The site's call on the present sizes, if it lays every tensor as before.
  absl::StatusOr<Site> Redeclare(int index) {
    Site site = program_.sites[index];
    const StrategySpace& before = *program_.sites[index].space;
    const Strategy& old = program_.sites[index].strategy;
    const OpDef& op = *before.call().op;
    const std::vector<int>& firsts = calls_[index].first_dims;
    Specs inputs(site.inputs.size());
    const Mesh& mesh = Now(before.mesh());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (site.inputs[i] == kAbsent) continue;
      const TensorSpec spec = SpecOf(site.inputs[i]);
      inputs[i] = {program_.slots[site.inputs[i]].across.Whole(
                       spec.shape(), smaller_.microbatches),
                   spec.dtype(), spec.dist_attr()};
    }
    SW_ASSIGN_OR_RETURN(OpCall call,
                        Declare(op, inputs, AttrsNow(index), mesh));
    bool same = call.declaration.tensors.size() == firsts.size() &&
                KeepsItsRanges(index, call);
    if (before.is_portion()) call.mesh = turns_;
    SW_ASSIGN_OR_RETURN(StrategySpace space,
                        StrategySpace::CreateForIds(std::move(call)));
    if (before.is_portion()) {
      SW_ASSIGN_OR_RETURN(Strategy across,
                          space.Parse(before.whole().Id(before.across())));
      SW_ASSIGN_OR_RETURN(
          space, StrategySpace::Portion(
                     std::make_shared<const StrategySpace>(std::move(space)),
                     std::move(across), mesh));
    }
    SW_ASSIGN_OR_RETURN(site.strategy,
                        space.Parse(before.Id(StrategyNow(index))));
    const auto alike = [&](int id, const Layout& now, const Layout& was) {
      return now.WithoutWindows() == Now(firsts[id], was) &&
             now.blocked - now.WithoutWindows().blocked ==
                 was.blocked - was.WithoutWindows().blocked;
    };
    for (int id = 0; same && id < std::ssize(firsts); ++id) {
      same = space.MadeAcross(id) == before.MadeAcross(id) &&
             alike(id, space.Made(site.strategy, id), before.Made(old, id)) &&
             alike(id, space.Read(site.strategy, id), before.Read(old, id)) &&
             space.ShapeOf(site.strategy, id) ==
                 ShapeNow(firsts[id],
                          before.declaration().tensors[id].dims.size());
    }
    if (!same) return Invalid(op.name, " lays its tensors otherwise");
    site.space = std::make_shared<const StrategySpace>(std::move(space));
    return site;
  }

  const Program& program_;
  const Pipeline& smaller_;
  const Mesh turns_;  // It has a rank for each micro-batch.
  absl::flat_hash_map<Mesh, Mesh> meshes_;
  int most_devices_ = 1;
  // One for each dim of each slot, each factor and dim of each call, and each
  // section and gap.
  SizeEquations sizes_;
  std::vector<Extent> extents_;  // Only those of roots are kept up.
  std::vector<int> first_dim_;   // By slot.
  std::vector<Call> calls_;      // By site.
  // By the bits of some blocks: the extents that have them.
  std::map<uint32_t, std::deque<std::pair<int, Pieces>>> pieces_;
};

}  // namespace

absl::StatusOr<Program> Resize(const Program& program,
                               const Pipeline& smaller) {
  return Resizer(program, smaller).Run();
}

}  // namespace shardwise
