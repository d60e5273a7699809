// Ties the variables that have the same surroundings, as those of a model's
// repeated layers do. The folded problem has the terms of the whole.
#ifndef SHARDWISE_SOLVE_FOLDING_H_
#define SHARDWISE_SOLVE_FOLDING_H_

#include <vector>

#include "shardwise/solve/problem.h"

namespace shardwise {

class Folding {
 public:
  explicit Folding(const Problem& whole);

  // After the whole has gained terms. Its links keep their places.
  void Refresh();

  const Problem& folded() const { return folded_; }
  // For each link of the whole, its place among the folded ones.
  const std::vector<int>& link_places() const { return link_places_; }
  bool Ties(const Assignment& whole) const;
  Assignment Unfold(const Assignment& values) const;

 private:
  const Problem& whole_;
  std::vector<int> classes_;
  std::vector<int> link_places_;
  Problem folded_;
};

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_FOLDING_H_
