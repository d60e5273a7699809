// Attention on [batch, seq, heads, head_dim]. Kernels take positions and heads
// from their shards' offsets. With the keys split, ranks first share each row's
// largest score and sum, and the result is a partial sum.
#include <cmath>

#include "rules/dropout.h"
#include "shardwise/rule/entry.h"

namespace shardwise::attention_rules {
namespace {

using Ints = std::vector<int64_t>;

constexpr absl::string_view kRanges = "startend_row_indices";

// How far after a query the keys that it sees may lie, at least and at most.
Band Visible(const Attrs& attrs, int64_t queries, int64_t keys) {
  const auto own = static_cast<double>(
      GetAttr<bool>(attrs, "align_to_last_key") ? keys - queries : 0);
  auto reach = static_cast<double>(queries) + static_cast<double>(keys);
  if (const auto* window = FindAttr<int64_t>(attrs, "window"))
    reach = std::min(reach, static_cast<double>(*window - 1));
  Band band{.low = own - reach, .high = own + reach};
  if (const auto sides = GetAttr<Ints>(attrs, "window_size"); !sides.empty()) {
    band.low = own - std::min(reach, static_cast<double>(sides.front()));
    band.high = own + std::min(reach, static_cast<double>(sides.back()));
  }
  if (GetAttr<bool>(attrs, "causal")) band.high = own;
  return band;
}

bool HasWindow(const Attrs& attrs) {
  return FindAttr<int64_t>(attrs, "window") != nullptr ||
         FindAttr<Ints>(attrs, "window_size") != nullptr;
}

bool IsBanded(const Attrs& attrs) {
  return GetAttr<bool>(attrs, "causal") || HasWindow(attrs);
}

// One rank's attention, with keys and values repeated for each query head.
class Scores {
 public:
  explicit Scores(Scope& s) : s_(s) {
    scores_ = s.Product(s[0], keys_, s.label(0, 3).set()) * s.Constant(0);
    const Expr mask = s.input("attn_mask");
    const bool adds = IsFloat(mask.type());
    Expr seen = (adds ? Expr() : mask) && OutsideRanges();
    if (IsBanded(s.attrs())) {
      const Band band = Visible(s.attrs(), queries_.size, t_.size);
      const Expr ahead = s_.Position({t_}) - s_.Position({queries_});
      seen = seen && ahead >= Given(band.low) && ahead <= Given(band.high);
    }
    scores_ =
        Select(seen, adds ? scores_ + Cast(mask, scores_.type()) : scores_,
               Identity(Reduce::kMax));
  }

  // Each row's largest score here, and its sum relative to that.
  Expr Stats() {
    const Expr max = s_.Fold(Reduce::kMax, scores_, t_.set());
    const Label pair = s_.label(Scope::kResult, 3);
    return Select(s_.Position({pair}) == Given(pair.held.start), max,
                  s_.Fold(Reduce::kSum, Below(scores_, max), t_.set()));
  }
  Expr Dot() {
    return s_.Fold(Reduce::kSum, Weights() * WeightsGrad(), t_.set());
  }
  Expr Out() { return s_.Product(Dropped(Weights()), Values(), t_.set()); }
  Expr QGrad() {
    return s_.Product(ScoresGrad() * s_.Constant(0), keys_, t_.set());
  }
  Expr KGrad() { return ToKeys(ScoresGrad() * s_.Constant(0), s_[0]); }
  Expr VGrad() { return ToKeys(Dropped(Weights()), s_.input("out_grad")); }

  Expr ScoresGrad() {
    const Expr p = Weights();
    const Expr slopes = WeightsGrad();
    const int dot = s_.Find("dot");
    return p * (slopes -
                (s_[dot].present()
                     ? s_.Fold(Reduce::kSum, s_[dot], s_.label(dot, 3).set())
                     : s_.Fold(Reduce::kSum, p * slopes, t_.set())));
  }

 private:
  // A hidden key has no weight, even in a row that sees none.
  static Expr Below(const Expr& score, const Expr& max) {
    return Select(score == Identity(Reduce::kMax), 0, Exp(score - max));
  }

  // Each key has one or two ranges of queries from which it is hidden. A range
  // may be open at its far end.
  Expr OutsideRanges() {
    const int input = s_.Find(kRanges);
    if (!s_[input].present()) return {};
    const Label ends = s_.label(input, 3);
    const auto end = [&](int i) {
      const Expr own = s_.At(s_[input], {ends}, i);
      return (own.labels() & kv_heads_.set()) != 0 ? s_.Gather(own, KvHead())
                                                   : own;
    };
    const Expr row = s_.Position({queries_});
    if (ends.size == 1) return row < end(0);
    if (ends.size == 2 && !s_.attr<bool>("causal"))
      return row < end(0) && row >= end(1);
    const Expr below = row < end(0) || row >= end(1);
    return ends.size == 2 ? below : below && (row < end(2) || row >= end(3));
  }

  Expr Weights() {
    const int stats = s_.Find("stats");
    Expr weights;
    Expr sum;
    if (s_[stats].present()) {
      const Label pairs = s_.label(stats, 3);
      const Label parts = s_.NewLabel(pairs.held.size / 2);
      const auto each = [&](int i) {
        return s_.At(s_[stats], {pairs}, s_.Position({parts}) * 2 + i);
      };
      const Expr max = s_.Fold(Reduce::kMax, each(0), parts.set());
      weights = Below(scores_, max);
      sum = s_.Fold(Reduce::kSum, each(1) * Below(each(0), max), parts.set());
    } else {
      weights =
          s_.Keep(Below(scores_, s_.Fold(Reduce::kMax, scores_, t_.set())));
      sum = s_.Fold(Reduce::kSum, weights, t_.set());
    }
    return weights / Select(sum, sum, 1);
  }

  Expr WeightsGrad() {
    const int grad = s_.Find("out_grad");
    return Dropped(s_.Product(s_[grad], Values(), s_.label(grad, 3).set()));
  }

  Expr Dropped(const Expr& x) const {
    const double rate = DropRate(s_.attrs(), "dropout_p");
    return rate == 0
               ? x
               : x * Select(IsKept(s_, rate,
                                   {s_.label(0, 0), heads_, queries_, t_}),
                            Cast(Given(Upscale(rate)), x.type()), 0);
  }

  Picks KvHead() const {
    if (heads_.id == kv_heads_.id) return {};
    return {{kv_heads_, Quotient(s_.Position({heads_}),
                                 Given(heads_.size / kv_heads_.size))}};
  }

  Expr Values() { return s_.Gather(s_[2], KvHead()); }

  Expr ToKeys(const Expr& weights, const Expr& rows) {
    return s_.Scatter(Reduce::kSum, s_.Product(weights, rows, queries_.set()),
                      KvHead());
  }

  Scope& s_;
  const Label queries_ = s_.label(0, 1);
  const Label t_ = s_.label(1, 1);
  const Label heads_ = s_.label(0, 2);
  const Label kv_heads_ = s_.label(1, 2);
  const Expr keys_ = s_.Gather(s_[1], KvHead());
  Expr scores_;
};

Body Of(Expr (Scores::*result)()) {
  return [result](Scope& s) { return (Scores(s).*result)(); };
}

// Devices tune those without "masked_", which see every key and at most hide
// those after the query.
const Kernel kKernels[] = {
    {"attention", Of(&Scores::Out)},
    {"masked_attention", Of(&Scores::Out)},
    {"attention_q_grad", Of(&Scores::QGrad)},
    {"masked_attention_q_grad", Of(&Scores::QGrad)},
    {"attention_k_grad", Of(&Scores::KGrad)},
    {"masked_attention_k_grad", Of(&Scores::KGrad)},
    {"attention_v_grad", Of(&Scores::VGrad)},
    {"masked_attention_v_grad", Of(&Scores::VGrad)},
    {"masked_attention_mask_grad", Of(&Scores::ScoresGrad)},
    {"masked_attention_stats", Of(&Scores::Stats)},
    {"masked_attention_dot", Of(&Scores::Dot)}};

bool HasHeads(Rule& r) {
  for (const char* name : {"q", "k", "v"}) {
    if (r.num_dims(name) != 4)
      r.Fail(name, " has shape ", ShapeText(r.shape(name)),
             ", but must be [batch, seq, heads, head_dim]");
  }
  if (r.ok() &&
      (r.shape("k")[2] == 0 || r.shape("q")[2] % r.shape("k")[2] != 0))
    r.Fail("q has ", r.shape("q")[2], " heads, which is not a multiple of k's ",
           r.shape("k")[2]);
  return r.ok();
}

// They have a head for each query's, for each key's, or one for all.
Tensor Ranges(Rule& r, const Dims& b, const Dims& heads, const Dims& h,
              const Dims& t) {
  const Shape& shape = r.shape(kRanges);
  const int64_t least = r.attr<bool>("causal") ? 1 : 2;
  if (shape.size() != 4 || (shape[3] != least && shape[3] != 2 * least)) {
    r.Fail(kRanges, " has shape ", ShapeText(shape),
           ", but must be [batch, heads, seq_k, ", least, " or ", 2 * least,
           "]");
    return {};
  }
  const Dims own = shape[1] == 1            ? Unsplit(1)
                   : shape[1] == r.Count(h) ? h
                                            : heads;
  const Tensor ranges = r.Input(kRanges, b + own + t + Unsplit(shape[3]));
  r.RequireIndex(ranges);
  return ranges;
}

// Splitting h gives a rank whole groups of query heads with their keys and
// values. Splitting g cuts the query heads anywhere and leaves k and v whole,
// which serves an axis that does not divide the kv heads. The gradient computes
// the weights again.
void Attention(Rule& r) {
  if (!HasHeads(r)) return;
  const int64_t group = r.shape("q")[2] / r.shape("k")[2];
  const Dims b = r.Factor("b");
  const Dims h = r.Factor("h", r.shape("k")[2]);
  const Dims heads = group == 1 ? h : r.Grouped(h, "g", group);
  const Dims s = r.Factor("s");
  const Dims t = r.Factor("t");
  const Dims d = r.WholeFactor("d");
  const bool one_width = r.shape("v")[3] == r.shape("q")[3];
  const Dims e = one_width ? d : r.WholeFactor("e");
  const Dims rows = b + s + heads;
  const Tensor q = r.Input("q", rows + d);
  const Tensor k = r.Input("k", b + t + h + d);
  const Tensor v = r.Input("v", b + t + h + e);
  const Tensor grad = r.Input("out_grad", rows + e);
  const Tensor mask =
      r.Has("attn_mask")
          ? r.Input("attn_mask",
                    r.BroadcastFrom("attn_mask", r.shape("attn_mask"),
                                    b + heads + s + t))
      : r.Has(kRanges) ? Ranges(r, b, heads, h, t)
                       : Tensor();
  r.RequireFloat(q);
  r.SameDType({q, k, v, grad});
  const bool adds_mask =
      r.Has("attn_mask") && r.dtype("attn_mask") != DType::kBool;
  if (adds_mask) r.RequireFloat(mask);
  const auto* window = FindAttr<int64_t>(r.attrs(), "window");
  if (window != nullptr && *window < 1)
    return r.Fail("window is ", *window, ", but must be positive");
  if (const auto* sides = FindAttr<Ints>(r.attrs(), "window_size")) {
    if (sides->empty() || sides->size() > 2 || std::ranges::min(*sides) < 0)
      return r.Fail("window_size is ", ShapeText(*sides),
                    ", but must be one or two numbers, none negative");
    r.Reaches(s + t, std::ranges::max(*sides));
  }
  DeclareDrops(r, "dropout_p");

  const auto width = static_cast<double>(std::max<int64_t>(r.Count(d), 1));
  const auto out_width = static_cast<double>(std::max<int64_t>(r.Count(e), 1));
  const auto* scale = FindAttr<double>(r.attrs(), "scale");
  Band band = Visible(r.attrs(), r.Count(s), r.Count(t));
  const bool is_plain = !mask && !HasWindow(r.attrs()) &&
                        DropRate(r.attrs(), "dropout_p") == 0 &&
                        (!IsBanded(r.attrs()) || band.high == 0);
  if (IsBanded(r.attrs()))
    band = {s[0].label(), t[0].label(), band.low, band.high};
  // It takes so many products along d and along e.
  const auto stage = [&](absl::string_view kernel, std::vector<Tensor> inputs,
                         absl::string_view name, const Dims& dims, int along_d,
                         int along_e) {
    std::erase_if(inputs, [](Tensor input) { return !input; });
    const std::string general = absl::StrCat("masked_", kernel);
    const bool is_tuned = is_plain && FindBody(kernel) != nullptr;
    const double points = one_width || along_e == 0 ? width : width * out_width;
    return r.Stage(is_tuned ? kernel : general, inputs, name, dims)
        .MergingBy(general)
        .Constants({scale != nullptr ? *scale : 1 / std::sqrt(width),
                    r.attr<bool>("causal") ? 1.0 : 0.0})
        .Flops(2 * (along_d * width + along_e * out_width) / points, band);
  };
  const DType wide = Accumulator(r.dtype("q"));
  const Tensor stats =
      stage("attention_stats", {q, k, mask}, "stats", rows + t, 1, 0)
          .ForEachPart(t, 2)
          .OnlyIfSplit()
          .As(wide);
  if (!grad) {
    stage("attention", {q, k, v, mask, stats}, "out", rows + e, 1, 1)
        .Terms({{v}});
    return;
  }
  const Tensor dot = stage("attention_dot", {q, k, v, grad, mask, stats}, "dot",
                           rows + t, 1, 1)
                         .ForEachPart(t, 1)
                         .OnlyIfSplit()
                         .As(wide)
                         .Terms({{grad}});
  const std::vector inputs = {q, k, v, grad, mask, stats, dot};
  stage("attention_q_grad", inputs, "q_grad", r.DimsOf(q), 2, 1)
      .Terms({{grad, v}, {dot}});
  stage("attention_k_grad", inputs, "k_grad", r.DimsOf(k), 2, 1)
      .Terms({{grad, v}, {dot}});
  stage("attention_v_grad", {q, k, v, grad, mask, stats}, "v_grad", r.DimsOf(v),
        1, 1)
      .Terms({{grad}});
  if (adds_mask)
    stage("attention_mask_grad", inputs, "attn_mask_grad", r.DimsOf(mask), 1, 1)
        .As(r.dtype("attn_mask"))
        .Terms({{grad, v}, {dot}});
}

// A window that hid some keys still does.
void ResizeWindow(const Declaration& wanted, const OpCall& before,
                  Attrs& attrs) {
  const auto keys = [&](const Declaration& declaration) {
    return declaration.tensors[before.FindTensor("k")].dims[1].size;
  };
  const auto* window = FindAttr<int64_t>(before.attrs, "window");
  if (window != nullptr && *window < keys(before.declaration) &&
      keys(wanted) != keys(before.declaration))
    SetAttr(attrs, "window", std::clamp<int64_t>(keys(wanted) / 2, 1, *window));
}

const Family kOps(
    "Attention",
    {
        Entry("attention", "q k v | attn_mask?", "out", Attention,
              {{.name = "causal", .fallback = false, .aliases = {"is_causal"}},
               {"scale", AttrType::kFloat},
               {.name = "window",
                .type = AttrType::kInt,
                .aliases = {"sliding_window"}},
               {.name = "align_to_last_key", .fallback = false},
               {"dropout_p", AttrType::kFloat, 0.0},
               TrainingAttr(),
               SeedAttr()})
            .GradWith("", "q k v out_grad | attn_mask?",
                      "q_grad k_grad v_grad | attn_mask_grad?", Attention)
            .Resized(ResizeWindow)
            .ATen("_scaled_dot_product_flash_attention.default "
                  "scaled_dot_product_attention.default")
            .Paddle("flash_attention flash_attn")
            .Note("q's heads are a multiple of k's and v's. `scale` is 1 / "
                  "sqrt(head_dim) by default."),
        Entry("flashmask_attention", "q k v startend_row_indices?", "out",
              Attention,
              {{.name = "causal", .fallback = false},
               {.name = "scale",
                .type = AttrType::kFloat,
                .aliases = {"softmax_scale"}},
               {"window_size", AttrType::kInts},
               {.name = "align_to_last_key", .fallback = true},
               {.name = "dropout_p",
                .type = AttrType::kFloat,
                .fallback = 0.0,
                .aliases = {"dropout"}},
               TrainingAttr(),
               SeedAttr()})
            .GradWith("", "q k v out_grad startend_row_indices?",
                      "q_grad k_grad v_grad", Attention)
            .Note("`attention`, in which each key is hidden from ranges of "
                  "queries."),
    });

}  // namespace
}  // namespace shardwise::attention_rules
