// A lower bound on a weighing's cost, by sequential tree-reweighted message
// passing (Kolmogorov, 2006). Messages only shift cost between variables and
// links, so the bound holds whatever they start as.
#ifndef SHARDWISE_SOLVE_RELAXATION_H_
#define SHARDWISE_SOLVE_RELAXATION_H_

#include <vector>

#include "shardwise/solve/weighing.h"

namespace shardwise {

class Relaxation {
 public:
  // Goes on from its present messages. The problem may have gained links.
  void Start(Weighing& weighing);
  void Forget() { messages_.assign(messages_.size(), 0); }
  // Takes for each link an equal share of what `other` has for `places[link]`.
  void Inherit(const Relaxation& other, const std::vector<int>& places);

  // Passes messages there and back, and returns the bound. It bars the values
  // that would cost more than `slack` above the bound of the sweep before.
  double Sweep(double slack, Barred& barred);

  // The cost of each value, with what its neighbours have to say about it.
  std::vector<float> Beliefs(int variable) const;
  // Each variable's best value, given those before it.
  Assignment Round() const;

  // About the numbers that it has added up so far.
  double work() const { return work_; }

 private:
  // By the place of the receiver's state, then by layout.
  size_t MessageAt(int link, int side) const {
    return starts_[2 * link + side];
  }
  template <typename T>
  void AddMessage(Weighing::Arm arm, absl::Span<T> costs) const;
  double Pass(bool forward, double slack, Barred& barred);
  float Send(int variable, Weighing::Arm arm, float least, float share);
  void Spread(const float* rows, int size, float rate, float* out);

  Weighing* weighing_ = nullptr;
  std::vector<size_t> starts_ = {0};
  std::vector<float> messages_;
  std::vector<float> beliefs_;
  std::vector<float> offered_;
  std::vector<float> merged_;
  double work_ = 0;
};

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_RELAXATION_H_
