// A mixture of gated MLPs in which no token is dropped. A rank runs the tokens
// that chose its own experts, so split experts give a partial sum.
#include <map>

#include "rules/formulas.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/rule/entry.h"

namespace shardwise::experts_rules {
namespace {

enum Input : uint8_t { kX, kIds, kWeights, kGateUp, kDown, kGrad };

// A row is one choice of one token. This rank's rows lie in blocks of one
// length, each for one expert, so that every product is a batched one. However
// the tokens choose, padding at most doubles them.
class Rows {
 public:
  explicit Rows(Scope& s) : s_(s) {
    s.RequireWithin(kIds, {0, e_.size});
    const std::vector<int64_t> ids =
        s.Read(s.Gather(s.Position({e_}), {{e_, s[kIds]}}, -1), {t_, k_});
    std::map<int64_t, std::vector<int64_t>> choosers;
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (ids[i] >= 0 && f_.held.size > 0) choosers[ids[i]].push_back(i);
    }
    if (choosers.empty()) return;
    const int64_t length = CeilDiv(
        std::ssize(ids) - std::ranges::count(ids, -1), std::ssize(choosers));
    std::vector<double> experts;
    std::vector<double> choices;
    std::vector<double> places(ids.size(), -1);
    for (const auto& [expert, own] : choosers) {
      for (const int64_t choice : own) {
        places[choice] = static_cast<double>(choices.size());
        choices.push_back(static_cast<double>(choice));
      }
      experts.resize(CeilDiv(std::ssize(choices), length),
                     static_cast<double>(expert));
      choices.resize(experts.size() * length, -1);
    }
    rows_ = {s.NewLabel(std::ssize(experts)), s.NewLabel(length)};
    expert_ = s.Table({rows_[0]}, DType::kInt64, experts);
    choice_ = s.Table(rows_, DType::kInt64, choices);
    place_ = s.Table({t_, k_}, DType::kInt64, places);
    x_ = s.Keep(OfTokens(s[kX]), {rows_[0], rows_[1], h_});
    gate_up_ = s.Keep(OfExperts(s[kGateUp]), {rows_[0], half_, f_, h_});
    const Expr both = s.Product(x_, gate_up_, h_.set());
    gate_ = s.At(both, {half_}, 0);
    up_ = s.At(both, {half_}, 1);
  }

  bool empty() const { return rows_.empty(); }

  Expr Out() {
    return Back(s_.Product(Weighted(Hidden()), OfExperts(s_[kDown]), f_.set()));
  }
  Expr XGrad() {
    return Back(s_.Product(BothGrad(), gate_up_, half_.set() | f_.set()));
  }
  Expr WeightsGrad() {
    return Back(s_.Fold(Reduce::kSum, HiddenGrad() * Hidden(), f_.set()));
  }
  Expr GateUpGrad() { return ByExperts(BothGrad(), x_); }
  Expr DownGrad() { return ByExperts(OfTokens(s_[kGrad]), Weighted(Hidden())); }

 private:
  Expr OfTokens(const Expr& values) {
    const Expr token = Quotient(Max(choice_, 0), Given(k_.held.size));
    return Select(choice_ >= 0, s_.At(values, {t_}, token), 0);
  }
  Expr OfExperts(const Expr& matrices) {
    return s_.Gather(matrices, {{e_, expert_}});
  }
  Expr Weighted(const Expr& values) {
    return Select(choice_ >= 0,
                  s_.At(s_[kWeights], {t_, k_}, Max(choice_, 0)) * values, 0);
  }
  Expr Back(const Expr& values) {
    return Select(place_ >= 0, s_.At(values, rows_, Max(place_, 0)), 0);
  }
  Expr ByExperts(const Expr& a, const Expr& b) {
    return s_.Scatter(Reduce::kSum, s_.Product(a, b, rows_[1].set()),
                      {{e_, expert_}});
  }

  Expr Hidden() const { return gate_ * Sigmoid(gate_) * up_; }
  Expr HiddenGrad() {
    return s_.Product(OfTokens(s_[kGrad]), OfExperts(s_[kDown]), h_.set());
  }
  Expr BothGrad() {
    return Weighted(HiddenGrad() * Select(s_.Position({half_}) == 0,
                                          up_ * SiluSlope(gate_),
                                          gate_ * Sigmoid(gate_)));
  }

  Scope& s_;
  const Label t_ = s_.label(kIds, 0);
  const Label k_ = s_.label(kIds, 1);
  const Label h_ = s_.label(kX, 1);
  const Label e_ = s_.label(kGateUp, 0);
  const Label f_ = s_.label(kGateUp, 1);
  const Label half_ =
      s_.LabelsIn(s_[kGateUp].labels() & ~LabelSetOf({e_, f_, h_}))[0];
  Labels rows_;  // The block, and the place in it.
  Expr expert_;  // Of each block.
  Expr choice_;  // Of each row, or -1 for padding.
  Expr place_;   // Of each choice, or -1 if another rank has its expert.
  Expr x_;
  Expr gate_up_;
  Expr gate_;
  Expr up_;
};

Kernel Part(const char* name, Expr (Rows::*part)()) {
  return {name, [part](Scope& s) {
            Rows rows(s);
            return rows.empty() ? Expr(0) : (rows.*part)();
          }};
}

const Kernel kExperts[] = {Part("experts", &Rows::Out),
                           Part("experts_x_grad", &Rows::XGrad),
                           Part("experts_weights_grad", &Rows::WeightsGrad),
                           Part("experts_gate_up_grad", &Rows::GateUpGrad),
                           Part("experts_down_grad", &Rows::DownGrad)};

void Experts(Rule& r) {
  const Dims t = r.Factor("t");
  const Dims k = r.Factor("k");
  const Dims e = r.Factor("e");
  const Dims f = r.Factor("f");
  const Dims h = r.WholeFactor("h");
  const Dims both = Merged(r.WholeFactor("half", 2) + f);
  const Tensor x = r.Input("x", t + h);
  const Tensor ids = r.Input("ids", t + k);
  const Tensor weights = r.Input("weights", t + k);
  const Tensor down = r.Input("down", e + h + f);
  const Tensor gate_up = r.Input("gate_up", e + both + h);
  const Tensor grad = r.Input("out_grad", t + h);
  r.RequireFloat(x);
  r.RequireFloat(weights);
  r.RequireIndex(ids);
  r.SameDType({x, gate_up, down, grad});
  if (!r.ok()) return;
  if (r.Count(e) == 0) return r.Fail("gate_up has no experts");
  r.Route(ids, t, e);
  // The loop runs over every expert and both halves, and a row meets but one
  // expert. `products` are those of its size, h by f.
  const auto experts = static_cast<double>(r.Count(e));
  const auto stage = [&](const char* kernel, absl::Span<const Tensor> inputs,
                         const char* name, const Dims& dims, double products) {
    const double held =
        1.5 / static_cast<double>(std::max<int64_t>(r.Count(h), 1)) +
        1 / static_cast<double>(std::max<int64_t>(r.Count(f), 1));
    return r.Stage(kernel, inputs, name, dims)
        .Flops(products / experts)
        .Scratch(held / experts);
  };
  if (!grad) {
    stage("experts", {x, ids, weights, gate_up, down}, "out", t + h, 3)
        .Terms({{weights, down}});
    return;
  }
  // The hidden rows are not kept. One kernel for all four would make them once.
  stage("experts_x_grad", {x, ids, weights, gate_up, down, grad}, "x_grad",
        t + h, 5)
      .Terms({{grad}});
  stage("experts_weights_grad", {x, ids, {}, gate_up, down, grad},
        "weights_grad", t + k, 0)
      .As(r.dtype("weights"))
      .Terms({{grad}});
  stage("experts_gate_up_grad", {x, ids, weights, gate_up, down, grad},
        "gate_up_grad", e + both + h, 2)
      .Terms({{grad}});
  stage("experts_down_grad", {x, ids, weights, gate_up, {}, grad}, "down_grad",
        e + h + f, 1)
      .Terms({{grad}});
}

const Family kOps(
    "Experts", {Entry("experts", "x ids weights gate_up down", "out", Experts)
                    .Grad("x ids weights gate_up down out_grad",
                          "x_grad weights_grad gate_up_grad down_grad", Experts)
                    .Paddle("")
                    .Note("See [Experts](experts.md).")});

}  // namespace
}  // namespace shardwise::experts_rules
