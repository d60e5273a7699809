// References for roi_align and its gradient.
#include <algorithm>
#include <cmath>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::roi_align_references {
namespace {

using Input = Example::Input;

// The pixels along one dim that bin `bin` of `bins` reads, with their weights.
std::vector<std::pair<int64_t, double>> Reads(ReferenceCall& call, double from,
                                              double to, int64_t bin,
                                              int64_t bins, int64_t pixels) {
  const bool aligned = call.attr<bool>("aligned");
  const auto scale = call.attr<double>("spatial_scale");
  const double side = (to - from) * scale;
  const double width =
      (aligned ? side : std::max(side, 1.0)) / static_cast<double>(bins);
  const double ratio = NumberAttr(call, "sampling_ratio");
  const double count = ratio > 0 ? ratio : std::min(std::ceil(width), 4096.0);
  const auto size = static_cast<double>(pixels);
  std::vector<std::pair<int64_t, double>> reads;
  for (int sample = 0; sample < count && pixels > 0; ++sample) {
    double at = from * scale - (aligned ? 0.5 : 0) +
                (static_cast<double>(bin) + (sample + 0.5) / count) * width;
    if (!(at >= -1 && at <= size)) continue;
    at = std::clamp(at + call.Noise() * size, 0.0, size - 1);
    const auto low = static_cast<int64_t>(at);
    const double past = at - static_cast<double>(low);
    reads.emplace_back(low, (1 - past) / count);
    reads.emplace_back(std::min(low + 1, pixels - 1), past / count);
  }
  return reads;
}

void RoiAlign(ReferenceCall& call) {
  const Shape x = InputShapeOf(call);
  const Values& boxes = *call.input("boxes");
  const Values* grad = call.input("out_grad");
  const auto size = call.attr<Ints>("output_size");
  const Shape out = {boxes.shape[0], x[1], size.front(), size.back()};
  Ints images;
  for (int64_t n = 0; const double count : call.input("boxes_num")->data)
    images.insert(images.end(),
                  static_cast<size_t>(std::clamp<double>(
                      count, 0, static_cast<double>(out[0]))),
                  n++);
  if (std::ssize(images) != out[0]) {
    call.status =
        absl::InvalidArgumentError("boxes_num does not add up to the boxes");
    return;
  }
  Values result = Values::Zeros(grad != nullptr ? x : out);
  ForEachIndex(out, [&](const Shape& i) {
    const double* box = &boxes.data[4 * i[0]];
    for (const auto& [h, down] :
         Reads(call, box[1], box[3], i[2], out[2], x[2])) {
      for (const auto& [w, across] :
           Reads(call, box[0], box[2], i[3], out[3], x[3])) {
        const Shape pixel = {images[i[0]], i[1], h, w};
        At(result, grad != nullptr ? pixel : i) +=
            down * across *
            (grad != nullptr ? At(*grad, i) : At(*call.input("x"), pixel));
      }
    }
  });
  call.Set(grad != nullptr ? "x_grad" : "out", std::move(result));
}

// Corners lie on the image, away from where a sample stops counting. Whether a
// NaN of weight 0 is read depends on rounding.
Domain Boxes(const OpCall& call, absl::string_view input) {
  const auto shape = [&](const char* name) {
    return call.declaration.tensors[call.FindTensor(name)].shape();
  };
  if (input == "boxes_num")
    return {.kind = Domain::kIndex,
            .limit = shape("boxes")[0] + 1,
            .adds_up = true};
  if (input != "boxes") return {.agreed = Domain::kFinite};
  const Shape x = shape(call.FindTensor("x") != kAbsent ? "x" : "x_grad");
  const double corners = static_cast<double>(std::min(x[2], x[3]) - 1) /
                         GetAttr<double>(call.attrs, "spatial_scale");
  return {Domain::kIndex,
          1 + static_cast<int64_t>(std::clamp(corners, 0.0, 15.0))};
}

// Most boxes that are drawn at random hold no sample, and so would show
// nothing.
void Open(const OpCall& call, ValueList& inputs) {
  std::optional<Values>& boxes =
      inputs[*OperandIndex(call.op->inputs, "boxes", "input")];
  for (size_t i = 0; boxes && i < boxes->data.size(); i += i % 2 == 0 ? 1 : 3) {
    double& start = boxes->data[i];
    double& end = boxes->data[i + 2];
    if (start > end) std::swap(start, end);
    if (start == end) start > 0 ? --start : ++end;
  }
}

std::vector<Example> Examples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, c, s, a, b] = sizes;
  const auto inputs = [](const Shape& x, int64_t boxes) {
    return std::vector<std::optional<Input>>{Input{x}, Input{{boxes, 4}},
                                             Input{{x[0]}, DType::kInt32}};
  };
  return {{inputs({2, a, 4, 5}, b),
           {{"output_size", Ints{2, 1}}, {"aligned", false}}},
          {inputs({a, 1, b + 2, 3}, 2),
           {{"output_size", Ints{2}},
            {"spatial_scale", 0.5},
            {"sampling_ratio", int64_t{2}}}}};
}

References Table() {
  References table;
  AddPair(table, "roi_align",
          {.compute = RoiAlign,
           .examples = Examples,
           .domain = Boxes,
           .prepare = Open},
          {.compute = RoiAlign, .domain = Boxes, .prepare = Open});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::roi_align_references
