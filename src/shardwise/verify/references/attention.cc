// References for rope, attention and their gradients.
#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::attention_references {
namespace {

// Pairs of a head's elements are complex numbers, which it turns.
void Rope(ReferenceCall& call) {
  const bool forward = call.input("x") != nullptr;
  const Values& x = *call.inputs()[0];
  const auto theta = call.attr<double>("theta");
  const auto interleaved = call.attr<bool>("interleaved");
  const Values* ids = call.input("position_ids");
  Values out = x;
  Shape pairs = x.shape;
  pairs[3] /= 2;
  ForEachIndex(pairs, [&](const Shape& i) {
    Shape first = i;
    Shape second = i;
    first[3] *= interleaved ? 2 : 1;
    second[3] = first[3] + (interleaved ? 1 : pairs[3]);
    const double position =
        ids != nullptr ? At(*ids, {i[0], i[1]}) : static_cast<double>(i[1]);
    const double angle =
        position / std::pow(theta, static_cast<double>(2 * i[3]) /
                                       static_cast<double>(x.shape[3]));
    const auto turn =
        std::polar(1.0, (forward ? angle : -angle) * (1 + call.Noise()));
    // Written out, since the operator makes an infinity of some NaNs.
    At(out, first) = At(x, first) * turn.real() - At(x, second) * turn.imag();
    At(out, second) = At(x, second) * turn.real() + At(x, first) * turn.imag();
  });
  call.Set(forward ? "out" : "x_grad", std::move(out));
}

// One head at one position.
template <typename V>
auto Head(V& values, int64_t batch, int64_t position, int64_t head) {
  const Shape& shape = values.shape;
  return absl::MakeSpan(
      values.data.data() +
          ((batch * shape[1] + position) * shape[2] + head) * shape[3],
      shape[3]);
}

double Dot(absl::Span<const double> a, absl::Span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

// Of the terms of that.
double Magnitude(absl::Span<const double> a, absl::Span<const double> b) {
  return std::transform_reduce(
      a.begin(), a.end(), b.begin(), 0.0, std::plus(),
      [](double x, double y) { return std::abs(x * y); });
}

void AddTo(absl::Span<double> sum, double scale, absl::Span<const double> x) {
  for (size_t i = 0; i < x.size(); ++i) sum[i] += scale * x[i];
}

// Whether a flash mask or its window hides key t from query i, of [batch, seq,
// head].
bool IsHidden(const ReferenceCall& call, const Shape& i, int64_t t,
              int64_t ahead) {
  const auto sides = call.attr<Ints>("window_size");
  if (!sides.empty() && (ahead < -sides.front() || ahead > sides.back()))
    return true;
  const Values* ranges = call.input("startend_row_indices");
  if (ranges == nullptr) return false;
  const int64_t head = i[2] * ranges->shape[1] / call.input("q")->shape[2];
  std::vector<double> ends;
  ends.reserve(4);
  for (int64_t e = 0; e < ranges->shape[3]; ++e)
    ends.push_back(At(*ranges, {i[0], head, t, e}));
  if (call.attr<bool>("causal")) ends.resize(2, HUGE_VAL);
  if (!call.attr<bool>("causal") && ends.size() == 2)
    ends = {ends[0], HUGE_VAL, 0, ends[1]};
  const auto row = static_cast<double>(i[1]);
  return (row >= ends[0] && row < ends[1]) ||
         (ends.size() == 4 && row >= ends[2] && row < ends[3]);
}

void Attention(ReferenceCall& call) {
  const Values& q = *call.input("q");
  const Values& k = *call.input("k");
  const Values& v = *call.input("v");
  const Values* grad = call.input("out_grad");
  const auto* given = FindAttr<double>(call.call().attrs, "scale");
  const double scale = given != nullptr
                           ? *given
                           : std::pow(std::max<int64_t>(q.shape[3], 1), -0.5);
  const Values* mask = call.input("attn_mask");
  const bool adds =
      mask != nullptr && IsFloat(DTypeOf(call.call(), "attn_mask"));
  const auto causal = call.attr<bool>("causal");
  const bool is_flash = call.call().op->name.starts_with("flashmask");
  const double window = NumberAttr(call, "window", HUGE_VAL);
  const int64_t shift =
      call.attr<bool>("align_to_last_key") ? k.shape[1] - q.shape[1] : 0;
  const double rate =
      call.attr<bool>("training") ? call.attr<double>("dropout_p") : 0;
  const auto seed = call.attr<int64_t>("seed");
  Values mask_grad = Values::Zeros(mask != nullptr ? mask->shape : Shape());
  Values out = Values::Zeros({q.shape[0], q.shape[1], q.shape[2], v.shape[3]});
  Values q_grad = Values::Zeros(q.shape);
  Values k_grad = Values::Zeros(k.shape);
  Values v_grad = Values::Zeros(v.shape);
  ForEachIndex({q.shape[0], q.shape[1], q.shape[2]}, [&](const Shape& i) {
    const auto query = [&](auto& values) {
      return Head(values, i[0], i[1], i[2]);
    };
    const auto key = [&](auto& values, int64_t t) {
      return Head(values, i[0], t, i[2] * k.shape[2] / q.shape[2]);
    };
    if (call.Interrupted()) return;
    Ints seen;
    std::vector<double> p;
    for (int64_t t = 0; t < k.shape[1]; ++t) {
      const int64_t ahead = t - i[1] - shift;
      if ((causal && ahead > 0) || (is_flash && IsHidden(call, i, t, ahead)) ||
          static_cast<double>(std::abs(ahead)) >= window)
        continue;
      const double masked =
          mask != nullptr ? At(*mask, {i[0], i[2], i[1], t}) : 1;
      if (masked == (adds ? -HUGE_VAL : 0)) continue;
      seen.push_back(t);
      p.push_back(scale * Dot(query(q), key(k, t)) + (adds ? masked : 0));
    }
    if (seen.empty()) return;
    const double max = Largest(p);
    for (double& weight : p) weight = std::exp(weight - max);
    const double sum = std::accumulate(p.begin(), p.end(), 0.0);
    const int64_t row =
        ((i[0] * q.shape[2] + i[2]) * q.shape[1] + i[1]) * k.shape[1];
    const auto kept = [&](int64_t t) {
      return rate > 0 ? DropoutFactor(rate, seed, row + t) : 1;
    };
    for (size_t n = 0; const int64_t t : seen)
      AddTo(query(out), (p[n++] /= sum) * kept(t), key(v, t));
    if (grad == nullptr) return;
    // Summed from the terms that it is taken from, so that a lone key gives 0.
    double mean = 0;
    for (size_t n = 0; const int64_t t : seen)
      mean += p[n++] * (kept(t) * Dot(query(*grad), key(v, t)));
    for (size_t n = 0; const int64_t t : seen) {
      const double weight = p[n++];
      // Where one key has nearly all the weight, these two cancel.
      double gap = kept(t) * Dot(query(*grad), key(v, t)) - mean;
      if (const double noise = call.Noise(); noise != 0)
        gap += noise *
               (kept(t) * Magnitude(query(*grad), key(v, t)) + std::abs(mean));
      AddTo(query(q_grad), scale * weight * gap, key(k, t));
      AddTo(key(k_grad, t), scale * weight * gap, query(q));
      AddTo(key(v_grad, t), weight * kept(t), query(*grad));
      if (adds) At(mask_grad, {i[0], i[2], i[1], t}) += weight * gap;
    }
  });
  call.Set("attn_mask_grad", std::move(mask_grad));
  call.Set("out", std::move(out));
  call.Set("q_grad", std::move(q_grad));
  call.Set("k_grad", std::move(k_grad));
  call.Set("v_grad", std::move(v_grad));
}

std::vector<Example> RopeExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[3], s[1], s[0], 4}}),
          Shaped({{1, s[2], 1, 6}}, {{"theta", 10.0}}),
          {{Example::Input{{s[3], s[2], 2, 4}},
            Example::Input{{s[3], s[2]}, DType::kInt64}},
           {{"interleaved", true}}}};
}

std::vector<Example> AttentionExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [h, s, t, a, b] = sizes;
  Example masked =
      Shaped({{a, b, 2, 2}, {a, t, 1, 2}, {a, t, 1, 2}}, {{"dropout_p", 0.25}});
  masked.inputs.emplace_back(Example::Input{{a, 1, b, t}, DType::kBool});
  return {
      Shaped({{a, s, h, 2}, {a, s, h, 2}, {a, s, h, 2}}, {{"causal", true}}),
      Shaped({{1, t, 3 * h, 2}, {1, b + 1, h, 2}, {1, b + 1, h, 3}},
             {{"scale", 0.25}}),
      Shaped({{1, t, 6, 2}, {1, s, 2, 2}, {1, s, 2, 2}}, {{"causal", true}}),
      masked,
      Shaped({{1, b, a, 2}, {1, s, a, 2}, {1, s, a, 2}, {a, 1, s}},
             {{"causal", true},
              {"align_to_last_key", true},
              {"window", int64_t{3}}})};
}

std::vector<Example> FlashExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [h, s, t, a, b] = sizes;
  const auto ranged = [](const Shape& q, int64_t kv_heads, int64_t heads,
                         int64_t ends, bool causal) {
    const Shape k = {q[0], q[1], kv_heads, 2};
    Example example = Shaped({q, k, k}, {{"causal", causal}});
    example.inputs.emplace_back(
        Example::Input{{q[0], heads, q[1], ends}, DType::kInt32});
    return example;
  };
  return {ranged({1, t + 1, 4, 2}, 2, 2, 2, true),
          ranged({a, b + 2, 1, 2}, 1, 1, 4, false),
          Shaped({{1, b + 2, 1, 2}, {1, s, 1, 2}, {1, s, 1, 2}},
                 {{"window_size", Ints{2, 1}}})};
}

Domain Ranged(const OpCall& call, absl::string_view input) {
  if (input != "startend_row_indices") return {.agreed = Domain::kFinite};
  return {Domain::kIndex,
          call.declaration.tensors[call.FindTensor("q")].dims[1].size + 1};
}

// Random ranges hide so much that few queries have two keys to weigh. So all
// queries see every third key, and in the first sample the second.
void Uncover(const OpCall& call, ValueList& inputs) {
  const size_t input =
      *OperandIndex(call.op->inputs, "startend_row_indices", "input");
  if (input >= inputs.size()) return;
  std::optional<Values>& ranges = inputs[input];
  if (!ranges) return;
  const bool first_is_open =
      ranges->shape[3] == (GetAttr<bool>(call.attrs, "causal") ? 1 : 2);
  const auto queries = static_cast<double>(
      call.declaration.tensors[call.FindTensor("q")].dims[1].size);
  ForEachIndex(ranges->shape, [&](const Shape& i) {
    if (i[2] % 3 == 0 || (i[2] == 1 && i[0] == 0))
      At(*ranges, i) = first_is_open && i[3] == 0 ? queries : 0;
  });
}

// Whether 0 * NaN from a hidden key reaches a query depends on a kernel's
// blocks.
Domain Masked(const OpCall& call, absl::string_view /*input*/) {
  const bool hides = GetAttr<bool>(call.attrs, "causal") ||
                     GetAttr<int64_t>(call.attrs, "window") > 0 ||
                     call.FindTensor("attn_mask") != kAbsent;
  return {.agreed = hides ? Domain::kFinite : Domain::kNanToo};
}

References Table() {
  References table;
  const auto positions = Within({Domain::kIndex, 1 << 17}, "position_ids");
  AddPair(table, "rope", {Rope, RopeExamples, nullptr, positions},
          {Rope, nullptr, nullptr, positions});
  AddPair(table, "attention", {Attention, AttentionExamples, nullptr, Masked},
          {Attention, nullptr, nullptr, Masked});
  AddPair(table, "flashmask_attention",
          {.compute = Attention,
           .examples = FlashExamples,
           .domain = Ranged,
           .prepare = Uncover},
          {.compute = Attention, .domain = Ranged, .prepare = Uncover});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::attention_references
