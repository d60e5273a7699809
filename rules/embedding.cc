// A lookup is a product with one-hot rows. With the vocabulary split, a rank
// gives zeros for the ids that it lacks, so the result is a partial sum.
#include "shardwise/rule/entry.h"

namespace shardwise::embedding_rules {
namespace {

const Kernel kLookup("lookup", [](Scope& s, Expr table, Expr ids) {
  const Label rows = s.label(0, 0);
  s.RequireWithin(1, {0, rows.size});
  return s.Gather(table, {{rows, ids}});
});

const Kernel kLookupGrad("lookup_grad", [](Scope& s, Expr grad, Expr ids) {
  const Label rows = s.label(Scope::kResult, 0);
  s.RequireWithin(1, {0, rows.size});
  return s.Scatter(Reduce::kSum, grad,
                   {{rows, Select(ids == s.Constant(0), -1, ids)}});
});

// The row that gets no gradient, or -1.
double PaddingRow(Rule& r, int64_t rows) {
  const auto* row = FindAttr<int64_t>(r.attrs(), "padding_idx");
  if (row == nullptr) return -1;
  if (*row < -rows || *row >= rows) {
    r.Fail("padding_idx is ", *row, ", but the table has ", rows, " rows");
  }
  return static_cast<double>(*row < 0 ? *row + rows : *row);
}

void Embedding(Rule& r) {
  const Dims b = r.Factors("b", r.num_dims("ids"));
  const Dims v = r.Factor("v");
  const Dims h = r.Factor("h");
  const Tensor ids = r.Input("ids", b);
  const Tensor table = r.Input("table", v + h);
  r.RequireIndex(ids);
  r.RequireNumber(table);
  PaddingRow(r, r.Count(v));
  r.Stage(kLookup, {table, ids}, "out", b + h).Terms({{table}}).Flops(0);
}

void EmbeddingGrad(Rule& r) {
  const Shape shape = r.ShapeAttr("table_shape");
  if (shape.size() != 2) return r.Fail("table_shape must have 2 sizes");
  const Dims b = r.Factors("b", r.num_dims("ids"));
  const Dims v = r.Factor("v", shape[0]);
  const Dims h = r.Factor("h", shape[1]);
  const Tensor ids = r.Input("ids", b);
  const Tensor grad = r.Input("out_grad", b + h);
  r.RequireIndex(ids);
  r.RequireFloat(grad);
  r.Stage(kLookupGrad, {grad, ids}, "table_grad", v + h)
      .Constants({PaddingRow(r, shape[0])})
      .Terms({{grad}})
      .Flops(0);
}

// The rows that ids name in a table that is itself part of a vocabulary.
Picks RowsInPart(Scope& s, int table) {
  if (const auto all = s.attr<int64_t>("vocab_size"); all >= 0)
    s.RequireWithin(1, {0, all});
  return {
      {s.label(table, 0), Cast(s[1], DType::kInt64) - s.Scalar("start_index")}};
}

const Kernel kPartLookup("part_lookup", [](Scope& s) {
  return s.Gather(s[0], RowsInPart(s, 0));
});
const Kernel kPartLookupGrad("part_lookup_grad", [](Scope& s) {
  return s.Scatter(Reduce::kSum, s[0], RowsInPart(s, Scope::kResult));
});

void PartEmbedding(Rule& r) {
  const bool forward = r.Has("weight");
  const Shape shape = forward ? r.shape("weight") : r.ShapeAttr("weight_shape");
  if (shape.size() != 2)
    return r.Fail("weight has shape ", ShapeText(shape),
                  ", but must have 2 dims");
  if (r.attr<int64_t>("start_index") < 0)
    r.Fail("start_index cannot be negative");
  const Dims b = r.Factors("b", r.num_dims("x"));
  const Dims v = r.Factor("v", shape[0]);
  const Dims h = r.Factor("h", shape[1]);
  const Tensor values =
      forward ? r.Input("weight", v + h) : r.Input("out_grad", b + h);
  const Tensor ids = r.Input("x", b);
  r.RequireIndex(ids);
  r.RequireFloat(values);
  (forward ? r.Stage(kPartLookup, {values, ids}, "out", b + h)
           : r.Stage(kPartLookupGrad, {values, ids}, "weight_grad", v + h))
      .Terms({{values}})
      .Flops(0);
}

const Family kOps(
    "Vocabularies",
    {
        Entry("embedding", "ids table", "out", Embedding,
              {{"padding_idx", AttrType::kInt}})
            .GradWith("table", "ids out_grad", "table_grad", EmbeddingGrad)
            .ATen("embedding.default"),
        Entry("c_embedding", "weight x", "out", PartEmbedding,
              {{"start_index", AttrType::kInt, int64_t{0}},
               {"vocab_size", AttrType::kInt, int64_t{-1}}})
            .GradWith("weight", "x out_grad", "weight_grad", PartEmbedding)
            .Note("weight has the rows from `start_index` on, and other ids "
                  "give zeros."),
    });

}  // namespace
}  // namespace shardwise::embedding_rules
