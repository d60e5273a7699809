#include "shardwise/solve/search.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "absl/algorithm/container.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/solve/blend.h"
#include "shardwise/solve/relaxation.h"

namespace shardwise {
namespace {

// The gap at which it stops at first, and once a part of its budget is spent.
constexpr double kFineGap = 1e-4;
constexpr double kCoarseGap = 8e-3;
constexpr double kFinePart = 0.05;
// One at which it tries no further blends.
constexpr double kBlendGap = 1e-3;
// Layers that differ are harder to read and to run, so they must gain this.
constexpr double kCostOfVariety = 3e-4;
// Messages are floats.
constexpr double kRounding = 1e-6;

constexpr double kWorkASecond = 4e9;
constexpr double kWorkOfAValue = 100;  // For all but the sweeps of a round.
constexpr double kWorkOfALink = 5000;
constexpr size_t kLeastToFold = 300;
constexpr size_t kMostSolutions = 48;
constexpr size_t kMostLenders = 10;
// Of changes of the multipliers, at the root and further down.
constexpr int kRootRounds = 32;
constexpr int kRounds = 4;
constexpr int kMostSweeps = 40;
// A sweep that raises the bound by less is the last.
constexpr double kRootStall = 2e-5;
constexpr double kStall = 2e-4;
// Where the credit is this many times the objective, nothing keeps the cap.
constexpr double kHopeless = 1e3;

}  // namespace

// The search over one form of the problem.
class Minimiser::Tree {
 public:
  Tree(Minimiser& owner, bool is_tied)
      : owner_(owner),
        goal_(owner.goal_),
        is_tied_(is_tied),
        problem_(is_tied ? owner.folding_.folded() : owner.problem_),
        root_(goal_, problem_.num_terms) {}

  double bound() const { return bound_; }

  void Inherit(const Tree& tied) {
    root_ = tied.root_;
    Weighing weighing(problem_, root_.weights, {});
    relaxation_.Start(weighing);
    relaxation_.Inherit(tied.root_messages_, owner_.folding_.link_places());
    for (const Assignment& values : tied.root_support_)
      Remember(owner_.folding_.Unfold(values));
  }

  absl::Status Scout(double rival) {
    is_scouting_ = true;
    const absl::Status status = Run(rival, kNever, 0);
    is_scouting_ = false;
    return status;
  }

  absl::Status Run(double rival, double fine_budget, double budget) {
    rival_ = rival;
    if (!is_tied_ && !owner_.best_.empty()) Remember(owner_.best_);
    const double start = Work();
    std::multimap<double, Node> open;
    open.emplace(-kNever, Node{root_, /*is_root=*/true});
    closed_ = kNever;
    do {
      gap_ = Work() - start < fine_budget ? kFineGap : kCoarseGap;
      if (open.begin()->first >= Cutoff()) break;
      Node node = std::move(open.extract(open.begin()).mapped());
      SW_RETURN_IF_ERROR(Bound(node));
      // Where the bound is still rising, sweeps gain more than branches.
      for (double last = -kNever;
           node.is_root && !is_tied_ && owner_.tied_ && node.bound < Cutoff() &&
           node.bound - last > kCostOfVariety * node.bound &&
           Work() - start < budget;) {
        last = node.bound;
        SW_RETURN_IF_ERROR(
            Relax(node, Multipliers(node.multipliers), kRootStall));
      }
      if (node.bound >= Cutoff()) {
        closed_ = std::min(closed_, node.bound);
        continue;
      }
      for (Node& child : Split(node))
        open.emplace(node.bound, std::move(child));
    } while (!open.empty() && Work() - start < budget);
    bound_ = std::min(closed_, open.empty() ? kNever : open.begin()->first);
    return absl::OkStatus();
  }

 private:
  struct Node {
    Multipliers multipliers;
    bool is_root = false;
    Barred barred;
    double bound = -kNever;
  };

  struct Known {
    Assignment values;
    Terms terms;
  };

  double Work() const { return relaxation_.work() + work_; }
  double Cutoff() const {
    return std::min(owner_.objective_, rival_) * (1 - gap_);
  }
  Assignment Whole(const Assignment& values) const {
    return is_tied_ ? owner_.folding_.Unfold(values) : values;
  }

  void Remember(Assignment values) {
    Terms terms = problem_.TermsOf(values);
    if (!std::isfinite(goal_.Objective(terms))) return;
    std::erase_if(known_, [&](const Known& k) { return k.values == values; });
    if (known_.size() == kMostSolutions) known_.erase(known_.begin());
    known_.push_back({std::move(values), std::move(terms)});
  }

  // Those that `node` allows, with the terms that the judge has added since.
  std::vector<const Known*> Within(const Node& node) {
    if (owner_.problem_.num_terms > problem_.num_terms)
      owner_.folding_.Refresh();
    std::vector<const Known*> found;
    for (Known& known : known_) {
      if (std::ssize(known.terms) < problem_.num_terms)
        known.terms = problem_.TermsOf(known.values);
      bool is_barred = false;
      for (int v = 0;
           !node.barred.empty() && !is_barred && v < std::ssize(known.values);
           ++v) {
        is_barred = node.barred[weighing_->start(v) + known.values[v]];
      }
      if (!is_barred) found.push_back(&known);
    }
    return found;
  }

  const Known* Cheapest(const Node& node, const Multipliers& multipliers) {
    const std::vector<const Known*> all = Within(node);
    const auto found = std::ranges::min_element(
        all, {}, [&](const Known* k) { return multipliers.Value(k->terms); });
    return found == all.end() ? nullptr : *found;
  }

  // Raises the node's bound under `multipliers`, until that slows down.
  absl::Status Relax(Node& node, const Multipliers& multipliers, double stall) {
    if (4 * multipliers.credit < credit_ && credit_ > Cutoff())
      relaxation_.Forget();
    credit_ = multipliers.credit;
    relaxation_.Start(
        weighing_.emplace(problem_, multipliers.weights, node.barred));
    work_ += kWorkOfAValue * static_cast<double>(weighing_->start(
                                 static_cast<int>(problem_.variables.size()))) +
             kWorkOfALink * static_cast<double>(problem_.links.size());
    double last = std::numeric_limits<double>::lowest();
    for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
      SW_RETURN_IF_ERROR(CheckInterrupt());
      const double slack = (owner_.tied_ && node.is_root) || sweep == 0
                               ? kNever
                               : Cutoff() - last;
      if (slack < kNever) closed_ = std::min(closed_, Cutoff());
      const double cost = relaxation_.Sweep(slack, node.barred);
      const double bound = cost * (1 - kRounding) - credit_;
      if (bound > node.bound) {
        node.bound = bound;
        node.multipliers = multipliers;
      }
      const double gain =
          (bound - std::exchange(last, bound)) / std::abs(bound);
      // The bound of the whole is shown, so it may rise a little further.
      const bool is_shown = node.is_root && !is_tied_ && rival_ == kNever;
      if (!(gain >= stall) ||
          (node.bound >= Cutoff() && (!is_shown || gain < kCostOfVariety)))
        break;
    }
    return absl::OkStatus();
  }

  // The rounding, mixed with the likeliest values and with the best known.
  absl::Status Solve(const Node& node, const Multipliers& multipliers) {
    latest_ = relaxation_.Round();
    weighing_->Settle(latest_);
    const Known* rival = Cheapest(node, multipliers);
    std::vector<Shortlist> lists;
    for (int v = 0; v < std::ssize(latest_); ++v) {
      const std::vector<float> beliefs = relaxation_.Beliefs(v);
      Shortlist& list = lists.emplace_back(1, latest_[v]);
      for (const int value :
           {static_cast<int>(absl::c_min_element(beliefs) - beliefs.begin()),
            rival != nullptr ? rival->values[v] : latest_[v]}) {
        if (!absl::c_linear_search(list, value)) list.push_back(value);
      }
    }
    SW_RETURN_IF_ERROR(weighing_->Mix(lists, latest_));
    weighing_->Settle(latest_);
    Remember(latest_);
    return owner_.Offer(Whole(latest_));
  }

  // Sets `support_`, with the largest share first.
  std::optional<Balance> Weigh(const Node& node, double most_credit) {
    const std::vector<const Known*> all = Within(node);
    support_.clear();
    if (all.empty()) return std::nullopt;
    std::vector<Terms> terms;
    terms.reserve(all.size());
    for (const Known* known : all) terms.push_back(known->terms);
    Balance balance = BestMultipliers(goal_, terms, most_credit);
    std::multimap<double, const Known*> sorted;
    for (size_t i = 0; i < all.size(); ++i) {
      if (balance.shares[i] > 1e-9) sorted.emplace(-balance.shares[i], all[i]);
    }
    for (const auto& [share, known] : sorted) support_.push_back(known->values);
    return balance;
  }

  bool IsGoodEnough(const Node& node, const Goal& goal,
                    const Assignment& values) const {
    const Terms terms = owner_.problem_.TermsOf(values);
    return (goal.cap == 0 || goal.Peak(terms) <= goal.cap) &&
           goal.Objective(terms) * (1 - kBlendGap) <= node.bound;
  }

  // From each solution of the support, and from the best, towards the others.
  absl::Status OfferBlends(const Node& node) {
    if (is_scouting_) return absl::OkStatus();
    const Problem& whole = owner_.problem_;
    std::vector<Assignment> ends;
    ends.reserve(support_.size() + 1);
    for (const Assignment& values : support_) ends.push_back(Whole(values));
    if (!owner_.best_.empty() && !absl::c_linear_search(ends, owner_.best_))
      ends.push_back(owner_.best_);
    // At a root, the others that are nearly as good lend their patches too.
    std::vector<const Known*> near =
        node.is_root ? Within(node) : std::vector<const Known*>();
    std::ranges::stable_sort(near, {}, [&](const Known* known) {
      return node.multipliers.Value(known->terms);
    });
    std::vector<Assignment> pool = ends;
    for (size_t i = 0; i < std::min(near.size(), kMostLenders); ++i) {
      Assignment values = Whole(near[i]->values);
      if (!absl::c_linear_search(pool, values))
        pool.push_back(std::move(values));
    }
    const double credit = node.multipliers.credit;
    for (const Assignment& start : ends) {
      Goal goal = goal_;
      for (int attempt = 0; attempt < 3 && node.bound < Cutoff(); ++attempt) {
        Assignment values = start;
        Blend(whole, goal, credit, pool, values);
        const Assignment blended = values;
        for (size_t i = 0; i < ends.size() && !IsGoodEnough(node, goal, values);
             ++i)
          Splice(whole, goal, ends[i], values);
        if (values != blended) Blend(whole, goal, credit, pool, values);
        work_ += kWorkOfALink * static_cast<double>(whole.links.size());
        const int num_terms = owner_.problem_.num_terms;
        SW_RETURN_IF_ERROR(owner_.Offer(values));
        const auto judged = owner_.peaks_.find(values);
        if (goal.cap == 0 || judged == owner_.peaks_.end() ||
            judged->second <= goal_.cap)
          break;
        if (owner_.problem_.num_terms > num_terms) continue;
        goal.cap -= judged->second - goal_.cap;
        if (goal.cap <= 0) break;
      }
      if (!owner_.best_.empty() && IsGoodEnough(node, goal_, owner_.best_))
        break;
    }
    return absl::OkStatus();
  }

  absl::Status Bound(Node& node) {
    Multipliers tried = node.multipliers;
    double most_credit = 2 * tried.credit;
    const double stall = node.is_root ? kRootStall : kStall;
    for (int round = 0; round < (node.is_root ? kRootRounds : kRounds);
         ++round) {
      const double before = node.bound;
      SW_RETURN_IF_ERROR(Relax(node, tried, stall));
      if (node.is_root && is_tied_ && node.bound > before)
        root_messages_ = relaxation_;
      if (node.bound >= Cutoff()) break;
      SW_RETURN_IF_ERROR(Solve(node, tried));
      const Known* cheapest = Cheapest(node, tried);
      if (cheapest == nullptr) {
        support_.clear();
        break;
      }
      const double objective = goal_.Objective(cheapest->terms);
      if (tried.credit > kHopeless * objective && Cutoff() == kNever &&
          node.bound > 2 * objective) {
        node.bound = kNever;
        break;
      }
      most_credit = std::max({most_credit, objective / 8, 4 * tried.credit});
      std::optional<Balance> balance = Weigh(node, most_credit);
      const double reached =
          std::max(node.bound, tried.Value(Cheapest(node, tried)->terms));
      if (balance->value <= reached + kFineGap * objective) {
        // Blends may bring new peaks to light.
        const int num_terms = problem_.num_terms;
        SW_RETURN_IF_ERROR(OfferBlends(node));
        if (owner_.problem_.num_terms == num_terms || node.bound >= Cutoff())
          break;
        balance = Weigh(node, most_credit);
      } else if (round + 1 == (node.is_root ? kRootRounds : kRounds)) {
        SW_RETURN_IF_ERROR(OfferBlends(node));
      }
      tried = balance->multipliers;
    }
    if (node.is_root) {
      root_ = node.multipliers;
      root_support_ = support_;
    }
    return absl::OkStatus();
  }

  // The part of a value's cost that the multipliers decide.
  double Priced(const Node& node, int v, int value) const {
    Terms terms(problem_.num_terms);
    Problem::Add(problem_.variables[v], value, absl::MakeSpan(terms));
    terms[0] = 0;
    return node.multipliers.Value(terms);
  }

  // A variable, and which of its values go to the first branch.
  using Fork = std::pair<int, std::function<bool(int)>>;

  // Where two solutions that the bound mixes differ most.
  Fork Between(const Node& node, const Assignment& a,
               const Assignment& b) const {
    int chosen = -1;
    double most = -1;
    for (int v = 0; v < std::ssize(a); ++v) {
      if (a[v] == b[v]) continue;
      const double apart =
          std::abs(Priced(node, v, a[v]) - Priced(node, v, b[v]));
      if (apart > most) std::tie(most, chosen) = std::pair(apart, v);
    }
    const Problem::Variable& variable = problem_.variables[chosen];
    const int own = a[chosen];
    if (variable.StateOf(own) != variable.StateOf(b[chosen])) {
      return {chosen, [&variable, own](int x) {
                return variable.StateOf(x) == variable.StateOf(own);
              }};
    }
    if (most == 0) return {chosen, [own](int x) { return x == own; }};
    return {chosen, [=, this, &node](int x) {
              return std::abs(Priced(node, chosen, x) -
                              Priced(node, chosen, own)) < most / 2;
            }};
  }

  // Where `values` go most against the relaxation.
  Fork Against(const Assignment& values) const {
    int chosen = -1;
    double most = -1;
    int kept = 0;
    for (int v = 0; v < std::ssize(values); ++v) {
      const absl::Span<const double> costs = weighing_->costs(v);
      if (costs.size() - absl::c_count(costs, kNever) < 2) continue;
      const std::vector<float> beliefs = relaxation_.Beliefs(v);
      const auto best = absl::c_min_element(beliefs);
      double regret = beliefs[values[v]] - *best;
      for (const Weighing::Arm arm : weighing_->arms(v)) {
        const int other = values[arm.other];
        regret +=
            std::abs(arm.side == 0
                         ? weighing_->LinkCost(arm.link, values[v], other)
                         : weighing_->LinkCost(arm.link, other, values[v])) /
            16;
      }
      if (regret <= most) continue;
      std::tie(most, chosen) = std::pair(regret, v);
      kept = costs[values[v]] < kNever
                 ? values[v]
                 : static_cast<int>(best - beliefs.begin());
    }
    return {chosen, [kept](int x) { return x == kept; }};
  }

  std::vector<Node> Split(const Node& node) {
    const auto [v, goes_first] =
        support_.size() > 1 ? Between(node, support_[0], support_[1])
                            : Against(support_.empty() ? latest_ : support_[0]);
    if (v < 0) return {};
    std::vector<Node> children(2, node);
    for (Node& child : children) {
      child.is_root = false;
      child.barred.resize(
          weighing_->start(static_cast<int>(problem_.variables.size())));
    }
    for (int x = 0; x < problem_.variables[v].size(); ++x)
      children[goes_first(x) ? 1 : 0].barred[weighing_->start(v) + x] = true;
    return children;
  }

  Minimiser& owner_;
  const Goal& goal_;
  const bool is_tied_;
  const Problem& problem_;

  std::optional<Weighing> weighing_;
  Relaxation relaxation_;
  double credit_ = 0;  // Of the weighing.
  std::vector<Known> known_;
  Assignment latest_;
  std::vector<Assignment> support_;  // The solutions that the bound mixes.

  Multipliers root_;
  Relaxation root_messages_;
  std::vector<Assignment> root_support_;

  bool is_scouting_ = false;
  double rival_ = kNever;
  double gap_ = kFineGap;
  double closed_ = kNever;  // The least bound of what it has set aside.
  double bound_ = 0;
  double work_ = 0;
};

Minimiser::Minimiser(const Problem& problem, Goal goal, double effort,
                     Judge judge)
    : problem_(problem),
      goal_(std::move(goal)),
      effort_(effort * kWorkASecond),
      judge_(std::move(judge)),
      folding_(problem),
      free_(std::make_unique<Tree>(*this, /*is_tied=*/false)) {
  if (problem.variables.size() >=
      std::max(kLeastToFold, 3 * folding_.folded().variables.size() / 2))
    tied_ = std::make_unique<Tree>(*this, /*is_tied=*/true);
}

Minimiser::~Minimiser() = default;

absl::Status Minimiser::Offer(const Assignment& values) {
  const Terms terms = problem_.TermsOf(values);
  const double handicap =
      tied_ && !folding_.Ties(values) ? 1 + kCostOfVariety : 1;
  double objective = goal_.Objective(terms) * handicap;
  const double seen = goal_.Peak(terms);
  uncapped_ = std::min(uncapped_, objective);
  if (!(objective < objective_) || (goal_.cap > 0 && seen > goal_.cap))
    return absl::OkStatus();
  if (judge_) {
    if (!peaks_.contains(values)) {
      SW_ASSIGN_OR_RETURN(const double peak, judge_(values));
      peaks_[values] = peak;
    }
    const double peak = peaks_[values];
    if (goal_.cap == 0) objective += (peak - seen) * handicap;
    if (objective >= objective_ || (goal_.cap > 0 && peak > goal_.cap))
      return absl::OkStatus();
  }
  best_ = values;
  objective_ = objective;
  return absl::OkStatus();
}

absl::StatusOr<double> Minimiser::Scout(double rival) {
  Tree& tree = tied_ ? *tied_ : *free_;
  SW_RETURN_IF_ERROR(tree.Scout(rival));
  return std::min(tree.bound(), objective_);
}

absl::Status Minimiser::Explore(double rival) {
  return tied_ ? tied_->Run(rival, kFinePart * effort_, effort_)
               : free_->Run(rival, kFinePart * effort_, effort_);
}

absl::Status Minimiser::Prove() {
  if (!tied_) return absl::OkStatus();
  if (problem_.num_terms > folding_.folded().num_terms) folding_.Refresh();
  free_->Inherit(*tied_);
  return free_->Run(kNever, 0, effort_);
}

double Minimiser::bound() const {
  if (best_.empty()) return free_->bound();
  return std::min(free_->bound(), goal_.Objective(problem_.TermsOf(best_)));
}

}  // namespace shardwise
