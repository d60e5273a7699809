#include "shardwise/verify/traffic.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"

namespace shardwise {

namespace {

// It goes by the layouts of the operands, and shares no code with the mover.
// `rows` are those of `ids` that the micro-batch has.
int64_t RoutedOnce(const Program& program, const Step& step, const Values& ids,
                   const Indices& rows) {
  const Site& site = program.sites[step.site];
  const Declaration& declaration = site.space->declaration();
  const int stacked = static_cast<int>(
      absl::c_find_if(declaration.tensors,
                      [&](const TensorDecl& tensor) {
                        return tensor.dims[0].label() == declaration.routing.to;
                      }) -
      declaration.tensors.begin());
  const TensorSpec targets = site.space->SpecOf(
      site.strategy, stacked, site.space->Used(site.strategy, stacked));
  const TensorSpec& read = program.slots[step.reads[1]].spec;
  const bool returns = !step.sends_rows();
  const TensorSpec& home = returns ? step.target : step.source;
  std::vector<int64_t> received(home.mesh().num_devices());
  for (int server = 0; server < std::ssize(received); ++server) {
    const Indices served = targets.LocalRanges(server)[0];
    const Indices columns = read.LocalRanges(server)[1];
    for (const int owner : home.mesh().Group(server, step.axes)) {
      const Region region = home.LocalRanges(owner);
      for (int64_t i = 0; owner != server && i < region[0].size(); ++i) {
        bool goes = false;
        for (int64_t j = 0; j < columns.size(); ++j) {
          const auto id = static_cast<int64_t>(
              ids.data[rows.At(region[0].At(i)) * ids.shape[1] +
                       columns.At(j)]);
          goes |= served.CountCommon(Indices(Range{id, 1})) > 0;
        }
        if (goes)
          received[returns ? owner : server] +=
              region[1].size() * SizeOf(home.dtype());
      }
    }
  }
  return std::ranges::max(received);
}

}  // namespace

int64_t RoutedBytes(const Program& program, const Step& step,
                    const Values& ids) {
  const Layout across =
      program.slots[step.reads[1]].across.Over(Layout::Replicated(2), 0);
  const Mesh turns = *Mesh::Create({program.Repeats(step)});
  int64_t bytes = 0;
  for (int turn = 0; turn < turns.num_devices(); ++turn) {
    bytes += RoutedOnce(program, step, ids,
                        ShardRegion(ids.shape, across, turns, turn)[0]);
  }
  return bytes;
}

std::optional<Failure> CheckTraffic(const Execution& execution,
                                    int64_t expected) {
  if (execution.comm_bytes == expected) return std::nullopt;
  const std::vector<int64_t>& received = execution.received_bytes;
  return Failure{
      .message = absl::StrCat("the run moved ", execution.comm_bytes,
                              " bytes, but the plan says ", expected),
      .rank =
          static_cast<int>(absl::c_max_element(received) - received.begin())};
}

}  // namespace shardwise
