// What the norms over rows share with those over channels.
#ifndef SHARDWISE_RULES_NORM_H_
#define SHARDWISE_RULES_NORM_H_

#include <string>
#include <utility>
#include <vector>

#include "shardwise/rule/entry.h"

namespace shardwise {

// x, in groups of `width` elements that each have a mean and a variance.
struct Groups {
  Groups(Rule& r, const Dims& dims, Dims groups, Dims weights, bool are_rows);

  // The mean, and the variance.
  std::pair<Tensor, Tensor> Moments(Rule& r) const;
  // Makes out from those, and from the inputs weight and bias.
  void Standardize(Rule& r, std::pair<Tensor, Tensor> moments) const;
  // Declares the whole of the gradient op. If the moments are `given`, they do
  // not depend on x.
  void Differentiate(Rule& r, bool given = false) const;

  Tensor x;
  Tensor weight;
  Tensor bias;
  Dims all;
  Dims kept;
  Dims affine;  // Those of the weight and the bias.
  double width;
  DType statistic;
  bool by_rows;  // Devices may tune those kernels, for matrices.
};

// Makes it an entry whose gradient op is declared by Groups::Differentiate.
Entry Standardizing(const char* name, absl::string_view inputs,
                    absl::string_view outputs, const Entry::Declarer& declare,
                    const std::vector<AttrDef>& attrs);

}  // namespace shardwise

#endif  // SHARDWISE_RULES_NORM_H_
