#include "shardwise/solve/elimination.h"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <queue>

#include "absl/algorithm/container.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

constexpr size_t kMaxBucketVariables = 24;
// The budget for what is held at once. It grows a little with the graph, so
// that a large one is not estimated for its size alone.
constexpr double kMaxBytes = 256 << 20;
constexpr double kMaxBytesPerTable = 256;
// How many budgets of scratch space may come and go, which bounds the time.
constexpr double kMaxTurnover = 8;
// A variable in more tables than this waits, without its bucket being sized.
constexpr size_t kManyTables = 16;
constexpr double kWaitForATable = 1 << 15;

void Merge(Scope& scope, const Scope& more) {
  for (int variable : more) {
    auto* place = absl::c_lower_bound(scope, variable);
    if (place == scope.end() || *place != variable)
      scope.insert(place, variable);
  }
}

double Entries(const Scope& scope, const std::vector<int>& sizes) {
  double entries = 1;
  for (int variable : scope) entries *= sizes[variable];
  return entries;
}

// How far `variable` moves the index into a table over `scope`.
int64_t Stride(const Scope& scope, int variable,
               const std::vector<int>& sizes) {
  int64_t stride = 1;
  for (size_t i = scope.size(); i-- > 0; stride *= sizes[scope[i]]) {
    if (scope[i] == variable) return stride;
  }
  return 0;
}

// For each entry of a table over `scope`, its place in one over `part` of it.
std::vector<int> Offsets(const Scope& scope, const Scope& part,
                         const std::vector<int>& sizes) {
  std::vector<int> places(static_cast<size_t>(Entries(scope, sizes)));
  size_t filled = 1;
  for (size_t i = scope.size(); i-- > 0; filled *= sizes[scope[i]]) {
    const auto stride = static_cast<int>(Stride(part, scope[i], sizes));
    for (int value = 1; value < sizes[scope[i]]; ++value) {
      int* copy = places.data() + value * filled;
      for (size_t at = 0; at < filled; ++at)
        copy[at] = places[at] + value * stride;
    }
  }
  return places;
}

// The costs of several values of the eliminated variable, side by side, so that
// they are added and compared as vectors.
constexpr int kLanes = 8;
using Lanes = std::array<double, kLanes>;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// `table` by its other variables, for the values from `first` on of the one
// that has `stride` and `values`.
std::vector<Lanes> InLanes(const CostTable& table, int64_t stride, int values,
                           int first) {
  std::vector<Lanes> rows;
  rows.reserve(table.size() / values);
  for (int64_t block = 0; block < std::ssize(table); block += stride * values) {
    for (int64_t at = block; at < block + stride; ++at) {
      Lanes& row = rows.emplace_back();
      for (int lane = 0; lane < kLanes; ++lane) {
        row[lane] = first + lane < values ? table[at + (first + lane) * stride]
                                          : kInfinity;
      }
    }
  }
  return rows;
}

}  // namespace

Eliminator::Eliminator(const std::vector<int>& sizes, std::vector<Scope> scopes,
                       double max_entries)
    : num_given_(scopes.size()),
      max_entries_(max_entries),
      scopes_(std::move(scopes)) {
  MakeBuckets(sizes);
}

void Eliminator::MakeBuckets(const std::vector<int>& sizes) {
  scopes_.resize(num_given_);
  buckets_.clear();
  patterns_.clear();
  scopes_.reserve(scopes_.size() + sizes.size());
  buckets_.reserve(sizes.size());
  // A table that a bucket has taken stays in these until they are next read,
  // since a tensor may have a million readers.
  std::vector<absl::InlinedVector<int, 6>> tables_of(sizes.size());
  std::vector<size_t> num_tables(sizes.size());
  std::vector<bool> taken;
  const auto enter = [&](int table) {
    taken.push_back(false);
    for (int variable : scopes_[table]) {
      tables_of[variable].push_back(table);
      ++num_tables[variable];
    }
  };
  const auto tables_left = [&](int variable) -> const auto& {
    auto& tables = tables_of[variable];
    tables.erase(std::remove_if(tables.begin(), tables.end(),
                                [&](int table) { return taken[table]; }),
                 tables.end());
    return tables;
  };
  for (int table = 0; table < std::ssize(scopes_); ++table) enter(table);
  const auto weigh = [&](int variable) {
    if (num_tables[variable] > kManyTables) {
      return kWaitForATable * static_cast<double>(num_tables[variable]);
    }
    Scope scope;
    for (int table : tables_left(variable)) Merge(scope, scopes_[table]);
    return Entries(scope, sizes) / sizes[variable];
  };
  // Next is the variable that leaves the smallest table.
  using Entry = std::pair<double, int>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue;
  std::vector<double> weights(sizes.size());
  for (int variable = 0; variable < std::ssize(sizes); ++variable) {
    queue.emplace(weights[variable] = weigh(variable), variable);
  }
  while (!queue.empty()) {
    const auto [weight, variable] = queue.top();
    queue.pop();
    if (weight != weights[variable]) continue;
    weights[variable] = -1;
    const size_t first = buckets_.size();
    absl::InlinedVector<int, 6> part;
    Scope scope;
    for (int table : tables_left(variable)) {
      Scope wider = scope;
      Merge(wider, scopes_[table]);
      if (!part.empty() && wider != scope &&
          (Entries(wider, sizes) > max_entries_ ||
           wider.size() > kMaxBucketVariables)) {
        AddBucket(variable, std::exchange(part, {}), std::move(scope));
        wider = scopes_[table];
      }
      part.push_back(table);
      scope = std::move(wider);
    }
    if (!part.empty()) AddBucket(variable, std::move(part), std::move(scope));
    for (size_t b = first; b < buckets_.size(); ++b) {
      const Bucket& bucket = buckets_[b];
      for (int table : bucket.tables) {
        taken[table] = true;
        for (int member : scopes_[table]) --num_tables[member];
      }
      enter(bucket.result);
      for (int neighbour : scopes_[bucket.result]) {
        const double fresh = weigh(neighbour);
        if (std::exchange(weights[neighbour], fresh) != fresh)
          queue.emplace(fresh, neighbour);
      }
    }
  }
}

void Eliminator::AddBucket(int variable, absl::InlinedVector<int, 6> tables,
                           Scope scope) {
  const auto place = [&](int member) {
    return static_cast<int8_t>(absl::c_find(scope, member) - scope.begin());
  };
  absl::InlinedVector<int8_t, 32> pattern = {place(variable)};
  for (int table : tables) {
    pattern.push_back(-1);
    for (int member : scopes_[table]) pattern.push_back(place(member));
  }
  scope.erase(scope.begin() + place(variable));
  buckets_.push_back(
      {variable, std::move(tables), static_cast<int>(scopes_.size()),
       patterns_.try_emplace(pattern, patterns_.size()).first->second});
  scopes_.push_back(std::move(scope));
}

CostTable Eliminator::Eliminate(
    const Bucket& bucket, const std::vector<int>& sizes,
    const std::vector<const CostTable*>& tables) const {
  const Scope& scope = scopes_[bucket.result];
  const int values = sizes[bucket.variable];
  std::vector<std::vector<int>> places;
  for (int table : bucket.tables) {
    Scope others = scopes_[table];
    others.erase(absl::c_find(others, bucket.variable));
    places.push_back(Offsets(scope, others, sizes));
  }
  CostTable result(places[0].size(), kInfinity);
  std::vector<std::vector<Lanes>> rows(places.size());
  for (int first = 0; first < values; first += kLanes) {
    for (size_t t = 0; t < rows.size(); ++t) {
      const int table = bucket.tables[t];
      rows[t] = InLanes(*tables[table],
                        Stride(scopes_[table], bucket.variable, sizes), values,
                        first);
    }
    for (size_t at = 0; at < result.size(); ++at) {
      Lanes sum = rows[0][places[0][at]];
      for (size_t t = 1; t < rows.size(); ++t) {
        const Lanes& row = rows[t][places[t][at]];
        for (int lane = 0; lane < kLanes; ++lane) sum[lane] += row[lane];
      }
      for (int half = kLanes / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; ++lane)
          sum[lane] = std::min(sum[lane], sum[lane + half]);
      }
      result[at] = std::min(result[at], sum[0]);
    }
  }
  // Only differences matter, and small ones would drown in a large total.
  const double least = *absl::c_min_element(result);
  for (double& cost : result) cost -= least;
  return result;
}

double Eliminator::ScratchBytes(const Bucket& bucket,
                                const std::vector<int>& sizes) const {
  const double entries = Entries(scopes_[bucket.result], sizes);
  double bytes = 0;
  for (int table : bucket.tables) {
    const double rows = Entries(scopes_[table], sizes) / sizes[bucket.variable];
    bytes += entries * sizeof(int) + rows * sizeof(Lanes);
  }
  return bytes;
}

absl::StatusOr<std::vector<int>> Eliminator::Minimise(
    const std::vector<int>& sizes, std::vector<const CostTable*> tables) {
  // The distinct buckets, with their results yet to be worked out.
  std::deque<std::pair<const Bucket*, CostTable>> work;
  const double budget =
      kMaxBytes + kMaxBytesPerTable * static_cast<double>(num_given_);
  while (true) {
    using Key = absl::InlinedVector<uintptr_t, 12>;
    absl::flat_hash_map<Key, const CostTable*> known;
    tables.resize(scopes_.size());
    double results = 0;
    double most_scratch = 0;
    double all_scratch = 0;
    for (const Bucket& bucket : buckets_) {
      Key key = {static_cast<uintptr_t>(bucket.pattern)};
      for (int table : bucket.tables)
        key.push_back(reinterpret_cast<uintptr_t>(tables[table]));
      const auto [entry, added] = known.try_emplace(std::move(key));
      if (added) {
        entry->second = &work.emplace_back(&bucket, CostTable()).second;
        results += Entries(scopes_[bucket.result], sizes) * sizeof(double);
        const double scratch = ScratchBytes(bucket, sizes);
        most_scratch = std::max(most_scratch, scratch);
        all_scratch += scratch;
      }
      tables[bucket.result] = entry->second;
    }
    const double bytes =
        std::max(results + most_scratch, all_scratch / kMaxTurnover);
    // At a limit of 1, no result is larger than a table that was given.
    if (bytes <= budget || max_entries_ <= 1) break;
    SW_RETURN_IF_ERROR(CheckInterrupt());
    work.clear();
    max_entries_ /= 4;
    MakeBuckets(sizes);
  }
  for (auto& [bucket, result] : work) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    result = Eliminate(*bucket, sizes, tables);
  }
  return BestValues(sizes, tables);
}

// Backwards, each variable's neighbours have their values already.
std::vector<int> Eliminator::BestValues(
    const std::vector<int>& sizes,
    const std::vector<const CostTable*>& tables) const {
  std::vector<int> best(sizes.size());
  std::vector<double> costs;
  for (size_t end = buckets_.size(); end > 0;) {
    const int variable = buckets_[end - 1].variable;
    costs.assign(sizes[variable], 0);
    for (; end > 0 && buckets_[end - 1].variable == variable; --end) {
      for (int table : buckets_[end - 1].tables) {
        int64_t start = 0;
        for (int member : scopes_[table])
          start = start * sizes[member] + best[member];
        const int64_t step = Stride(scopes_[table], variable, sizes);
        for (int value = 0; value < sizes[variable]; ++value) {
          costs[value] += (*tables[table])[start + value * step];
        }
      }
    }
    best[variable] =
        static_cast<int>(absl::c_min_element(costs) - costs.begin());
  }
  return best;
}

}  // namespace shardwise
