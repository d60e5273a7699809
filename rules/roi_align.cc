// roi_align averages bilinear samples of each box. It is linear in x, so a rank
// that holds only some images or pixels gives a partial sum.
#include <algorithm>

#include "shardwise/rule/entry.h"

namespace shardwise::roi_align_rules {
namespace {

// Along each side of a bin.
constexpr int64_t kMostSamples = 1024;

// Where the elements of `bins` sample `image`, and with what weights. The
// inputs after the first are boxes and boxes_num.
class Samples {
 public:
  Samples(Scope& s, int image, int bins) : s_(s) {
    picks.push_back({s.label(image, 0), Images()});
    for (const int dim : {2, 3})
      AddDim(s.label(image, dim), s.label(bins, dim), 3 - dim);
  }

  Picks picks;
  Expr weight;

 private:
  Expr Images() {
    const Label boxes = s_.label(1, 0);
    std::vector<int64_t> ends = s_.Read(s_[2], {s_.label(2, 0)});
    int64_t total = 0;
    for (int64_t& end : ends)
      end = total =
          end < 0 || end > boxes.size - total ? boxes.size + 1 : total + end;
    if (total != boxes.size)
      s_.Fail("boxes_num must have counts that add up to the ", boxes.size,
              " boxes");
    std::vector<double> images;
    for (const int64_t box : s_.Read(s_.Position({boxes}), {boxes}))
      images.push_back(static_cast<double>(std::ranges::upper_bound(ends, box) -
                                           ends.begin()));
    return s_.Table({boxes}, DType::kInt64, images);
  }

  // A box is (x1, y1, x2, y2), and this dim starts at `corner` of those.
  void AddDim(Label pixels, Label bins, int corner) {
    const bool aligned = s_.attr<bool>("aligned");
    const auto edge = [&](int i) {
      return s_.At(s_[1], {s_.label(1, 1)}, i) * s_.Scalar("spatial_scale");
    };
    const auto counted = [&](Label label) {
      return Cast(s_.Position({label}), s_[1].type());
    };
    const Expr side = edge(corner + 2) - edge(corner);
    const Expr bin =
        s_.Keep((aligned ? side : Max(side, 1)) / Given(bins.size));
    const auto ratio = s_.attr<int64_t>("sampling_ratio");
    const Expr count = ratio > 0 ? Given(ratio) : -Floor(-bin);
    const int64_t most =
        ratio > 0 ? ratio : s_.Largest(Cast(count, DType::kInt64));
    if (most > kMostSamples)
      s_.Fail("a box has bins of over ", kMostSamples,
              " pixels a side; set sampling_ratio");
    const Expr sample =
        counted(s_.NewLabel(std::clamp<int64_t>(most, 1, kMostSamples)));
    const Expr is_after = counted(s_.NewLabel(2));
    const Expr at = s_.Keep(edge(corner) - (aligned ? 0.5 : 0) +
                            (counted(bins) + (sample + 0.5) / count) * bin);
    const Expr is_seen = sample < count && at >= -1 && at <= Given(pixels.size);
    const Expr last = Given(pixels.size - 1);
    const Expr within = Min(Max(at, 0), last);
    const Expr past = within - Floor(within);
    picks.push_back(
        {pixels,
         s_.Keep(Cast(Select(is_seen, Min(Floor(within) + is_after, last), -1),
                      DType::kInt64))});
    weight =
        weight *
        s_.Keep(Select(is_seen, Select(is_after, past, 1 - past) / count, 0));
  }

  Scope& s_;
};

const Kernel kAlign("roi_align", [](Scope& s) {
  const Samples samples(s, 0, Scope::kResult);
  return s.Gather(s[0], samples.picks) * samples.weight;
});
const Kernel kAlignGrad("roi_align_grad", [](Scope& s) {
  const Samples samples(s, Scope::kResult, 0);
  return s.Scatter(Reduce::kSum, s[0] * samples.weight, samples.picks);
});

void RoiAlign(Rule& r) {
  const bool forward = r.Has("x");
  const Shape x = forward ? r.shape("x") : r.ShapeAttr("x_shape");
  const auto size = r.attr<std::vector<int64_t>>("output_size");
  if (x.size() != 4)
    return r.Fail("x has shape ", ShapeText(x),
                  ", but must be [images, channels, height, width]");
  if (size.empty() || size.size() > 2 || std::ranges::min(size) < 1)
    return r.Fail("output_size is ", ShapeText(size),
                  ", but must be one or two positive numbers");
  if (r.attr<int64_t>("sampling_ratio") > kMostSamples ||
      r.attr<double>("spatial_scale") <= 0)
    r.Fail("spatial_scale must be positive, and sampling_ratio at most ",
           kMostSamples);
  const Dims n = r.Factor("n", x[0]);
  const Dims c = r.Factor("c", x[1]);
  const Dims h = r.Factor("h", x[2]);
  const Dims image = n + c + h + r.Factor("w", x[3]);
  const Dims b = r.Factor("b");
  const Dims rows = r.WholeFactor("i", size.front());
  const Dims bins = b + c + rows + r.WholeFactor("j", size.back());
  const Tensor values =
      forward ? r.Input("x", image) : r.Input("out_grad", bins);
  const Tensor boxes = r.Input("boxes", b + Unsplit(4));
  const Tensor counts = r.Input("boxes_num", Unsplit(x[0]));
  r.RequireFloat(values);
  r.SameDType({values, boxes});
  r.RequireIndex(counts);
  (forward ? r.Stage(kAlign, {values, boxes, counts}, "out", bins)
           : r.Stage(kAlignGrad, {values, boxes, counts}, "x_grad", image))
      .Terms({{values}})
      .Flops(0);
}

const Family kOps(
    "Indexing",
    {
        Entry(
            "roi_align", "x boxes boxes_num", "out", RoiAlign,
            {{.name = "output_size", .type = AttrType::kInts, .required = true},
             {"spatial_scale", AttrType::kFloat, 1.0},
             {"sampling_ratio", AttrType::kInt, int64_t{-1}},
             {.name = "aligned", .fallback = true}})
            .GradWith("x", "boxes boxes_num out_grad", "x_grad", RoiAlign)
            .Note(
                "Floats. The boxes and any dim of x may be split. A bin takes "
                "up to 1,024 samples a side. The boxes get no gradient."),
    });

}  // namespace
}  // namespace shardwise::roi_align_rules
