// References for embedding, cross_entropy and their gradients.
#include <algorithm>
#include <cmath>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::vocabulary_references {
namespace {

using Input = Example::Input;

void Embedding(ReferenceCall& call) {
  const Values& ids = *call.input("ids");
  const Values& table = *call.input("table");
  Values out{ids.shape, {}};
  out.shape.push_back(table.shape[1]);
  for (double id : ids.data) {
    const auto row =
        table.data.begin() + static_cast<int64_t>(id) * table.shape[1];
    out.data.insert(out.data.end(), row, row + table.shape[1]);
  }
  call.Set("out", std::move(out));
}

void EmbeddingGrad(ReferenceCall& call) {
  const Values& ids = *call.input("ids");
  const Values& grad = *call.input("out_grad");
  Values table = Values::Zeros(ShapeAttr(call, "table_shape"));
  const int64_t width = table.shape[1];
  for (int64_t i = 0; i < std::ssize(grad.data); ++i) {
    table.data[static_cast<int64_t>(ids.data[i / width]) * width + i % width] +=
        grad.data[i];
  }
  if (const auto* padding =
          FindAttr<int64_t>(call.call().attrs, "padding_idx")) {
    std::fill_n((*padding < 0 ? table.data.end() : table.data.begin()) +
                    *padding * width,
                width, 0);
  }
  call.Set("table_grad", std::move(table));
}

Domain Ids(const OpCall& call, absl::string_view input) {
  const int table =
      std::max(call.FindTensor("table"), call.FindTensor("table_grad"));
  const Shape shape = call.declaration.tensors[table].shape();
  const auto* padding = FindAttr<int64_t>(call.attrs, "padding_idx");
  if (input == "table" && padding != nullptr)
    return {.frozen = {(*padding + shape[0]) % shape[0] * shape[1], shape[1]}};
  if (input != "ids") return {};
  return {Domain::kIndex, shape[0]};
}

std::vector<Example> EmbeddingExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, v, h, a, b] = sizes;
  const Input table{{v, h}};
  return {{{Input{{n}, DType::kInt64}, table}},
          {{Input{{a, n}, DType::kInt32}, Input{{v + 1, b}}},
           {{"padding_idx", int64_t{-2}}}},
          {{Input{{}, DType::kInt64}, table}}};
}

// The share of class `c` in row `r`'s loss, with and without smoothing.
class Targets {
 public:
  explicit Targets(const ReferenceCall& call)
      : labels_(*call.input("labels")),
        weight_(call.input("weight")),
        classes_(static_cast<double>(call.input("logits")->shape.back())),
        ignored_(static_cast<double>(call.attr<int64_t>("ignore_index"))),
        smoothing_(call.attr<double>("label_smoothing")) {}

  bool Counts(int64_t r) const { return labels_.data[r] != ignored_; }
  double Plain(int64_t r, int64_t c) const {
    return labels_.data[r] == static_cast<double>(c) ? Weight(c) : 0;
  }
  double Smoothed(int64_t r, int64_t c) const {
    return (1 - smoothing_) * Plain(r, c) + smoothing_ * Weight(c) / classes_;
  }
  // Unsmoothed, the other classes may have a logit of -infinity.
  bool Reads(int64_t r, int64_t c) const {
    return Counts(r) &&
           (smoothing_ > 0 || labels_.data[r] == static_cast<double>(c));
  }

 private:
  double Weight(int64_t c) const {
    return weight_ != nullptr ? weight_->data[c] : 1;
  }

  const Values& labels_;
  const Values* weight_;
  double classes_;
  double ignored_;
  double smoothing_;
};

void CrossEntropy(ReferenceCall& call) {
  const Values& logits = *call.input("logits");
  const Targets targets(call);
  const int64_t classes = logits.shape.back();
  Values max =
      Values::Zeros(Shape(logits.shape.begin(), logits.shape.end() - 1));
  Values sum = max;
  Values losses = max;
  double loss = 0;
  double total = 0;
  for (int64_t r = 0; r < std::ssize(max.data); ++r) {
    const absl::Span<const double> x(&logits.data[r * classes], classes);
    max.data[r] = Largest(x);
    for (double value : x) sum.data[r] += std::exp(value - max.data[r]);
    const double log_sum = std::log(sum.data[r]) + call.Noise();
    for (int64_t c = 0; c < classes; ++c) {
      if (!targets.Reads(r, c)) continue;
      losses.data[r] += targets.Smoothed(r, c) * (max.data[r] - x[c] + log_sum);
      total += targets.Plain(r, c);
    }
    loss += losses.data[r];
  }
  const auto reduction = call.attr<std::string>("reduction");
  call.Set("loss",
           reduction == "none"
               ? losses
               : Values{{}, {reduction == "sum" ? loss : loss / total}});
  call.Set("max", std::move(max));
  call.Set("sum_exp", std::move(sum));
  call.Set("total_weight", {{}, {total}});
}

void CrossEntropyGrad(ReferenceCall& call) {
  const Values& logits = *call.input("logits");
  const Values& max = *call.input("max");
  const Values& sum = *call.input("sum_exp");
  const Values& grad = *call.input("loss_grad");
  const Values* total = call.input("total_weight");
  const Targets targets(call);
  const int64_t classes = logits.shape.back();
  Values result = Values::Zeros(logits.shape);
  for (int64_t r = 0; r < std::ssize(max.data); ++r) {
    // An ignored row still passes on a NaN among its logits.
    const double scale = !targets.Counts(r)
                             ? 0
                             : grad.data[grad.shape.empty() ? 0 : r] /
                                   (total != nullptr ? total->data[0] : 1);
    // Kernels need no such sum, so the tolerance has no room for its rounding.
    long double terms = 0;
    for (int64_t c = 0; c < classes; ++c) terms += targets.Smoothed(r, c);
    const auto mass = static_cast<double>(terms);
    for (int64_t c = 0, i = r * classes; c < classes; ++c, ++i) {
      result.data[i] =
          scale * (mass * std::exp(logits.data[i] - max.data[r]) / sum.data[r] -
                   targets.Smoothed(r, c));
    }
  }
  call.Set("logits_grad", std::move(result));
}

Domain LossInputs(const OpCall& call, absl::string_view input) {
  if (input == "logits" || input == "loss_grad" || input == "max") return {};
  if (input != "labels") return {Domain::kPositive};
  return {Domain::kIndex,
          call.declaration.tensors[call.FindTensor("logits")].dims.back().size,
          GetAttr<int64_t>(call.attrs, "ignore_index")};
}

std::vector<Example> LossExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, c, unused, a, b] = sizes;
  const Input logits{{n, c}};
  const Input labels{{n}, DType::kInt64};
  const Input weight{{c}};
  return {
      {{logits, labels}},
      {{logits, labels, weight},
       {{"label_smoothing", 0.25}, {"ignore_index", int64_t{1}}}},
      {{Input{{a, b, c}}, Input{{a, b, 1}, DType::kInt32}},
       {{"reduction", "none"}, {"label_smoothing", 0.5}}},
      {{Input{{c}}, Input{{}, DType::kInt64}, weight}, {{"reduction", "sum"}}}};
}

// Ids outside its rows give zeros.
void PartEmbedding(ReferenceCall& call) {
  const Values& ids = *call.input("x");
  const Values* grad = call.input("out_grad");
  const Shape weight = InputShapeOf(call, "weight");
  Shape shape = ids.shape;
  shape.push_back(weight[1]);
  Values result = Values::Zeros(grad != nullptr ? weight : shape);
  ForEachIndex(shape, [&](const Shape& i) {
    const Shape place = {
        static_cast<int64_t>(At(ids, Shape(i.begin(), i.end() - 1))) -
            call.attr<int64_t>("start_index"),
        i.back()};
    if (place[0] < 0 || place[0] >= weight[0]) return;
    At(result, grad != nullptr ? place : i) +=
        grad != nullptr ? At(*grad, i) : At(*call.input("weight"), place);
  });
  call.Set(grad != nullptr ? "weight_grad" : "out", std::move(result));
}

Domain PartIds(const OpCall& call, absl::string_view input) {
  if (input != "x") return {};
  const auto all = GetAttr<int64_t>(call.attrs, "vocab_size");
  const int weight =
      std::max(call.FindTensor("weight"), call.FindTensor("weight_grad"));
  return {Domain::kIndex,
          all >= 0 ? all
                   : GetAttr<int64_t>(call.attrs, "start_index") +
                         call.declaration.tensors[weight].dims[0].size + 1};
}

std::vector<Example> PartExamples(const Sizes& s, DType /*dtype*/) {
  return {{{Example::Input{{s[1] + 2, s[3]}},
            Example::Input{{s[0] + 1}, DType::kInt64}},
           {{"start_index", int64_t{1}}}}};
}

void MultiLabelLoss(ReferenceCall& call) {
  const Values& labels = *call.input("label");
  const Values* grad = call.input("loss_grad");
  const bool sums = call.attr<bool>("sum_multi_label_loss");
  Values x = *call.input("logits");
  Values max = Values::Zeros(Shape(x.shape.begin(), x.shape.end() - 1));
  Values sum = max;
  Values loss = Values::Zeros(labels.shape);
  if (sums) {
    loss = max;
    loss.shape.push_back(1);
  }
  for (int64_t r = 0; r < std::ssize(max.data); ++r) {
    const auto row =
        absl::MakeSpan(&x.data[r * x.shape.back()], x.shape.back());
    const std::vector logits(row.begin(), row.end());
    max.data[r] = grad != nullptr ? call.input("max")->data[r] : Largest(row);
    for (double& value : row)
      sum.data[r] += value = std::exp(value - max.data[r]);
    sum.data[r] = grad != nullptr ? call.input("sum_exp")->data[r]
                                  : sum.data[r] * (1 + call.Noise());
    std::vector<double> shares(row.size());
    for (int64_t i = r * labels.shape.back(); i < (r + 1) * labels.shape.back();
         ++i) {
      if (labels.data[i] == NumberAttr(call, "ignore_index")) continue;
      const auto label = static_cast<size_t>(labels.data[i]);
      const double weight = call.input("smooth_weight")->data[i];
      loss.data[sums ? r : i] +=
          weight * (max.data[r] - logits[label] + std::log(sum.data[r]));
      if (grad != nullptr) shares[label] += weight * grad->data[sums ? r : i];
    }
    const double total =
        grad != nullptr ? std::accumulate(shares.begin(), shares.end(), 0.0) *
                              (1 + call.Noise())
                        : 1;
    for (size_t c = 0; c < row.size(); ++c)
      row[c] = row[c] / sum.data[r] * total - shares[c];
  }
  call.Set(grad != nullptr ? "logits_grad" : "softmax", std::move(x));
  call.Set("loss", std::move(loss));
  call.Set("max", std::move(max));
  call.Set("sum_exp", std::move(sum));
}

Domain MultiLabels(const OpCall& call, absl::string_view input) {
  if (input != "label")
    return {input == "sum_exp" ? Domain::kPositive : Domain::kAny,
            0,
            {},
            Domain::kNanToo};
  return {Domain::kIndex,
          call.declaration.tensors[call.FindTensor("logits")].shape().back(),
          GetAttr<int64_t>(call.attrs, "ignore_index")};
}

std::vector<Example> MultiLabelExamples(const Sizes& s, DType /*dtype*/) {
  const auto inputs = [](int64_t rows, int64_t classes) {
    using Input = Example::Input;
    return std::vector<std::optional<Input>>{Input{{rows, classes}},
                                             Input{{rows, 2}, DType::kInt64},
                                             Input{{rows, 2}}};
  };
  return {{inputs(s[0], s[1] + 1)},
          {inputs(s[3], s[2] + 1),
           {{"sum_multi_label_loss", false}, {"return_softmax", true}}}};
}

References Table() {
  References table;
  AddPair(table, "embedding", {Embedding, EmbeddingExamples, Exact, Ids},
          {EmbeddingGrad, nullptr, Exact, Ids});
  AddPair(table, "cross_entropy",
          {CrossEntropy, LossExamples, nullptr, LossInputs},
          {.compute = CrossEntropyGrad,
           .domain = LossInputs,
           .prepare = SavedBy("cross_entropy", 3)});
  AddPair(table, "c_embedding", {PartEmbedding, PartExamples, Exact, PartIds},
          {PartEmbedding, nullptr, Exact, PartIds});
  const char* const multi = "c_softmax_with_multi_label_cross_entropy";
  AddPair(table, multi,
          {MultiLabelLoss, MultiLabelExamples, nullptr, MultiLabels},
          {.compute = MultiLabelLoss,
           .domain = MultiLabels,
           .prepare = SavedBy(multi, 3)});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::vocabulary_references
