#include "shardwise/graph/tables.h"

#include "shardwise/base/interrupt.h"
#include "shardwise/base/parallel.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

constexpr int64_t kRowsAtOnce = 64;
constexpr int64_t kWorkOfAPrice = 512;  // As ParallelFor counts it.

}  // namespace

absl::StatusOr<const Problem::Table*> Tables::Get(const TensorSpec& type,
                                                  std::vector<Layout> layouts,
                                                  Price price) {
  std::vector<Known>& all = known_[{type.shape(), type.dtype()}];
  const Known* largest = nullptr;
  for (const Known& known : all) {
    if (known.layouts == layouts) return known.table.get();
    if (largest == nullptr || known.layouts.size() > largest->layouts.size())
      largest = &known;
  }
  absl::flat_hash_map<Layout, int64_t> places;
  for (size_t i = 0; largest != nullptr && i < largest->layouts.size(); ++i)
    places[largest->layouts[i]] = static_cast<int64_t>(i);
  std::vector<int64_t> old;
  std::vector<double> bytes;
  for (const Layout& layout : layouts) {
    old.push_back(places.contains(layout) ? places[layout] : -1);
    bytes.push_back(
        static_cast<double>(type.WithLayout(layout).LargestShardBytes()));
  }
  const int64_t size = std::ssize(layouts);
  std::vector<double> prices(size * size);
  for (int64_t first = 0; first < size; first += kRowsAtOnce) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    const auto fill = [&](int64_t begin, int64_t end) {
      for (int64_t from = first + begin; from < first + end; ++from) {
        for (int64_t to = 0; to < size; ++to) {
          if (to == from) continue;
          prices[from * size + to] =
              largest != nullptr && old[from] >= 0 && old[to] >= 0
                  ? largest->table
                        ->prices[old[from] * largest->table->size + old[to]]
                  : price(type, layouts[from], layouts[to]);
        }
      }
    };
    ParallelFor(std::min(kRowsAtOnce, size - first), size * kWorkOfAPrice,
                fill);
  }
  all.push_back({std::move(layouts), std::make_unique<Problem::Table>(
                                         std::move(prices), std::move(bytes))});
  return all.back().table.get();
}

}  // namespace shardwise
