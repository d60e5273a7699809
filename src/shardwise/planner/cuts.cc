#include "shardwise/planner/cuts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace shardwise {
namespace {

// So high a power that the slowest stage all but decides.
constexpr int kSteepness = 16;
// Chunks of unlike sizes would stall an interleaved schedule.
constexpr double kWeightOfAChunk = 0.02;
// How many cuts in a row may move together.
constexpr int kMostShifted = 32;

class Balancer {
 public:
  Balancer(const std::vector<double>& layers, int chunks,
           const std::vector<double>& drags)
      : drags_(drags),
        count_(chunks * static_cast<int>(drags.size())),
        sums_{0} {
    const double total = std::accumulate(layers.begin(), layers.end(), 0.0);
    for (const double layer : layers)
      sums_.push_back(sums_.back() + (total > 0 ? layer / total : 0));
  }

  std::vector<int> Run() const {
    std::vector<int> cuts = Proportional();
    for (double least = Unevenness(cuts), before = 2 * least; least < before;) {
      before = least;
      for (int first = 1; first < count_; ++first) {
        for (const int step : {-1, 1}) Shift(cuts, first, step, least);
      }
    }
    cuts.pop_back();
    return cuts;
  }

 private:
  // Here and below, the cuts end with the number of layers.
  std::vector<int> Proportional() const {
    std::vector<double> goals = {0};
    for (int chunk = 0; chunk < count_; ++chunk)
      goals.push_back(goals.back() + 1 / drags_[chunk % drags_.size()]);
    const int layers = static_cast<int>(sums_.size()) - 1;
    std::vector<int> cuts = {0};
    for (int chunk = 1; chunk < count_; ++chunk) {
      const double goal = goals[chunk] / goals.back();
      int cut = cuts.back() + 1;
      while (cut < layers - count_ + chunk &&
             sums_[cut] + sums_[cut + 1] < 2 * goal)
        ++cut;
      cuts.push_back(cut);
    }
    cuts.push_back(layers);
    return cuts;
  }

  double Unevenness(const std::vector<int>& cuts) const {
    std::vector<double> loads(drags_.size());
    double unevenness = 0;
    for (int chunk = 0; chunk < count_; ++chunk) {
      if (cuts[chunk] >= cuts[chunk + 1])
        return std::numeric_limits<double>::infinity();
      const double size = sums_[cuts[chunk + 1]] - sums_[cuts[chunk]];
      loads[chunk % loads.size()] += size;
      unevenness += kWeightOfAChunk * size * size * count_;
    }
    double power = 0;
    for (size_t stage = 0; stage < loads.size(); ++stage)
      power += std::pow(loads[stage] * drags_[stage], kSteepness);
    return unevenness + std::pow(power, 1.0 / kSteepness) *
                            static_cast<double>(loads.size());
  }

  // Hands a layer on from chunk to chunk, as far as that helps most.
  void Shift(std::vector<int>& cuts, int first, int step, double& least) const {
    std::vector<int> moved = cuts;
    for (int last = first; last < std::min(count_, first + kMostShifted);
         ++last) {
      moved[last] += step;
      if (const double now = Unevenness(moved); now < least * (1 - 1e-9))
        std::tie(least, cuts) = std::pair(now, moved);
    }
  }

  const std::vector<double>& drags_;
  const int count_;
  std::vector<double> sums_;  // Of the layers before each, as parts of all.
};

}  // namespace

std::vector<double> Loads(const std::vector<double>& layers,
                          const std::vector<int>& cuts, int stages) {
  std::vector<double> loads(stages);
  for (size_t chunk = 0; chunk < cuts.size(); ++chunk) {
    loads[chunk % stages] += std::accumulate(
        layers.begin() + cuts[chunk],
        chunk + 1 < cuts.size() ? layers.begin() + cuts[chunk + 1]
                                : layers.end(),
        0.0);
  }
  return loads;
}

std::vector<int> EvenCuts(const std::vector<double>& layers, int chunks,
                          const std::vector<double>& drags) {
  return Balancer(layers, chunks, drags).Run();
}

}  // namespace shardwise
