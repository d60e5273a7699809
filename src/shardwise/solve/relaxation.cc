#include "shardwise/solve/relaxation.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace shardwise {
namespace {

constexpr float kBarred = std::numeric_limits<float>::infinity();
// What a number costs outside the vectorised loop, and a message besides.
constexpr int kScalarWork = 6;
constexpr int kMessageWork = 500;

// In four chains, since one would wait for each comparison.
template <typename Pick>
float Extreme(const float* values, size_t size, Pick pick) {
  std::array<float, 4> found;  // NOLINT(*-member-init)
  found.fill(values[0]);
  size_t i = 0;
  for (; i + 4 <= size; i += 4) {
    for (int lane = 0; lane < 4; ++lane)
      found[lane] = pick(found[lane], values[i + lane]);
  }
  for (; i < size; ++i) found[0] = pick(found[0], values[i]);
  return pick(pick(found[0], found[1]), pick(found[2], found[3]));
}

float Least(const float* values, size_t size) {
  return Extreme(values, size, [](float a, float b) { return a < b ? a : b; });
}

float Most(const float* values, size_t size) {
  return Extreme(values, size, [](float a, float b) { return a > b ? a : b; });
}

void Lower(float* __restrict out, float base, float rate,
           const float* __restrict row, int size) {
  for (int j = 0; j < size; ++j) {
    const float cost = base + rate * row[j];
    out[j] = out[j] < cost ? out[j] : cost;
  }
}

}  // namespace

void Relaxation::Start(Weighing& weighing) {
  weighing_ = &weighing;
  const Problem& problem = weighing.problem();
  // What was ruled out under another weighing may be open under this one.
  for (size_t m = 0; m + 1 < starts_.size(); ++m) {
    const auto message =
        absl::MakeSpan(&messages_[starts_[m]], starts_[m + 1] - starts_[m]);
    float most = 0;
    for (const float cost : message)
      most = cost == kBarred ? most : std::max(most, cost);
    for (float& cost : message) cost = std::min(cost, most);
  }
  for (size_t l = starts_.size() / 2; l < problem.links.size(); ++l) {
    for (const Problem::End end : problem.links[l].ends) {
      starts_.push_back(starts_.back() +
                        problem.variables[end.variable].states.size() *
                            problem.links[l].table->size);
    }
  }
  messages_.resize(starts_.back());
}

void Relaxation::Inherit(const Relaxation& other,
                         const std::vector<int>& places) {
  std::vector<float> counts(places.size());
  for (const int place : places) ++counts[place];
  for (int l = 0; l < std::ssize(places); ++l) {
    if (places[l] >= std::ssize(other.starts_) / 2) continue;
    const float* from = &other.messages_[other.MessageAt(places[l], 0)];
    for (size_t i = MessageAt(l, 0); i < MessageAt(l + 1, 0); ++i)
      messages_[i] = *from++ / counts[places[l]];
  }
}

template <typename T>
void Relaxation::AddMessage(Weighing::Arm arm, absl::Span<T> costs) const {
  const Problem::Link& link = weighing_->problem().links[arm.link];
  const std::vector<int>& layouts =
      weighing_->problem().LayoutsAt(link.ends[arm.side]);
  const float* message = &messages_[MessageAt(arm.link, arm.side)];
  for (T* cost = costs.begin(); cost != costs.end();
       message += link.table->size) {
    for (const int layout : layouts) *cost++ += message[layout];
  }
}

std::vector<float> Relaxation::Beliefs(int variable) const {
  std::vector<float> beliefs(weighing_->costs(variable).begin(),
                             weighing_->costs(variable).end());
  for (const Weighing::Arm arm : weighing_->arms(variable))
    AddMessage(arm, absl::MakeSpan(beliefs));
  return beliefs;
}

// Lowers `out` to the cheapest way from any layout of `merged_`.
void Relaxation::Spread(const float* rows, int size, float rate, float* out) {
  const float least = Least(merged_.data(), size);
  if (least == kBarred) return;
  if (rate == 0) {
    for (int j = 0; j < size; ++j) out[j] = std::min(out[j], least);
    return;
  }
  const auto take = [&](ptrdiff_t i) {
    Lower(out, merged_[i], rate, rows + i * size, size);
    work_ += size;
  };
  take(absl::c_find(merged_, least) - merged_.begin());
  const float most = Most(out, size);
  for (int i = 0; i < size; ++i) {
    if (merged_[i] < most) take(i);
  }
}

// Hands `share` of the beliefs to the link, and its least costs to the other
// end. Returns the constant that is left over.
float Relaxation::Send(int variable, Weighing::Arm arm, float least,
                       float share) {
  const Problem& problem = weighing_->problem();
  const Problem::Link& link = problem.links[arm.link];
  const int size = link.table->size;
  const size_t own = problem.variables[variable].states.size();
  const size_t theirs = problem.variables[arm.other].states.size();
  offered_.assign(own * size, kBarred);
  const float* belief = beliefs_.data();
  for (size_t s = 0; s < own; ++s) {
    float* offered = &offered_[s * size];
    for (const int layout : problem.LayoutsAt(link.ends[arm.side]))
      offered[layout] = std::min(offered[layout], *belief++);
  }
  const float* back = &messages_[MessageAt(arm.link, arm.side)];
  for (size_t i = 0; i < offered_.size(); ++i) {
    const float held = back[i] < kBarred ? back[i] : 0;
    offered_[i] = share * (offered_[i] - least) - held;
  }
  const Weighing::Rates& rates = weighing_->rates(arm.link);
  const auto column = [&](const Weighing::Grid& grid, size_t t) {
    std::array<float, kNumStates> found{};
    for (size_t s = 0; s < own; ++s)
      found[s] = static_cast<float>(arm.side == 0 ? grid[s][t] : grid[t][s]);
    return found;
  };
  float* const message = &messages_[MessageAt(arm.link, 1 - arm.side)];
  for (size_t t = 0; t < theirs; ++t) {
    float* out = message + t * size;
    auto prices = column(rates.price, t);
    if (t > 0 && prices == column(rates.price, t - 1)) {
      std::copy_n(out - size, size, out);
      continue;
    }
    std::fill_n(out, size, kBarred);
    for (size_t s = 0; s < own; ++s) {
      const float rate = prices[s];
      if (rate == kBarred) continue;
      merged_.assign(size, kBarred);
      for (size_t alike = s; alike < own; ++alike) {
        if (prices[alike] != rate) continue;
        prices[alike] = kBarred;
        Lower(merged_.data(), 0, 1, &offered_[alike * size], size);
      }
      Spread(link.table->rows[arm.side].data(), size, rate, out);
    }
  }
  for (size_t t = 0; t < theirs; ++t) {
    for (size_t s = 0; s < own; ++s) {
      const float rebate = column(rates.rebate, t)[s];
      if (rebate == 0 || column(rates.price, t)[s] == kBarred) continue;
      for (int j = 0; j < size; ++j) {
        message[t * size + j] =
            std::min(message[t * size + j],
                     offered_[s * size + j] -
                         rebate * static_cast<float>(link.table->bytes[j]));
      }
    }
  }
  const float constant = Least(message, theirs * size);
  for (size_t j = 0; constant < kBarred && j < theirs * size; ++j)
    message[j] -= constant;
  work_ += static_cast<double>(
      kMessageWork + kScalarWork * (2 * beliefs_.size() + offered_.size()));
  return constant;
}

double Relaxation::Pass(bool forward, double slack, Barred& barred) {
  const int count = static_cast<int>(weighing_->problem().variables.size());
  double bound = 0;
  for (int step = 0; step < count && bound < kNever; ++step) {
    const int v = forward ? step : count - 1 - step;
    const auto& arms = weighing_->arms(v);
    beliefs_.assign(weighing_->costs(v).begin(), weighing_->costs(v).end());
    size_t ahead = 0;
    for (const Weighing::Arm arm : arms) {
      AddMessage(arm, absl::MakeSpan(beliefs_));
      ahead += (arm.other > v) == forward ? 1 : 0;
    }
    const float least = Least(beliefs_.data(), beliefs_.size());
    if (least == kBarred) return kNever;
    bound += least;
    for (int x = 0; slack < kNever && x < std::ssize(beliefs_); ++x) {
      if (beliefs_[x] == kBarred || beliefs_[x] - least <= slack) continue;
      beliefs_[x] = kBarred;
      weighing_->Bar(v, x);
      barred.resize(weighing_->start(count));
      barred[weighing_->start(v) + x] = true;
    }
    const float share =
        1 / static_cast<float>(std::max({ahead, arms.size() - ahead, 1UL}));
    for (const Weighing::Arm arm : arms) {
      if ((arm.other > v) == forward) bound += Send(v, arm, least, share);
    }
  }
  return bound;
}

double Relaxation::Sweep(double slack, Barred& barred) {
  if (Pass(/*forward=*/true, slack, barred) == kNever) return kNever;
  return Pass(/*forward=*/false, kNever, barred);
}

Assignment Relaxation::Round() const {
  Assignment values;
  std::vector<double> costs;
  for (int v = 0; v < std::ssize(weighing_->problem().variables); ++v) {
    costs.assign(weighing_->costs(v).begin(), weighing_->costs(v).end());
    for (const Weighing::Arm arm : weighing_->arms(v)) {
      if (arm.other > v) {
        AddMessage(arm, absl::MakeSpan(costs));
      } else {
        weighing_->AddLinkCosts(arm, values[arm.other], absl::MakeSpan(costs));
      }
    }
    auto best = absl::c_min_element(costs) - costs.begin();
    if (costs[best] == kNever) {
      const std::vector<float> beliefs = Beliefs(v);
      best = absl::c_min_element(beliefs) - beliefs.begin();
    }
    values.push_back(static_cast<int>(best));
  }
  return values;
}

}  // namespace shardwise
