// References for experts and its gradient, one choice of one token at a time.
#include <algorithm>
#include <cmath>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::experts_references {
namespace {

using Input = Example::Input;

void Experts(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const Values& ids = *call.input("ids");
  const Values& weights = *call.input("weights");
  const Values& gate_up = *call.input("gate_up");
  const Values& down = *call.input("down");
  const Values* grad = call.input("out_grad");
  const int64_t hidden = x.shape[1];
  const int64_t width = down.shape[2];
  Values out = Values::Zeros(x.shape);  // Or the gradient of x.
  Values weights_grad = Values::Zeros(weights.shape);
  Values gate_up_grad =
      Values::Zeros(grad != nullptr ? gate_up.shape : Shape());
  Values down_grad = Values::Zeros(grad != nullptr ? down.shape : Shape());
  for (int64_t i = 0; i < std::ssize(ids.data) && !call.Interrupted(); ++i) {
    const int64_t row = i / ids.shape[1] * hidden;
    const auto expert = static_cast<int64_t>(ids.data[i]);
    const double weight = weights.data[i];
    for (int64_t j = 0; j < width; ++j) {
      const int64_t gate_row = (2 * expert * width + j) * hidden;
      const int64_t up_row = gate_row + width * hidden;
      const auto column = [&](int64_t c) {
        return (expert * hidden + c) * width + j;
      };
      double gate = 0;
      double up = 0;
      double back = 0;
      for (int64_t c = 0; c < hidden; ++c) {
        gate += x.data[row + c] * gate_up.data[gate_row + c];
        up += x.data[row + c] * gate_up.data[up_row + c];
        if (grad != nullptr) back += grad->data[row + c] * down.data[column(c)];
      }
      const double open = 1 / (1 + std::exp(-gate));
      const double value = gate * open * up;
      const double decay = std::exp(-std::abs(gate));
      const double slope = open * (1 + call.Noise()) +
                           gate * decay / ((1 + decay) * (1 + decay));
      const double gate_grad = weight * back * up * slope;
      const double up_grad = weight * back * gate * open;
      weights_grad.data[i] += back * value;
      for (int64_t c = 0; c < hidden; ++c) {
        if (grad == nullptr) {
          out.data[row + c] += weight * value * down.data[column(c)];
          continue;
        }
        out.data[row + c] += gate_grad * gate_up.data[gate_row + c] +
                             up_grad * gate_up.data[up_row + c];
        gate_up_grad.data[gate_row + c] += gate_grad * x.data[row + c];
        gate_up_grad.data[up_row + c] += up_grad * x.data[row + c];
        down_grad.data[column(c)] += weight * value * grad->data[row + c];
      }
    }
  }
  call.Set(grad == nullptr ? "out" : "x_grad", std::move(out));
  call.Set("weights_grad", std::move(weights_grad));
  call.Set("gate_up_grad", std::move(gate_up_grad));
  call.Set("down_grad", std::move(down_grad));
}

Domain Routes(const OpCall& call, absl::string_view input) {
  if (input != "ids") return {.agreed = Domain::kNanToo};
  return {Domain::kIndex,
          call.declaration.tensors[call.FindTensor("down")].dims[0].size};
}

std::vector<Example> ExpertsExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [t, e, f, h, k] = sizes;
  return {{{Input{{t, h}}, Input{{t, k}, DType::kInt64}, Input{{t, k}},
            Input{{e, 2 * f, h}}, Input{{e, h, f}}}},
          {{Input{{e, k}}, Input{{e, 1}, DType::kInt32},
            Input{{e, 1}, DType::kFloat32}, Input{{t + 1, 2 * h, k}},
            Input{{t + 1, k, h}}}}};
}

References Table() {
  References table;
  AddPair(table, "experts", {Experts, ExpertsExamples, nullptr, Routes},
          {Experts, nullptr, nullptr, Routes});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::experts_references
