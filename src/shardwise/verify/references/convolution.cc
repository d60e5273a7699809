// References for the convolutions and their gradients.
#include <algorithm>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::convolution_references {
namespace {

// A convolution links each of its places with some pixels of an image. A
// transposed one has the same links, from x's places to out's pixels.
struct Geometry {
  Geometry(const ReferenceCall& call, bool transposed) {
    const Shape& x = call.input("x")->shape;
    const Shape& weight = call.input("weight")->shape;
    channels_first = call.attr<std::string>("data_format").starts_with("NC");
    const auto pad = call.attr<Ints>("padding");
    const bool same = call.attr<std::string>("padding") == "SAME";
    for (size_t d = 0; d + 2 < x.size(); ++d) {
      const auto own = [&](const char* name) {
        const auto all = call.attr<Ints>(name);
        return all.empty() ? 0 : all[d % all.size()];
      };
      const int64_t size = x[d + (channels_first ? 2 : 1)];
      stride.push_back(own("stride"));
      dilation.push_back(same ? 1 : own("dilation"));
      const int64_t reach = dilation[d] * (weight[2 + d] - 1) + 1;
      const bool paired = pad.size() == 2 * (x.size() - 2);
      int64_t padding =
          paired ? pad[2 * d] + pad[2 * d + 1] : 2 * own("padding");
      if (same)
        padding = std::max<int64_t>(
            ((size + stride[d] - 1) / stride[d] - 1) * stride[d] + reach - size,
            0);
      before.push_back(paired ? pad[2 * d] : padding / 2);
      places.push_back(transposed ? size
                                  : (size + padding - reach) / stride[d] + 1);
      pixels.push_back(!transposed ? size
                       : own("output_size") > 0
                           ? own("output_size")
                           : (size - 1) * stride[d] + reach - padding +
                                 own("output_padding"));
    }
  }

  Shape Laid(int64_t n, int64_t channel, Shape space) const {
    space.insert(channels_first ? space.begin() : space.end(), channel);
    space.insert(space.begin(), n);
    return space;
  }

  bool channels_first;
  Shape stride, dilation, before, places, pixels;  // NOLINT(*-isolate-*)
};

void Conv(ReferenceCall& call) {
  const bool transposed =
      call.call().op->name.find("transpose") != std::string::npos;
  const Geometry g(call, transposed);
  const Values& x = *call.input("x");
  const Values& weight = *call.input("weight");
  const Values* bias = call.input("bias");
  const Values* grad = call.input("out_grad");
  const auto groups = call.attr<int64_t>("groups");
  const int64_t channels =
      transposed ? groups * weight.shape[1] : weight.shape[0];
  Values out = Values::Zeros(
      g.Laid(x.shape[0], channels, transposed ? g.pixels : g.places));
  Values x_grad = Values::Zeros(x.shape);
  Values weight_grad = Values::Zeros(weight.shape);
  Values bias_grad = Values::Zeros({channels});
  ForEachIndex(out.shape, [&](const Shape& i) {
    const int64_t channel = g.channels_first ? i[1] : i.back();
    if (bias != nullptr) At(out, i) = bias->data[channel];
    if (grad != nullptr) bias_grad.data[channel] += At(*grad, i);
  });
  Shape batch = g.places;
  batch.push_back(x.shape[0]);
  ForEachIndex(batch, [&](const Shape& i) {
    if (call.Interrupted()) return;
    ForEachIndex(weight.shape, [&](const Shape& tap) {
      Shape at;
      bool within = true;
      for (size_t d = 0; d < g.places.size(); ++d) {
        at.push_back(i[d] * g.stride[d] + tap[2 + d] * g.dilation[d] -
                     g.before[d]);
        within = within && at[d] >= 0 && at[d] < g.pixels[d];
      }
      const Shape place =
          g.Laid(i.back(), tap[0], Shape(i.begin(), i.end() - 1));
      const Shape pixel = g.Laid(
          i.back(),
          tap[0] / (weight.shape[0] / groups) * weight.shape[1] + tap[1], at);
      const Shape& from = transposed ? place : pixel;
      const Shape& to = transposed ? pixel : place;
      // The padding is zeros, which make NaN of an infinity.
      const bool reads = within || transposed;
      const bool writes = within || !transposed;
      const double value = reads ? At(x, from) : 0;
      const double change = grad != nullptr && writes ? At(*grad, to) : 0;
      if (writes) At(out, to) += value * At(weight, tap);
      if (reads) At(x_grad, from) += change * At(weight, tap);
      At(weight_grad, tap) += value * change;
    });
  });
  call.Set("out", std::move(out));
  call.Set("x_grad", std::move(x_grad));
  call.Set("weight_grad", std::move(weight_grad));
  call.Set("bias_grad", std::move(bias_grad));
}

std::vector<Example> VolumeExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, c, o, a, b] = sizes;
  return {Shaped({{1, b + 1, 2, 3, a}, {2, a, 2, 1, 2}, {2}},
                 {{"stride", Ints{1, 1, 2}},
                  {"padding", Ints{1, 0, 1}},
                  {"data_format", "NDHWC"}})};
}

std::vector<Example> TransposedExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, c, o, a, b] = sizes;
  return {
      Shaped({{1, a, b + 1, 2}, {a, 2, 3, 1}, {2}},
             {{"stride", Ints{2, 3}},
              {"padding", Ints{1, 0}},
              {"output_padding", Ints{1, 2}}}),
      Shaped({{2, 2, b, a}, {a, 1, 2, 2}},
             {{"groups", a}, {"dilation", Ints{2}}, {"data_format", "NHWC"}})};
}

std::vector<Example> Examples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, c, o, a, b] = sizes;
  return {Shaped({{n, c, 3, 2}, {o, c, 2, 2}, {o}}, {{"padding", Ints{1, 0}}}),
          Shaped({{1, 4, 3, 2 * a}, {2 * a, 2, 2, 1}},
                 {{"groups", a},
                  {"stride", Ints{2, 1}},
                  {"dilation", Ints{2}},
                  {"padding", Ints{0, 1, 1, 0}},
                  {"data_format", "NHWC"}}),
          Shaped({{a, b, 3, 4}, {b, 1, 3, 2}, {b}},
                 {{"groups", b}, {"stride", Ints{2}}, {"padding", "SAME"}}),
          // Some ranks read nothing but padding.
          Shaped({{1, 2, 1, 1}, {1, 2, 1, 1}, {1}}, {{"padding", Ints{2, 0}}})};
}

References Table() {
  References table;
  AddPair(table, "conv2d", {Conv, Examples, Exact}, {Conv, nullptr, Exact});
  AddPair(table, "conv3d", {Conv, VolumeExamples, Exact},
          {Conv, nullptr, Exact});
  AddPair(table, "conv2d_transpose", {Conv, TransposedExamples, Exact},
          {Conv, nullptr, Exact});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::convolution_references
