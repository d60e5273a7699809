// References for the norms over channels, and their gradients.
#include <cmath>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::channel_norm_references {
namespace {

using Input = Example::Input;

// For each element of x, its channel and the statistic that it counts toward.
struct Members {
  explicit Members(const ReferenceCall& call) {
    const Shape& x = call.input("x")->shape;
    const size_t dim = call.attr<std::string>("data_format").starts_with("NC")
                           ? 1
                           : x.size() - 1;
    const bool by_batch = call.call().op->name.starts_with("batch");
    const auto groups = static_cast<int64_t>(
        NumberAttr(call, "num_groups", static_cast<double>(x[dim])));
    channels = x[dim];
    statistics = by_batch ? Shape{groups} : Shape{x[0], groups};
    ForEachIndex(x, [&](const Shape& i) {
      channel.push_back(i[dim]);
      group.push_back((by_batch ? 0 : i[0] * groups) +
                      i[dim] * groups / channels);
    });
    count = static_cast<double>(group.size()) /
            static_cast<double>(NumElements(statistics));
    given = by_batch && NumberAttr(call, "use_global_stats",
                                   call.attr<bool>("training") ? 0 : 1) != 0;
  }

  Ints channel;
  Ints group;
  int64_t channels;
  Shape statistics;
  double count;
  bool given;
};

double Or(const Values* values, int64_t index, double absent) {
  return values != nullptr ? values->data[index] : absent;
}

void Norm(ReferenceCall& call) {
  const Members of(call);
  Values x = *call.input("x");
  Values mean =
      of.given ? *call.input("running_mean") : Values::Zeros(of.statistics);
  Values variance = of.given ? *call.input("running_var") : mean;
  if (!of.given) {
    for (size_t i = 0; i < x.data.size(); ++i)
      mean.data[of.group[i]] += x.data[i] / of.count;
    for (double& value : mean.data) value *= 1 + call.Noise();
    for (size_t i = 0; i < x.data.size(); ++i)
      variance.data[of.group[i]] +=
          std::pow(x.data[i] - mean.data[of.group[i]], 2) / of.count;
  }
  for (size_t i = 0; i < x.data.size(); ++i) {
    const int64_t g = of.group[i];
    x.data[i] = (x.data[i] - mean.data[g]) /
                    std::sqrt(variance.data[g] + call.attr<double>("epsilon")) *
                    Or(call.input("weight"), of.channel[i], 1) +
                Or(call.input("bias"), of.channel[i], 0);
  }
  const auto update = [&](const char* name, const Values* running,
                          Values fresh) {
    const auto momentum = call.attr<double>("momentum");
    for (size_t c = 0; running != nullptr && !of.given && c < fresh.data.size();
         ++c)
      fresh.data[c] =
          momentum * running->data[c] + (1 - momentum) * fresh.data[c];
    call.Set(name, std::move(fresh));
  };
  update("mean_out", call.input("running_mean"), mean);
  update("variance_out", call.input("running_var"), variance);
  call.Set("out", std::move(x));
  call.Set("mean", std::move(mean));
  call.Set("variance", std::move(variance));
}

void NormGrad(ReferenceCall& call) {
  const Members of(call);
  Values x = *call.input("x");
  Values x_grad = *call.input("out_grad");
  Values weight_grad = Values::Zeros({of.channels});
  Values bias_grad = weight_grad;
  Values shift = Values::Zeros(of.statistics);
  Values stretch = shift;
  const auto inverse = [&](size_t i) {
    return std::pow(call.input("variance")->data[of.group[i]] +
                        call.attr<double>("epsilon"),
                    -0.5);
  };
  for (size_t i = 0; i < x.data.size(); ++i) {
    x.data[i] =
        (x.data[i] - call.input("mean")->data[of.group[i]]) * inverse(i);
    weight_grad.data[of.channel[i]] += x_grad.data[i] * x.data[i];
    bias_grad.data[of.channel[i]] += x_grad.data[i];
    x_grad.data[i] *= Or(call.input("weight"), of.channel[i], 1);
    shift.data[of.group[i]] += x_grad.data[i] / of.count * (1 + call.Noise());
    stretch.data[of.group[i]] += x_grad.data[i] / of.count * x.data[i];
  }
  for (size_t i = 0; i < x.data.size(); ++i) {
    if (!of.given)
      x_grad.data[i] -=
          shift.data[of.group[i]] + x.data[i] * stretch.data[of.group[i]];
    x_grad.data[i] *= inverse(i);
  }
  call.Set("x_grad", std::move(x_grad));
  call.Set("weight_grad", std::move(weight_grad));
  call.Set("bias_grad", std::move(bias_grad));
}

std::vector<Example> BatchExamples(const Sizes& sizes, DType dtype) {
  const auto [n, c, s, a, b] = sizes;
  const Input wide{{a}, Accumulator(dtype)};
  return {{{Input{{n + 1, a, b + 1}}, wide, wide, wide, wide},
           {{"training", true}}},
          {{Input{{s, a}}, wide, wide, Input{{a}}},
           {{"data_format", "NHWC"}, {"epsilon", 0.5}}}};
}

std::vector<Example> GroupExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, c, s, a, b] = sizes;
  return {Shaped({{n, 2 * a, b + 1}, {2 * a}, {2 * a}}, {{"num_groups", a}}),
          Shaped({{1, 2, s + 2}},
                 {{"num_groups", int64_t{1}}, {"data_format", "NLC"}})};
}

std::vector<Example> InstanceExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, c, s, a, b] = sizes;
  return {Shaped({{a, b, s + 2}, {b}, {b}})};
}

// A gradient op lacks the running statistics, which do not matter to the saved
// ones unless they are those.
void SaveMoments(const OpCall& call, ValueList& inputs) {
  ValueList results(call.declaration.tensors.size());
  ReferenceCall forward(call, inputs, results);
  if (Members(forward).given) return;
  Norm(forward);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int id = call.declaration.inputs[i];
    if (id != kAbsent && results[id]) inputs[i] = results[id];
  }
}

References Table() {
  References table;
  for (const auto& [op, examples] : {std::pair(+"batch_norm", &BatchExamples),
                                     {"group_norm", GroupExamples},
                                     {"instance_norm", InstanceExamples}}) {
    AddPair(
        table, op,
        {Norm, examples, nullptr, Within({Domain::kPositive}, "running_var")},
        {.compute = NormGrad,
         .domain = Within({Domain::kPositive}, "variance"),
         .prepare = SaveMoments});
  }
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::channel_norm_references
