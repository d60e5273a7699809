#include "shardwise/exec/mover.h"

#include <algorithm>

#include "shardwise/base/status.h"
#include "shardwise/exec/overlap.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/layout/reduction.h"
#include "shardwise/reshard/receipt.h"

namespace shardwise {
namespace {

// A tensor before or after a step, rank by rank.
struct Held {
  std::vector<int> places;
  std::vector<Region> regions;
  Buffers buffers;

  int size() const { return static_cast<int>(places.size()); }
  int64_t Elements(int rank) const {
    return NumElements(ShapeOf(regions[rank]));
  }
};

// One side of an overlap, `offset` elements into a buffer.
struct Spot {
  BufferPtr buffer;  // Null in another process.
  Overlap::Side side;
  int64_t offset = 0;

  View Of(const Overlap::Piece& piece) const {
    return {buffer, offset + piece.offsets[side], piece.shape,
            piece.strides[side]};
  }
};

class Mover {
 public:
  Mover(const Backend& backend, const Places& places, const Step& step,
        std::vector<int64_t>& received, const RowsBetween& rows)
      : device_(*backend.device),
        communicator_(*backend.communicator),
        places_(places),
        step_(step),
        mesh_(step.source.mesh()),
        from_(step.source.layout()),
        dtype_(step.source.dtype()),
        reduced_(step.move().reduced() & mesh_.wide_axes()),
        received_(received),
        rows_(rows) {}

  absl::StatusOr<Buffers> Run(const Buffers& buffers) {
    const StepKind kind = step_.kind;
    const AxisSet wide = mesh_.wide_axes();
    if (kind != StepKind::kTransfer &&
        from_.Only(wide) == step_.target.layout().Only(wide))
      return buffers;
    Held before = HeldOf(step_.source);
    before.buffers = buffers;
    Held after = HeldOf(step_.target);
    if (kind == StepKind::kTransfer) return ToOtherMesh(before, after);
    if (kind == StepKind::kMakePartial) return Pad(before, after);
    if (kind == StepKind::kDispatch)
      return Gather(StepKind::kAllToAll, step_.axes, before, after, reduced_);
    if (from_.HasWindows()) return AddSpills(before, after);
    if (kind == StepKind::kSlice) return Gather(kind, {}, before, after, {});
    // The engine's own is tried even where it will not be used: training would.
    if (!reduced_.empty() && kind != StepKind::kExchange &&
        places_.has_one_mesh() &&
        communicator_.Reduces(kind, dtype_, from_.reduce) && AnyOrderWillDo()) {
      return ReduceByCommunicator(before, after);
    }
    if (kind == StepKind::kAllReduce) return AllReduce(before);
    return Gather(kind == StepKind::kReduceScatter ? StepKind::kAllToAll : kind,
                  step_.axes, before, after, reduced_);
  }

 private:
  // An engine takes the terms in an order of its own, which may differ from one
  // group to the next, and rounds a half type after each. Two terms show
  // neither. With more, replicas must stay equal and halves sum in float32.
  bool AnyOrderWillDo() const {
    if (!IsFloat(dtype_) || mesh_.Count(reduced_) == 2) return true;
    return (mesh_.wide_axes() - from_.used_axes()).empty() && !IsHalf(dtype_);
  }

  Held HeldOf(const TensorSpec& spec) const {
    Held held;
    for (int rank = 0; rank < spec.mesh().num_devices(); ++rank) {
      held.places.push_back(places_.Of(spec.mesh(), rank));
      held.regions.push_back(spec.LocalRanges(rank));
    }
    return held;
  }

  // Null for a place of another process.
  absl::StatusOr<BufferPtr> Allocate(int place, int64_t size) {
    if (!communicator_.Holds(place)) return BufferPtr();
    return device_.Allocate(place, dtype_, size);
  }

  absl::Status Copy(const Overlap& overlap, const Spot& from, const Spot& to) {
    if (from.buffer == nullptr || to.buffer == nullptr) return absl::OkStatus();
    for (const Overlap::Piece& piece : overlap.pieces)
      SW_RETURN_IF_ERROR(device_.Copy(from.Of(piece), to.Of(piece)));
    return absl::OkStatus();
  }

  absl::StatusOr<Buffers> Pad(const Held& before, const Held& after) {
    const Reduce reduce = step_.target.layout().reduce;
    if (reduce == Reduce::kAvg) return before.buffers;
    Buffers made = before.buffers;
    for (int rank = 0; rank < after.size(); ++rank) {
      const bool keeps = KeepsValues(step_, rank);
      const int64_t size = after.Elements(rank);
      if (made[rank] == nullptr || (keeps && made[rank]->size() == size))
        continue;
      SW_ASSIGN_OR_RETURN(made[rank], Allocate(after.places[rank], size));
      if (size == 0) continue;
      SW_RETURN_IF_ERROR(device_.Fill(made[rank], Padding(reduce, dtype_)));
      if (!keeps) continue;
      SW_RETURN_IF_ERROR(Copy({before.regions[rank], after.regions[rank]},
                              {before.buffers[rank], Overlap::kFirst},
                              {made[rank], Overlap::kSecond}));
    }
    return made;
  }

  // The one view in which `overlap` travels to or from `spot`, a shard of
  // `size` elements. If that takes a buffer of its own, it is in `packed`.
  absl::StatusOr<View> Parcel(const Overlap& overlap, const Spot& spot,
                              int place, int64_t size, Spot& packed) {
    if (overlap.pieces.size() == 1) return spot.Of(overlap.pieces[0]);
    if (overlap.size == size)
      return View{spot.buffer, spot.offset, {size}, {1}};
    SW_ASSIGN_OR_RETURN(packed.buffer, Allocate(place, overlap.size));
    return View{packed.buffer, 0, {overlap.size}, {1}};
  }

  // Copies or queues what rank `to` wants of `sender`, into `terms`.
  absl::Status Send(const Held& before, Sender sender, const Held& after,
                    int to, const BufferPtr& terms) {
    const Spot source{before.buffers[sender.rank], Overlap::kFirst};
    if (source.buffer == nullptr && terms == nullptr) return absl::OkStatus();
    const Region& has = before.regions[sender.rank];
    Overlap overlap = !rows_
                          ? Overlap(has, after.regions[to])
                          : Overlap(has, after.regions[to],
                                    reduced_.empty() ? rows_(sender.rank, to)
                                                     : rows_(to, sender.rank));
    if (overlap.size == 0) return absl::OkStatus();
    const int64_t size = after.Elements(to);
    const Spot target{terms, Overlap::kSecond, sender.term * size};
    Transfer transfer{before.places[sender.rank], after.places[to]};
    if (transfer.from == transfer.to) return Copy(overlap, source, target);
    Spot sent{nullptr, Overlap::kPacked};
    Spot received = sent;
    SW_ASSIGN_OR_RETURN(transfer.source,
                        Parcel(overlap, source, transfer.from,
                               before.Elements(sender.rank), sent));
    SW_ASSIGN_OR_RETURN(transfer.target,
                        Parcel(overlap, target, transfer.to, size, received));
    SW_RETURN_IF_ERROR(Copy(overlap, source, sent));
    transfers_.push_back(std::move(transfer));
    if (received.buffer != nullptr)
      arrivals_.push_back({std::move(overlap), received, target});
    return absl::OkStatus();
  }

  absl::Status Deliver(StepKind kind, AxisSet axes) {
    Collective collective{kind, mesh_, axes, dtype_, std::move(transfers_)};
    transfers_.clear();
    if (!places_.has_one_mesh()) {
      collective.kind = StepKind::kExchange;
      collective.mesh = places_.world();
      collective.axes = AxisSet::Of(0);
      std::ranges::sort(collective.transfers, {}, [](const Transfer& one) {
        return std::pair(one.to, one.from);
      });
    }
    SW_RETURN_IF_ERROR(communicator_.Move(device_, collective, received_));
    for (const auto& [overlap, packed, target] : std::exchange(arrivals_, {}))
      SW_RETURN_IF_ERROR(Copy(overlap, packed, target));
    return absl::OkStatus();
  }

  // Brings each rank of `after` what it wants of its senders, and reduces the
  // terms. In a spill or a dispatch, what nobody sends is zero.
  absl::StatusOr<Buffers> Collect(
      StepKind kind, AxisSet axes, const Held& before, const Held& after,
      absl::FunctionRef<std::vector<Sender>(int)> senders_of, Reduce reduce) {
    const bool has_gaps = from_.HasWindows() || rows_;
    Buffers terms(after.size());
    for (int to = 0; to < after.size(); ++to) {
      const int64_t size = after.Elements(to);
      // A window often is the shard itself.
      if (step_.target.layout().HasWindows() && size == before.Elements(to) &&
          Overlap(before.regions[to], after.regions[to]).size == size) {
        terms[to] = before.buffers[to];
        continue;
      }
      const std::vector<Sender> senders = senders_of(to);
      int count = 1;
      for (const Sender sender : senders)
        count = std::max(count, sender.term + 1);
      SW_ASSIGN_OR_RETURN(terms[to], Allocate(after.places[to], size * count));
      if (has_gaps && terms[to] != nullptr && size > 0)
        SW_RETURN_IF_ERROR(device_.Fill(terms[to], 0));
      for (const Sender sender : senders)
        SW_RETURN_IF_ERROR(Send(before, sender, after, to, terms[to]));
    }
    if (Communicates(kind)) SW_RETURN_IF_ERROR(Deliver(kind, axes));
    for (int to = 0; to < after.size(); ++to) {
      const int64_t size = after.Elements(to);
      if (terms[to] == nullptr || terms[to]->size() == size) continue;
      SW_ASSIGN_OR_RETURN(BufferPtr result, Allocate(after.places[to], size));
      SW_RETURN_IF_ERROR(device_.Combine(reduce, terms[to], result));
      terms[to] = std::move(result);
    }
    return terms;
  }

  // From each rank's group along `axes`, with one term for each position along
  // `reduced`.
  absl::StatusOr<Buffers> Gather(StepKind kind, AxisSet axes,
                                 const Held& before, const Held& after,
                                 AxisSet reduced) {
    const auto senders_of = [&](int to) {
      return SendersAlong(mesh_, to, axes, reduced);
    };
    return Collect(kind, axes, before, after, senders_of, from_.reduce);
  }

  absl::StatusOr<Buffers> AddSpills(const Held& before, const Held& after) {
    const auto senders_of = [&](int to) {
      return SendersOfSpills(
          step_, [&](int rank) { return before.regions[rank]; }, to,
          after.regions[to]);
    };
    return Collect(step_.kind, step_.axes, before, after, senders_of,
                   Reduce::kSum);
  }

  // Of the replicas of each shard and term, the receiver's own process sends,
  // or else the one that has sent least so far.
  absl::StatusOr<Buffers> ToOtherMesh(const Held& before, const Held& after) {
    const AxisSet kept = step_.target.layout().partial;
    const AxisSet replicas = mesh_.wide_axes() - from_.used_axes();
    std::vector<int64_t> sent(before.size());
    const auto senders_of = [&](int to) {
      std::vector<Sender> senders;
      const auto load = [&](int rank) {
        return before.places[rank] == after.places[to] ? -1 : sent[rank];
      };
      for (const int first : mesh_.Group(0, from_.used_axes())) {
        const int term = mesh_.IndexInGroup(first, from_.partial);
        if (!kept.empty() && term != step_.target.mesh().IndexInGroup(to, kept))
          continue;
        const int rank =
            std::ranges::min(mesh_.Group(first, replicas), {}, load);
        if (load(rank) >= 0)
          sent[rank] += Overlap(before.regions[rank], after.regions[to]).size;
        senders.push_back({rank, kept.empty() ? term : 0});
      }
      return senders;
    };
    return Collect(step_.kind, {}, before, after, senders_of, from_.reduce);
  }

  // Each element is reduced by one rank only, so replicas are bitwise equal.
  absl::StatusOr<Buffers> AllReduce(const Held& before) {
    Held flat = before;
    Held chunks = before;
    for (int rank = 0; rank < before.size(); ++rank) {
      const Range all{0, before.Elements(rank)};
      flat.regions[rank] = {Indices(all)};
      chunks.regions[rank] = {Indices(Chunk(
          all, mesh_.Count(reduced_), mesh_.IndexInGroup(rank, reduced_)))};
    }
    SW_ASSIGN_OR_RETURN(chunks.buffers, Gather(StepKind::kAllToAll, reduced_,
                                               flat, chunks, reduced_));
    return Gather(StepKind::kAllGather, reduced_, chunks, flat, {});
  }

  absl::StatusOr<Buffers> ReduceByCommunicator(const Held& before,
                                               const Held& after) {
    Buffers made(after.size());
    const bool scatters = step_.kind == StepKind::kReduceScatter;
    for (int rank = 0; rank < after.size(); ++rank) {
      SW_ASSIGN_OR_RETURN(made[rank], Allocate(rank, after.Elements(rank)));
      if (made[rank] == nullptr) continue;
      Reduction reduction{step_.kind,   mesh_, reduced_,
                          from_.reduce, {},    made[rank]};
      const Spot source{before.buffers[rank], Overlap::kFirst};
      for (int member : mesh_.Group(rank, scatters ? reduced_ : AxisSet())) {
        const Overlap overlap(before.regions[rank], after.regions[member]);
        Spot packed{nullptr, Overlap::kPacked};
        SW_ASSIGN_OR_RETURN(
            reduction.parts.emplace_back(),
            Parcel(overlap, source, rank, before.Elements(rank), packed));
        SW_RETURN_IF_ERROR(Copy(overlap, source, packed));
      }
      SW_RETURN_IF_ERROR(communicator_.RunReduction(device_, reduction));
      // The engine does not say what it moved, so this is the step's own
      // figure.
      received_[rank] += ReceivedBytes(step_.source, step_.move(), rank);
    }
    return made;
  }

  struct Arrival {
    Overlap overlap;
    Spot packed;
    Spot target;
  };

  Device& device_;
  Communicator& communicator_;
  const Places& places_;
  const Step& step_;
  const Mesh& mesh_;  // The source's.
  const Layout& from_;
  const DType dtype_;
  const AxisSet reduced_;
  std::vector<int64_t>& received_;
  const RowsBetween& rows_;
  // Of the collective under way.
  std::vector<Transfer> transfers_;
  std::vector<Arrival> arrivals_;
};

}  // namespace

absl::StatusOr<Buffers> RunMove(const Backend& backend, const Places& places,
                                const Step& step, const Buffers& before,
                                std::vector<int64_t>& received,
                                const RowsBetween& rows) {
  return Mover(backend, places, step, received, rows).Run(before);
}

absl::StatusOr<Buffers> AddUp(Device& device, const Places& places,
                              const TensorSpec& spec,
                              const std::vector<Buffers>& terms) {
  Buffers sums = terms[0];
  for (int rank = 0; rank < std::ssize(sums); ++rank) {
    const int64_t size = sums[rank] != nullptr ? sums[rank]->size() : 0;
    if (size == 0) continue;
    const int place = places.Of(spec.mesh(), rank);
    SW_ASSIGN_OR_RETURN(
        const BufferPtr all,
        device.Allocate(place, spec.dtype(), size * std::ssize(terms)));
    for (int64_t i = 0; i < std::ssize(terms); ++i) {
      SW_RETURN_IF_ERROR(device.Copy({terms[i][rank], 0, {size}, {1}},
                                     {all, i * size, {size}, {1}}));
    }
    SW_ASSIGN_OR_RETURN(sums[rank], device.Allocate(place, spec.dtype(), size));
    SW_RETURN_IF_ERROR(device.Combine(Reduce::kSum, all, sums[rank]));
  }
  return sums;
}

std::vector<int64_t> RowsServed(const Program& program, const Step& step,
                                const std::vector<double>& ids, int owner,
                                int server) {
  const Site& site = program.sites[step.site];
  const Indices targets = Dispatch(*site.space, site.strategy).Targets(server);
  const Region read = program.slots[step.reads[1]].spec.LocalRanges(owner);
  const Indices own =
      (step.sends_rows() ? step.source : step.target).LocalRanges(owner)[0];
  const auto is_served = [&](double value) {
    const auto id = static_cast<int64_t>(std::clamp(value, -1.0, 0x1p62));
    return id >= 0 && targets.Below(id + 1) > targets.Below(id);
  };
  std::vector<int64_t> rows;
  for (int64_t i = 0; i < own.size(); ++i) {
    const auto first = ids.begin() + read[0].Below(own.At(i)) * read[1].size();
    if (std::any_of(first, first + read[1].size(), is_served))
      rows.push_back(own.At(i));
  }
  return rows;
}

absl::StatusOr<RowsBetween> RowsOf(const Program& program, const Step& step,
                                   const Buffers& ids, Device& device) {
  // The ranks of a group hold the same ids, so a process needs only its own.
  std::vector<std::vector<double>> values(ids.size());
  for (size_t rank = 0; rank < ids.size(); ++rank) {
    if (ids[rank] == nullptr) continue;
    SW_ASSIGN_OR_RETURN(const Array array, device.Download(ids[rank]));
    values[rank] = array.ToDoubles();
  }
  return [&, values = std::move(values)](int owner, int server) {
    return RowsServed(program, step,
                      values[values[owner].empty() ? server : owner], owner,
                      server);
  };
}

}  // namespace shardwise
