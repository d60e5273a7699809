// A convolution is a product of the weight with the patches of x. It splits
// over the batch, either kind of channel, the groups and space.
#include <algorithm>

#include "shardwise/rule/entry.h"

namespace shardwise::convolution_rules {
namespace {

using Ints = std::vector<int64_t>;

// So that no sum or product of sizes overflows.
constexpr int64_t kLongest = int64_t{1} << 30;

// Where each tap of the weight meets the image, for each of the places. The
// constants are the first spatial dim, and a stride, a dilation and a padding
// for each.
Picks Taps(Scope& s, int image, int weight, int places) {
  Picks picks;
  for (size_t d = 0; d + 2 < s.labels(weight).size(); ++d) {
    const auto dim =
        static_cast<int64_t>(s.constant(0) + static_cast<double>(d));
    picks.push_back(
        {s.label(image, dim),
         s.Position({s.label(places, dim)}) * s.Constant(3 * d + 1) +
             s.Position({s.label(weight, static_cast<int64_t>(d) + 2)}) *
                 s.Constant(3 * d + 2) -
             s.Constant(3 * d + 3)});
  }
  return picks;
}

// Whether a pixel is this rank's to count. Windows overlap, so each pixel goes
// with the last place whose window starts at or before it.
Expr Owns(Scope& s, int image, int places) {
  Expr owns;
  for (size_t d = 0; d + 2 < s.labels(image).size(); ++d) {
    const auto dim =
        static_cast<int64_t>(s.constant(0) + static_cast<double>(d));
    const Label held = s.label(places, dim);
    const Expr place =
        Min(Quotient(s.Position({s.label(image, dim)}) + s.Constant(3 * d + 3),
                     s.Constant(3 * d + 1)),
            Given(held.size - 1));
    owns = owns && place >= Given(held.held.start) &&
           place < Given(held.held.end());
  }
  return owns;
}

const Kernel kConv("conv", [](Scope& s, Expr x, Expr weight, Expr bias) {
  return s.Product(s.Gather(x, Taps(s, 0, 1, Scope::kResult)), weight) + bias;
});
const Kernel kSpread("conv_x_grad", [](Scope& s, Expr x, Expr weight,
                                       Expr bias) {
  const Expr spread = s.Scatter(Reduce::kSum, s.Product(x, weight),
                                Taps(s, Scope::kResult, 1, 0));
  return bias.present() ? spread + Select(Owns(s, Scope::kResult, 0), bias, 0)
                        : spread;
});
const Kernel kWeightGrad("conv_weight_grad", [](Scope& s, Expr grad, Expr x) {
  return s.Product(grad, s.Gather(x, Taps(s, 1, Scope::kResult, 0)));
});
const Kernel kPlaces("conv_places", [](Scope& /*s*/) { return Expr(1); });
const Kernel kOwnedSum("conv_owned_sum", [](Scope& s, Expr image,
                                            Expr /*places*/) {
  return s.Fold(Reduce::kSum, Select(Owns(s, 0, 1), image, 0));
});

// One number for each of `count` spatial dims.
Ints EachDim(Rule& r, absl::string_view name, size_t count, int64_t least = 1) {
  auto sizes = r.attr<Ints>(name);
  if (sizes.size() == 1) sizes.resize(count, sizes[0]);
  if (sizes.size() == count && std::ranges::min(sizes) >= least &&
      std::ranges::max(sizes) <= kLongest)
    return sizes;
  r.Fail(name, " is ", ShapeText(r.attr<Ints>(name)), ", but must be one or ",
         count, " numbers from ", least, " to 2^30");
  return Ints(count, 1);
}

// A convolution reads an image, and makes a value at each of its places. A
// transposed one has the same weight, and goes the other way.
class Convolution {
 public:
  Convolution(Rule& r, size_t spatial, bool transposed)
      : r_(r), spatial_(spatial), transposed_(transposed) {}

  void Declare() {
    const Shape& x_shape = r_.shape("x");
    const Shape& w_shape = r_.shape("weight");
    if (x_shape.size() != spatial_ + 2 || w_shape.size() != spatial_ + 2)
      return r_.Fail("x has shape ", ShapeText(x_shape), " and weight ",
                     ShapeText(w_shape), ", but each must have ", spatial_ + 2,
                     " dims");
    const int64_t channels = first_ == 1 ? x_shape.back() : x_shape[1];
    const auto groups = r_.attr<int64_t>("groups");
    if (groups < 1 || w_shape[0] % groups != 0 || channels % groups != 0 ||
        (transposed_ ? channels != w_shape[0]
                     : channels / groups != w_shape[1])) {
      return r_.Fail("weight has shape ", ShapeText(w_shape),
                     ", which does not fit ", channels, " channels in ", groups,
                     " groups");
    }
    n_ = r_.Factor("n");
    const Dims g = groups > 1 ? r_.Factor("g", groups) : Dims();
    const Dims c = r_.Factor(transposed_ ? "o" : "c", w_shape[1]);
    const Dims o =
        Merged(g + r_.Factor(transposed_ ? "c" : "o", w_shape[0] / groups));
    for (size_t d = 0; d < spatial_ && r_.ok(); ++d) AddDim(d);
    if (!r_.ok()) return;
    const Dims image = Laid(Merged(g + c), image_);
    const Dims places = Laid(o, places_);
    const Dims& out = transposed_ ? image : places;
    const Dims biased = transposed_ ? Merged(g + c) : o;
    const Tensor x = r_.Input("x", transposed_ ? places : image);
    const Tensor weight = r_.Input("weight", o + c + taps_);
    const Tensor bias = r_.Input("bias", biased);
    const Tensor grad = r_.Input("out_grad", out);
    r_.RequireFloat(x);
    r_.SameDType({x, weight, bias, grad});
    if (!grad) {
      Product(transposed_ ? kSpread : kConv, {x, weight, bias}, "out", out)
          .Terms({{x, weight}, {bias}});
      return;
    }
    Product(transposed_ ? kConv : kSpread, {grad, weight}, "x_grad",
            r_.DimsOf(x))
        .Terms({{grad, weight}});
    Product(kWeightGrad, {transposed_ ? x : grad, transposed_ ? grad : x},
            "weight_grad", r_.DimsOf(weight))
        .Terms({{grad, x}});
    if (bias) BiasGrad(grad, biased);
  }

 private:
  Dims Laid(const Dims& channel, const Dims& space, bool batched = true) const {
    const Dims n = batched ? n_ : Unsplit(1);
    return first_ == 1 ? n + space + channel : n + channel + space;
  }

  StageBuilder Product(absl::string_view kernel,
                       absl::Span<const Tensor> inputs, absl::string_view name,
                       const Dims& dims) {
    return r_.Stage(kernel, inputs, name, dims).Constants(constants_).Flops(2);
  }

  void BiasGrad(Tensor grad, const Dims& dims) {
    if (!transposed_) {
      r_.Stage("sum", {grad}, "bias_grad", dims).Terms({{grad}});
      return;
    }
    const Tensor places =
        r_.Stage(kPlaces, {}, "places", Laid(Unsplit(1), places_, false))
            .As(r_.dtype("x"))
            .Flops(0);
    r_.Stage(kOwnedSum, {grad, places}, "bias_grad", dims)
        .Constants(constants_)
        .Terms({{grad}});
  }

  // Before and after spatial dim d.
  std::pair<int64_t, int64_t> Padding(size_t d, int64_t size, int64_t reach,
                                      int64_t stride) {
    if (const auto* mode = FindAttr<std::string>(r_.attrs(), "padding")) {
      const int64_t total =
          *mode == "VALID"
              ? 0
              : std::max<int64_t>((size - 1) / stride * stride + reach - size,
                                  0);
      return {total / 2, total - total / 2};
    }
    const auto pad = r_.attr<Ints>("padding");
    const size_t n = pad.size();
    if ((n != 1 && n != spatial_ && n != 2 * spatial_) ||
        std::ranges::min(pad) < 0 || std::ranges::max(pad) > kLongest) {
      r_.Fail("padding is ", ShapeText(pad), ", but must be 1, ", spatial_,
              " or ", 2 * spatial_, " numbers from 0 to 2^30, SAME or VALID");
      return {};
    }
    return n > spatial_ ? std::pair(pad[2 * d], pad[2 * d + 1])
                        : std::pair(pad[d % n], pad[d % n]);
  }

  // The pixels that a transposed one adds after the `least` that it makes.
  int64_t Extra(size_t d, int64_t least, int64_t most) {
    int64_t extra = EachDim(r_, "output_padding", spatial_, 0)[d];
    if (FindAttr<Ints>(r_.attrs(), "output_size") != nullptr) {
      if (extra != 0) r_.Fail("give output_padding or output_size, not both");
      extra = EachDim(r_, "output_size", spatial_)[d] - least;
    }
    if (extra < 0 || extra > most || least + extra < 1) {
      r_.Fail("dim ", first_ + d, " of out would have size ", least + extra,
              ", but must be positive, and from ", least, " to ", least + most);
    }
    return extra;
  }

  void AddDim(size_t d) {
    const int64_t size = r_.shape("x")[first_ + d];
    const int64_t taps = std::min(r_.shape("weight")[2 + d], kLongest);
    const int64_t stride = EachDim(r_, "stride", spatial_)[d];
    // As in Paddle, SAME ignores the dilation.
    const int64_t dilation = r_.attr<std::string>("padding") == "SAME"
                                 ? 1
                                 : EachDim(r_, "dilation", spatial_)[d];
    const int64_t reach = (taps - 1) * dilation + 1;
    const auto [before, after] = Padding(d, size, reach, stride);
    int64_t pixels = size;
    Window window{(size + before + after - reach) / stride + 1, -before, stride,
                  taps, dilation};
    if (transposed_) {
      if (reach < 1 || reach > kLongest || size < 1 || size > kLongest)
        return r_.Fail(
            "x and the weight must each span 1 to 2^30 elements of dim ",
            first_ + d);
      pixels = (size - 1) * stride + reach - before - after;
      const int64_t extra = Extra(d, pixels, std::max(stride, dilation) - 1);
      pixels += extra;
      // Each pixel takes the bias, so each must lie in some window.
      window = {size, -before, stride, std::max(reach + extra, stride)};
    } else if (reach < 1 || reach > size + before + after) {
      r_.Fail("the weight spans ", reach, " elements of dim ", first_ + d,
              ", where x has ", size + before + after, " with its padding");
    }
    if (!r_.ok()) return;
    taps_ =
        taps_ + r_.WholeFactor(absl::StrCat("k", d), r_.shape("weight")[2 + d]);
    places_ = places_ + r_.Factor(absl::StrCat("p", d), window.size);
    image_ = image_ + Windowed({places_.back()}, pixels, window);
    for (const int64_t value : {stride, dilation, before})
      constants_.push_back(static_cast<double>(value));
  }

  Rule& r_;
  const size_t spatial_;
  const bool transposed_;
  // The first spatial dim.
  const size_t first_ =
      r_.attr<std::string>("data_format").ends_with('C') ? 1 : 2;
  Dims n_;
  Dims image_;
  Dims taps_;
  Dims places_;
  std::vector<double> constants_ = {static_cast<double>(first_)};
};

// `space` has a letter for each spatial dim.
Entry Conv(const char* name, const std::string& space,
           bool transposed = false) {
  const auto declare = [count = space.size(), transposed](Rule& r) {
    Convolution(r, count, transposed).Declare();
  };
  std::vector<AttrDef> attrs = {
      {.name = "stride",
       .type = AttrType::kInts,
       .fallback = Ints{1},
       .aliases = {"strides"}},
      {.name = "padding",
       .type = AttrType::kInts,
       .fallback = Ints{0},
       .choices = {"SAME", "VALID"},
       .aliases = {"paddings"}},
      {.name = "dilation",
       .type = AttrType::kInts,
       .fallback = Ints{1},
       .aliases = {"dilations"}},
      {"groups", AttrType::kInt, int64_t{1}},
      {.name = "data_format",
       .type = AttrType::kString,
       .fallback = absl::StrCat("NC", space),
       .choices = {absl::StrCat("NC", space), absl::StrCat("N", space, "C")}}};
  if (transposed) {
    attrs.push_back({"output_padding", AttrType::kInts, Ints{0}});
    attrs.push_back({"output_size", AttrType::kInts});
  }
  return Entry(name, "x weight bias?", "out", declare, std::move(attrs))
      .GradWith("", "x weight bias? out_grad", "x_grad weight_grad bias_grad?",
                declare);
}

const Family kOps("Products",
                  {
                      Conv("conv2d", "HW")
                          .ATen("conv2d.default convolution.default")
                          .Also("depthwise_conv2d"),
                      Conv("conv3d", "DHW").ATen("conv3d.default"),
                      Conv("conv2d_transpose", "HW", /*transposed=*/true)
                          .ATen("conv_transpose2d.input"),
                  });

}  // namespace
}  // namespace shardwise::convolution_rules
