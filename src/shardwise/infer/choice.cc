#include "shardwise/infer/choice.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

constexpr size_t kMaxChoices = 4096;
constexpr int kMaxAttempts = 1 << 20;

// Whether reducing `stage`'s inputs first or its output afterwards is the same.
bool Commutes(const Stage& stage, Reduce reduce) {
  if (stage.terms.empty()) return false;
  if (stage.reduce != Reduce::kSum)
    return stage.moves && stage.reduce == reduce;
  return reduce == Reduce::kSum || reduce == Reduce::kAvg ||
         (stage.moves && stage.reduced == 0);
}

// All that ChoiceLister may read. Sizes and names are not part of it, so the
// calls of an op mostly share one.
using Structure = absl::InlinedVector<uint64_t, 128>;

Structure StructureOf(const Declaration& declaration,
                      absl::Span<const Reduce> carried) {
  Structure words;
  // Up to four small numbers share a word.
  const auto add = [&](auto... values) {
    static_assert(sizeof...(values) <= 4);
    uint64_t word = 0;
    ((word = word << 16 | static_cast<uint16_t>(values)), ...);
    words.push_back(word);
  };
  add(declaration.factors.size(), declaration.tensors.size(),
      declaration.stages.size());
  const auto add_list = [&](const TensorIds& ids) {
    add(ids.size());
    for (const int id : ids) add(id);
  };
  add(declaration.routing.rows, declaration.routing.to);
  for (const Factor& factor : declaration.factors) add(factor.whole);
  for (const TensorDecl& tensor : declaration.tensors) {
    words.push_back(tensor.factors);
    add(tensor.producer, tensor.consumed, tensor.per_part,
        tensor.is_shape_only);
  }
  for (const Stage& stage : declaration.stages) {
    words.push_back(stage.factors);
    words.push_back(stage.reduced);
    add(stage.output, stage.reduce, stage.moves, stage.terms.size());
    add_list(stage.inputs);
    add(stage.only_extreme.value_or(Reduce::kSum));
    add_list(stage.rising);
    add_list(stage.falling);
    for (const TensorIds& term : stage.terms) add_list(term);
  }
  for (const Reduce reduce : carried) add(reduce);
  return words;
}

// Walks the stages in order. Each demands a state of its inputs, and a path
// ends where two stages demand different states of one tensor.
class ChoiceLister {
 public:
  explicit ChoiceLister(const Declaration& declaration) : decl_(declaration) {
    choices_.reserve(8);
  }

  void Start(int factor, std::optional<Reduce> carried) {
    Choice choice{.factor = factor, .carried = carried};
    choice.tensors.resize(decl_.tensors.size());
    Visit(choice, 0, factor);
  }

  // As the split of the factor that rows are routed to, but with the rows split
  // outside the op.
  void AddDispatch() {
    const auto [ids, rows, to] = decl_.routing;
    if (ids == kAbsent) return;
    Choice choice = *std::ranges::find(choices_, to, &Choice::factor);
    choice.factor = rows;
    choice.routed_to = to;
    for (size_t id = 0; id < choice.tensors.size(); ++id) {
      if (HasFactor(decl_.tensors[id].factors, rows))
        choice.tensors[id].used = AxisState::Split(rows);
    }
    choices_.push_back(std::move(choice));
  }

  absl::StatusOr<std::vector<Choice>> Finish() && {
    if (Exhausted()) {
      return TooLarge("one mesh axis has more choices than the limit of ",
                      kMaxChoices, "; declare fewer terms or stages");
    }
    return std::move(choices_);
  }

 private:
  // One stage's share of a choice.
  struct Attempt {
    size_t stage;
    int split;  // The factor that the axis is splitting at this point, or -1.
    AxisState output;
    TensorIds partial_inputs;
    std::optional<AxisState> partial;  // How those lie, if not as the output.
  };

  bool Exhausted() const {
    return choices_.size() > kMaxChoices || attempts_ > kMaxAttempts;
  }

  bool TermHas(const TensorIds& term, int factor) const {
    return absl::c_any_of(term, [&](int id) {
      return HasFactor(decl_.tensors[id].factors, factor);
    });
  }

  // May change `choice`, as may all that follow: callers that branch copy it.
  void Visit(Choice& choice, size_t index, int split) {
    if (index == decl_.stages.size()) return Emit(choice);
    const Stage& stage = decl_.stages[index];
    Attempt attempt{index, split, AxisState::Replicated()};
    if (HasFactor(stage.reduced, split)) {
      attempt.output = AxisState::Partial(stage.reduce);
      const auto has = [&](auto& term) { return TermHas(term, split); };
      if (stage.reduce == Reduce::kSum && absl::c_any_of(stage.terms, has)) {
        return PickPartials(choice, attempt, 0);
      }
      // The factor comes from an input outside the terms. With several terms,
      // the declaration does not say which of them the sum runs over.
      if (stage.terms.size() > 1) return;
    } else if (HasFactor(stage.factors, split)) {
      attempt.output = AxisState::Split(split);
    } else if (choice.carried) {
      Carry(choice, index, split, *choice.carried);
    }
    Apply(choice, attempt);
  }

  // The ways in which a partial can pass through a stage.
  void Carry(const Choice& choice, size_t index, int split, Reduce reduce) {
    const Stage& stage = decl_.stages[index];
    if (Commutes(stage, reduce)) {
      Attempt carry{index, split, AxisState::Partial(reduce)};
      PickPartials(choice, carry, 0);
    }
    if ((reduce != Reduce::kMax && reduce != Reduce::kMin) ||
        stage.only_extreme.value_or(reduce) != reduce)
      return;
    const auto through = [&](int id, Reduce result) {
      Choice branch = choice;
      Apply(branch, {index,
                     split,
                     AxisState::Partial(result),
                     {id},
                     AxisState::Partial(reduce)});
    };
    for (int id : stage.rising) through(id, reduce);
    for (int id : stage.falling) {
      through(id, reduce == Reduce::kMax ? Reduce::kMin : Reduce::kMax);
    }
  }

  // Takes as partial exactly one input of each term, from `first_term` on, that
  // does not run over the split factor, and no input of a term that does.
  void PickPartials(const Choice& choice, Attempt& attempt, size_t first_term) {
    const auto& terms = decl_.stages[attempt.stage].terms;
    const auto missing = [&](const TensorIds& term) {
      const auto picked = absl::c_count_if(term, [&](int id) {
        return absl::c_linear_search(attempt.partial_inputs, id);
      });
      return (TermHas(term, attempt.split) ? 0 : 1) - picked;
    };
    for (size_t t = first_term; t < terms.size(); ++t) {
      if (missing(terms[t]) != 1) continue;
      for (int id : terms[t]) {
        if (++attempts_, Exhausted()) return;
        attempt.partial_inputs.push_back(id);
        PickPartials(choice, attempt, t + 1);
        attempt.partial_inputs.pop_back();
      }
      return;
    }
    if (absl::c_all_of(terms, [&](auto& term) { return missing(term) == 0; })) {
      Choice branch = choice;
      Apply(branch, attempt);
    }
  }

  bool Demand(Choice& choice, int id, AxisState state) const {
    auto& [made, used] = choice.tensors[id];
    if (used.is_set()) return used == state;
    used = state;
    if (decl_.tensors[id].producer < 0) made = state;
    const bool is_summary =
        made.is_split() && made.factor() == decl_.tensors[id].per_part;
    return made == state || ((made.is_partial() || is_summary) &&
                             state == AxisState::Replicated());
  }

  void Apply(Choice& choice, const Attempt& attempt) {
    if (++attempts_, Exhausted()) return;
    const Stage& stage = decl_.stages[attempt.stage];
    for (int id : stage.inputs) {
      if (id == kAbsent) continue;
      const AxisState state =
          absl::c_linear_search(attempt.partial_inputs, id)
              ? attempt.partial.value_or(attempt.output)
          : HasFactor(decl_.tensors[id].FactorsAsRead(), attempt.split)
              ? AxisState::Split(attempt.split)
              : AxisState::Replicated();
      if (!Demand(choice, id, state)) return;
    }
    choice.tensors[stage.output].made = attempt.output;
    if (attempt.output.is_partial()) Scatter(choice, attempt);
    Visit(choice, attempt.stage + 1, attempt.split);
  }

  // Reduces the stage's partial output to a split along each of its factors.
  void Scatter(const Choice& choice, const Attempt& attempt) {
    const int id = decl_.stages[attempt.stage].output;
    const TensorDecl& tensor = decl_.tensors[id];
    if (!tensor.consumed || choice.scattered != kAbsent) return;
    for (size_t s = attempt.stage + 1; s < decl_.stages.size(); ++s) {
      if (HasFactor(decl_.stages[s].factors, attempt.split)) return;
    }
    for (int f = 0; f < std::ssize(decl_.factors); ++f) {
      if (!HasFactor(tensor.factors, f) || decl_.factors[f].whole) continue;
      Choice branch = choice;
      branch.scattered = id;
      branch.tensors[id].used = AxisState::Split(f);
      Visit(branch, attempt.stage + 1, f);
    }
  }

  void Emit(Choice& choice) {
    bool replicated = true;
    for (size_t id = 0; id < choice.tensors.size(); ++id) {
      auto& [made, used] = choice.tensors[id];
      // An input that no stage reads lies as the others do.
      if (!made.is_set()) {
        made = HasFactor(decl_.tensors[id].factors, choice.factor)
                   ? AxisState::Split(choice.factor)
                   : AxisState::Replicated();
      }
      if (!used.is_set()) used = made;
      replicated = replicated && made == AxisState::Replicated();
    }
    for (size_t id = 0;
         choice.carried && replicated && id < choice.tensors.size(); ++id) {
      if (!decl_.tensors[id].is_shape_only) continue;
      const AxisState partial = AxisState::Partial(*choice.carried);
      choice.tensors[id] = {partial, partial};
      replicated = false;
    }
    if (replicated == choice.replicates())
      choices_.push_back(std::move(choice));
  }

  const Declaration& decl_;
  std::vector<Choice> choices_;
  int attempts_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const std::vector<Choice>>> ListChoices(
    const Declaration& declaration, absl::Span<const Reduce> carried) {
  // Listing would be a third of an inference on a small mesh.
  constexpr size_t kRemembered = 32;
  thread_local std::deque<
      std::pair<Structure, std::shared_ptr<const std::vector<Choice>>>>
      recent;
  Structure structure = StructureOf(declaration, carried);
  for (const auto& [known, choices] : recent) {
    if (known == structure) return choices;
  }
  ChoiceLister lister(declaration);
  for (int f = 0; f < std::ssize(declaration.factors); ++f) {
    if (!declaration.factors[f].whole) lister.Start(f, std::nullopt);
  }
  lister.Start(-1, std::nullopt);
  for (Reduce reduce : carried) lister.Start(-1, reduce);
  lister.AddDispatch();
  SW_ASSIGN_OR_RETURN(std::vector<Choice> listed, std::move(lister).Finish());
  auto choices = std::make_shared<const std::vector<Choice>>(std::move(listed));
  if (choices->size() * declaration.tensors.size() <= kMaxChoices) {
    if (recent.size() == kRemembered) recent.pop_back();
    recent.emplace_front(std::move(structure), choices);
  }
  return choices;
}

bool MayMeetInfinity(const Declaration& declaration, const Choice& choice,
                     std::optional<TensorSet> unbounded) {
  const auto is_partial = [&](int id) {
    return id != kAbsent && choice.tensors[id].used.is_partial();
  };
  return absl::c_any_of(declaration.stages, [&](const Stage& stage) {
    if (stage.moves || absl::c_none_of(stage.inputs, is_partial)) return false;
    if (stage.diverges && !choice.carries_order()) return true;
    // float16 has so little room that a term may overflow where the value does
    // not, as soon as anything enlarges it.
    const bool is_tight =
        choice.carried && !choice.carries_order() && unbounded &&
        declaration.tensors[stage.output].dtype == DType::kFloat16;
    const auto enlarges = [](double factor) { return std::abs(factor) > 1; };
    if (is_tight && absl::c_any_of(stage.constants, enlarges)) return true;
    return absl::c_any_of(stage.inputs, [&](int id) {
      if (id == kAbsent || is_partial(id)) return false;
      if (choice.carries_order()) return true;
      const auto is_only_added = [&](const TensorIds& term) {
        return absl::c_linear_search(term, id) &&
               absl::c_none_of(term, is_partial);
      };
      return (is_tight ||
              (unbounded && (*unbounded)[id % unbounded->size()])) &&
             absl::c_none_of(stage.terms, is_only_added);
    });
  });
}

std::string ChoiceName(const Declaration& declaration, const Choice& choice) {
  if (choice.replicates()) return "R";
  std::vector<absl::string_view> partial;
  std::string inner;
  for (size_t id = 0; id < choice.tensors.size(); ++id) {
    const TensorDecl& tensor = declaration.tensors[id];
    const auto [made, used] = choice.tensors[id];
    if (!made.is_partial()) continue;
    if (tensor.producer < 0) {
      partial.push_back(tensor.name);
    } else if (tensor.consumed &&
               !declaration.stages[tensor.producer].optional) {
      absl::StrAppend(&inner, ">",
                      used.is_split() ? declaration.factors[used.factor()].name
                      : used.is_partial() ? "P"
                                          : "R");
    }
  }
  std::string name;
  if (choice.factor >= 0) name = declaration.factors[choice.factor].name;
  if (choice.dispatches())
    absl::StrAppend(&name, "@", declaration.factors[choice.routed_to].name);
  if (!partial.empty()) {
    const Reduce reduce = choice.carried.value_or(Reduce::kSum);
    absl::StrAppend(&name, name.empty() ? "P" : "+P",
                    reduce == Reduce::kSum ? "" : Name(reduce), "(",
                    absl::StrJoin(partial, ","), ")");
  }
  return name + inner;
}

}  // namespace shardwise
