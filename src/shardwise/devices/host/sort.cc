// The tuned kernel for topk and argsort.
#include <algorithm>
#include <numeric>

#include "shardwise/devices/host/tuned.h"
#include "shardwise/exec/element.h"

namespace shardwise::host {
namespace {

template <typename T>
void SortRows(const KernelCall& call) {
  using Key = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  const Operand& x = call.inputs[0];
  const auto dim = static_cast<size_t>(call.stage->constants[0]);
  const bool descends = call.stage->constants[1] != 0;
  const int64_t count = x.shape[dim];
  const int64_t wanted = call.output.shape[dim];
  const int64_t stride = DenseStrides(call.output.shape)[dim];
  const auto* values = reinterpret_cast<const T*>(ArrayOf(x.buffer).data());
  const auto* index = call.inputs.size() > 1
                          ? reinterpret_cast<const int64_t*>(
                                ArrayOf(call.inputs[1].buffer).data())
                          : nullptr;
  auto* out =
      reinterpret_cast<int64_t*>(ArrayOf(call.output.buffer).mutable_data());
  const auto less = [](Key a, Key b) { return !std::isnan(a) && !(b <= a); };
  std::vector<std::pair<Key, int64_t>> row;
  for (int64_t r = 0; r * wanted < call.output.buffer->size(); ++r) {
    const auto at = [&](int64_t i, int64_t size) {
      return (r / stride * size + i) * stride + r % stride;
    };
    row.clear();
    for (int64_t i = 0; i < count; ++i) {
      if (index == nullptr || index[at(i, count)] >= 0)
        row.emplace_back(Convert<Key>(values[at(i, count)]), i);
    }
    const int64_t found = std::min(wanted, std::ssize(row));
    std::ranges::partial_sort(
        row, row.begin() + found, [&](const auto& a, const auto& b) {
          if (less(a.first, b.first)) return !descends;
          return less(b.first, a.first) ? descends : a.second < b.second;
        });
    for (int64_t i = 0; i < wanted; ++i)
      out[at(i, wanted)] = i < found ? row[i].second + x.offsets[dim] : -1;
  }
}

const Tuned kSort("sort", {kNumbers, [](const KernelCall& call) {
                             if (call.output.dtype() != DType::kInt64)
                               return Invalid("gives only int64");
                             VisitDType(
                                 call.inputs[0].dtype(),
                                 [&]<typename T>(T) { SortRows<T>(call); });
                             return absl::OkStatus();
                           }});

}  // namespace
}  // namespace shardwise::host
