#include "shardwise/solve/goal.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace shardwise {
namespace {

constexpr double kTiny = 1e-11;
constexpr int kMaxPivots = 1000;

// Maximises the first of some variables that are not negative, under rows that
// all hold at zero: the simplex method with Bland's rule, on a few dozen rows.
class Tableau {
 public:
  // A row has its coefficients, then the most that they may add up to.
  explicit Tableau(std::vector<std::vector<double>> rows)
      : rows_(std::move(rows)), width_(rows_[0].size() - 1) {
    const size_t height = rows_.size();
    rows_.emplace_back(width_ + 1)[0] = -1;
    labels_.resize(width_ + height);
    absl::c_iota(labels_, 0);
    for (int pivots = 0; pivots < kMaxPivots && Improve(); ++pivots) {
    }
  }

  double Variable(size_t index) const {
    const size_t place = absl::c_find(labels_, index) - labels_.begin();
    return place < width_ ? 0 : std::max(rows_[place - width_].back(), 0.0);
  }
  double ShadowPrice(size_t row) const {
    const size_t place = absl::c_find(labels_, width_ + row) - labels_.begin();
    return place < width_ ? rows_.back()[place] : 0;
  }

 private:
  bool Improve() {
    size_t column = width_;
    for (size_t j = 0; j < width_; ++j) {
      if (rows_.back()[j] < -kTiny &&
          (column == width_ || labels_[j] < labels_[column]))
        column = j;
    }
    std::pair<double, size_t> least = {kNever, 0};
    size_t row = 0;
    for (size_t i = 0; column < width_ && i + 1 < rows_.size(); ++i) {
      if (rows_[i][column] <= kTiny) continue;
      const std::pair ratio = {rows_[i].back() / rows_[i][column],
                               labels_[width_ + i]};
      if (ratio < least) std::tie(least, row) = std::pair(ratio, i);
    }
    if (least.first == kNever) return false;
    const double pivot = std::exchange(rows_[row][column], 1);
    for (double& entry : rows_[row]) entry /= pivot;
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (i == row) continue;
      const double factor = std::exchange(rows_[i][column], 0);
      for (size_t j = 0; j <= width_; ++j)
        rows_[i][j] -= factor * rows_[row][j];
    }
    std::swap(labels_[column], labels_[width_ + row]);
    return true;
  }

  std::vector<std::vector<double>> rows_;  // The objective's comes last.
  size_t width_;
  std::vector<size_t> labels_;  // Of the columns, then of the rows.
};

int FirstCompeting(const Goal& goal, int num_terms) {
  for (int term = 0; term < num_terms; ++term) {
    if (goal.Competes(term)) return term;
  }
  return -1;
}

}  // namespace

bool Goal::Competes(int term) const {
  return IsPeak(term) ? cap == 0 : absl::c_linear_search(competing, term);
}

double Goal::Objective(const Terms& terms) const {
  double sum = 0;
  double largest = 0;
  for (int term = 0; term < std::ssize(terms); ++term) {
    if (!IsPeak(term)) sum += weights[term] * terms[term];
    if (Competes(term)) largest = std::max(largest, terms[term]);
  }
  return sum + largest;
}

double Goal::Peak(const Terms& terms) const {
  double peak = 0;
  for (size_t term = weights.size(); term < terms.size(); ++term)
    peak = std::max(peak, terms[term]);
  return peak;
}

Multipliers::Multipliers(const Goal& goal, int num_terms)
    : weights(goal.weights) {
  weights.resize(num_terms);
  if (const int first = FirstCompeting(goal, num_terms); first >= 0)
    ++weights[first];
}

double Multipliers::Value(const Terms& terms) const {
  double value = -credit;
  for (size_t term = 0; term < weights.size(); ++term)
    value += weights[term] * terms[term];
  return value;
}

// The variables are the value, and then for each term what it takes from the
// first competing one, or its part of the credit.
Balance BestMultipliers(const Goal& goal, const std::vector<Terms>& solutions,
                        double most_credit) {
  const int count = static_cast<int>(solutions[0].size());
  const int first = FirstCompeting(goal, count);
  Balance balance{Multipliers(goal, count), kNever};
  Multipliers& found = balance.multipliers;
  double unit = kNever;
  for (const Terms& terms : solutions)
    unit = std::min(unit, goal.Objective(terms));
  if (unit <= 0) unit = 1;
  std::vector<std::vector<double>> rows;
  for (const Terms& terms : solutions) {
    std::vector<double>& row = rows.emplace_back(1, 1);
    for (int t = 0; t < count; ++t) {
      row.push_back(goal.Competes(t) ? (terms[first] - terms[t]) / unit
                    : goal.IsPeak(t) ? 1 - terms[t] / goal.cap
                                     : 0);
    }
    row.push_back(found.Value(terms) / unit);
  }
  for (const bool competes : {true, false}) {
    std::vector<double>& row = rows.emplace_back(1, 0);
    for (int t = 0; t < count; ++t)
      row.push_back(goal.Competes(t) == competes ? 1 : 0);
    row.push_back(competes ? 1 : most_credit / unit);
  }
  const Tableau tableau(std::move(rows));
  double left = 1;
  for (int t = 0; t < count; ++t) {
    const double amount = tableau.Variable(1 + t);
    if (goal.Competes(t)) {
      const double taken = std::min(amount, left);
      left -= taken;
      found.weights[t] += taken;
      found.weights[first] = std::max(found.weights[first] - taken, 0.0);
    } else if (goal.IsPeak(t)) {
      found.weights[t] = amount * unit / goal.cap;
      found.credit += amount * unit;
    }
  }
  for (size_t i = 0; i < solutions.size(); ++i) {
    balance.value = std::min(balance.value, found.Value(solutions[i]));
    balance.shares.push_back(tableau.ShadowPrice(i));
  }
  return balance;
}

}  // namespace shardwise
