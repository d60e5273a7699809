#include "shardwise/infer/order_sieve.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"

namespace shardwise {

// These are the layouts that Router::Find and Router::ByFastAxes step from.
void OrderSieve::Add(const Layout& from, const Layout& to, int d,
                     bool lays_both) {
  const int first = lays_both ? from.dims[d].size() : 0;
  const AxisList held = from.dims[d].From(first);
  const auto add = [&](AxisList scattered) {
    for (AxisList axes : {held, held.Only(mesh_.wide_axes() - to.partial)}) {
      axes.Append(scattered);
      const Start start{axes, first, to.dims[d].size()};
      if (!axes.empty() && !absl::c_linear_search(starts_, start))
        starts_.push_back(start);
    }
  };
  add({});
  // An axis that cuts no dim of the target scatters the first.
  const AxisSet reduced = from.ReducedFor(to);
  const AxisSet arriving = (reduced & to.dims[d].ToSet()) |
                           (d == 0 ? reduced - to.split_axes() : AxisSet());
  if (cost_ == nullptr || arriving.empty()) return;
  for (const double slow : cost_->bandwidth) {
    AxisList scattered;
    for (const int axis : arriving) {
      if (cost_->bandwidth[axis] > slow) scattered.push_back(axis);
    }
    add(scattered);
  }
}

OrderSieve::Mark OrderSieve::MarkOf(AxisList order, const Start& start) const {
  const AxisList own = order.First(start.end).From(start.first);
  Mark mark;
  for (auto a = start.axes.begin(), b = own.begin();
       a != start.axes.end() && b != own.end(); ++a, ++b) {
    mark.cuts_alike &= mesh_.size(*a) == mesh_.size(*b);
    if (mark.cuts_alike && *a == *b) continue;
    mark.nests = false;
    if (cost_ == nullptr) continue;
    mark.latency = std::max(mark.latency, cost_->latency[*a]);
    mark.byte_seconds = std::max(mark.byte_seconds, 1 / cost_->bandwidth[*a]);
  }
  return mark;
}

bool OrderSieve::Passes(AxisList order) {
  if (starts_.empty()) return std::exchange(is_first_, false);
  const size_t known = seen_.size();
  for (const Start& start : starts_) seen_.push_back(MarkOf(order, start));
  for (size_t i = 0; i < known; i += starts_.size()) {
    if (!std::equal(seen_.begin() + known, seen_.end(), seen_.begin() + i))
      continue;
    seen_.resize(known);
    return false;
  }
  return true;
}

}  // namespace shardwise
