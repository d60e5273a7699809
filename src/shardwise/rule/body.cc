#include "shardwise/rule/body.h"

#include <bit>

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/registry.h"

namespace shardwise {
namespace {

Registry<Body>& Bodies() {
  static auto* const bodies = new Registry<Body>;
  return *bodies;
}

// The one stride by which a plain load runs over `labels`, if there is one.
std::optional<int64_t> StrideOver(const expr::Node& load,
                                  absl::Span<const Label> labels) {
  if (load.primitive != expr::Primitive::kLoad || load.arguments[0].present())
    return std::nullopt;
  std::optional<int64_t> unit;
  int64_t inner = 1;
  for (auto label = labels.rbegin(); label != labels.rend(); ++label) {
    if (label->held.size == 1) continue;
    int64_t stride = 0;
    for (const auto& [id, own] : load.source.strides)
      stride += id == label->id ? own : 0;
    if (!unit) unit = stride;
    if (stride != *unit * inner) return std::nullopt;
    inner *= label->held.size;
  }
  return unit.value_or(0);
}

}  // namespace

expr::LabelSet LabelSetOf(absl::Span<const Label> labels) {
  expr::LabelSet set = 0;
  for (const Label& label : labels) set |= label.set();
  return set;
}

int64_t NumHeld(absl::Span<const Label> labels) {
  int64_t count = 1;
  for (const Label& label : labels)
    count = SaturatingMultiply(count, label.held.size);
  return count;
}

Expr Scope::operator[](int input) const {
  return input < num_inputs() ? operands_[input + 1].value : Expr();
}

int Scope::Find(absl::string_view name) const {
  int input = 0;
  while (input < num_inputs() &&
         !((*this)[input].present() && tensor(input).name == name))
    ++input;
  return input;
}

Label Scope::label(int operand, int64_t dim) const {
  if (operand >= num_inputs()) return {};
  const Labels& all = labels(operand);
  if (dim < 0) dim += std::ssize(all);
  return dim >= 0 && dim < std::ssize(all) ? all[dim] : Label();
}

Labels Scope::LabelsIn(expr::LabelSet set) const {
  Labels labels;
  for (; set != 0; set &= set - 1)
    labels.push_back(labels_[std::countr_zero(set)]);
  return labels;
}

double Scope::constant(size_t index) {
  if (index < constants_.size()) return constants_[index];
  Fail("needs ", index + 1, " constants, but has ", constants_.size());
  return 1;
}

std::optional<expr::Number> ScalarOf(const Attrs& attrs,
                                     absl::string_view name) {
  if (const auto* flag = FindAttr<bool>(attrs, name))
    return Expr::NumberOf(*flag);
  if (const auto* whole = FindAttr<int64_t>(attrs, name))
    return Expr::NumberOf(*whole);
  if (const auto* real = FindAttr<double>(attrs, name))
    return Expr::NumberOf(*real);
  return std::nullopt;
}

Expr Scope::Scalar(absl::string_view attr) const {
  std::optional<expr::Number> number = ScalarOf(*attrs_, attr);
  if (!number) return {};
  number->varies = true;
  return Expr(*number);
}

Expr Scope::Position(absl::Span<const Label> labels) {
  expr::Source source;
  int64_t stride = 1;
  Expr looked_up;
  for (auto label = labels.rbegin(); label != labels.rend(); ++label) {
    if (label->scattered != nullptr) {
      std::vector<double> indices(label->held.size);
      for (int64_t i = 0; i < label->held.size; ++i)
        indices[i] = static_cast<double>(label->scattered->At(i));
      looked_up =
          Table({*label}, DType::kInt64, indices) * Given(stride) + looked_up;
    } else {
      source.offset += label->held.start * stride;
      if (label->id >= 0) source.strides.emplace_back(label->id, stride);
    }
    stride = SaturatingMultiply(stride, label->size);
  }
  return Expr(std::move(source)) + looked_up;
}

Expr Scope::Fold(Reduce reduce, const Expr& x,
                 std::optional<expr::LabelSet> over) const {
  if (!x.present()) return x;
  const bool logical = reduce == Reduce::kAny || reduce == Reduce::kAll;
  const Expr term = Cast(x, logical ? DType::kBool : x.type());
  const expr::LabelSet gone = over.value_or(x.labels() & ~kept_);
  if (gone == 0) return term;
  return Expr(expr::Node{.primitive = expr::Primitive::kFold,
                         .type = term.type(),
                         .arguments = {term},
                         .labels = x.labels() & ~gone,
                         .is_flag = logical,
                         .reduce = reduce,
                         .over = gone});
}

Expr Scope::Along(const Expr& x, absl::Span<const Label> labels) {
  const expr::LabelSet set = LabelSetOf(labels);
  if ((x.labels() & set) == 0 || StrideOver(*x.node(), labels)) return x;
  Labels order = LabelsIn(x.labels() & ~set);
  order.insert(order.end(), labels.begin(), labels.end());
  return Keep(x, order);
}

Expr Scope::At(const Expr& x, absl::Span<const Label> labels,
               const Expr& place) {
  const expr::LabelSet gone = LabelSetOf(labels);
  if ((x.labels() & gone) == 0) return x;
  // The zeros still run along the other labels, over which a product may sum.
  if (NumHeld(labels) == 0)
    return Keep(Cast(Expr(0), x.type()), LabelsIn(x.labels() & ~gone));
  expr::Node load = *Along(x, labels).node();
  load.arguments[0] =
      Cast(place, DType::kInt64) * Given(StrideOver(load, labels).value_or(0));
  auto& strides = load.source.strides;
  strides.erase(std::remove_if(strides.begin(), strides.end(),
                               [&](const auto& stride) {
                                 return (gone >> stride.first & 1) != 0;
                               }),
                strides.end());
  load.labels = (load.labels & ~gone) | place.labels();
  return Expr(std::move(load));
}

Expr Scope::PlaceOf(const Label& label, const Expr& index) {
  const Expr offset = Cast(index, DType::kInt64) - Given(label.held.start);
  if (label.scattered == nullptr) return offset;
  const Indices& held = *label.scattered;
  // The last entry is for all that lie outside.
  const int64_t span = held.At(held.size() - 1) + 1 - label.held.start;
  std::vector<double> places(span + 1, -1);
  for (int64_t i = 0; i < held.size(); ++i)
    places[held.At(i) - label.held.start] = static_cast<double>(i);
  const Label along = NewLabel(span + 1);
  return At(Table({along}, DType::kInt64, places), {along},
            Select(offset >= 0, Min(offset, Given(span)), Given(span)));
}

std::pair<Expr, Expr> Scope::Locate(const Picks& picks, Labels& labels) {
  Expr place;
  Expr held;
  for (const auto& [label, index] : picks) {
    const Expr local = PlaceOf(label, index);
    const Expr size = Given(label.held.size);
    place = place.present() ? place * size + local : local;
    held = held && local >= 0 && local < size;
    labels.push_back(label);
  }
  return {place, held};
}

Expr Scope::Gather(const Expr& x, const Picks& picks, const Expr& otherwise) {
  if (picks.empty()) return x;
  Labels labels;
  const auto [place, held] = Locate(picks, labels);
  return Select(held, At(x, labels, Select(held, place, 0)), otherwise);
}

// The host works out who goes where, and the device then joins the values of
// each target in pairs, round by round. So it needs no atomics, and every
// device and every replica adds in the same order.
Expr Scope::Scatter(Reduce reduce, const Expr& values, const Picks& picks,
                    std::optional<expr::LabelSet> over) {
  Labels picked;
  const auto [place, held] = Locate(picks, picked);
  const expr::LabelSet gone =
      over.value_or((values.labels() | place.labels()) & ~kept_);
  Expr terms = Fold(reduce, values, gone & ~place.labels());
  if (picks.empty()) return terms;
  // Labels that an index varies along and that stay come first on both sides.
  Labels targets = LabelsIn(place.labels() & ~gone);
  Labels sources = targets;
  const Labels spent = LabelsIn(place.labels() & gone);
  targets.insert(targets.end(), picked.begin(), picked.end());
  sources.insert(sources.end(), spent.begin(), spent.end());

  std::vector<std::vector<double>> members(NumHeld(targets));
  const std::vector<int64_t> places = Read(Select(held, place, -1), sources);
  size_t most = 0;
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    if (places[i] < 0 || places[i] >= NumHeld(picked)) continue;
    auto& list = members[i / NumHeld(spent) * NumHeld(picked) + places[i]];
    list.push_back(static_cast<double>(i));
    most = std::max(most, list.size());
  }
  for (bool last = false; !last; most = (most + 1) / 2) {
    last = most <= 2;
    std::array<std::vector<double>, 2> pairs;
    for (std::vector<double>& list : members) {
      const size_t count = last ? 1 : (list.size() + 1) / 2;
      list.resize(2 * count, -1);
      for (size_t i = 0; i < count; ++i) {
        pairs[0].push_back(list[2 * i]);
        pairs[1].push_back(list[2 * i + 1]);
        list[i] = static_cast<double>(pairs[0].size() - 1);
      }
      list.resize(count);
    }
    const Labels next = last ? targets : Labels{NewLabel(std::ssize(pairs[0]))};
    const auto side = [&](int i) {
      const Expr from = Table(next, DType::kInt64, pairs[i]);
      return Select(from >= 0, At(terms, sources, Max(from, 0)),
                    Identity(reduce));
    };
    terms = Along(terms, sources);
    terms = Join(reduce, side(0), side(1));
    sources = next;
  }
  return terms;
}

void Scope::RequireWithin(int input, Range valid,
                          std::optional<int64_t> ignored, const Expr& part) {
  const Expr indices = part.present() ? part : (*this)[input];
  if (!indices.present()) return;
  for (const int64_t index : Read(indices, LabelsIn(indices.labels()))) {
    if (index == ignored || (index >= valid.start && index < valid.end()))
      continue;
    return Fail(tensor(input).name, " holds ", index, ", but must be from ",
                valid.start, " to ", valid.end() - 1,
                ignored ? ", or ignore_index" : "");
  }
}

Kernel::Kernel(std::string name, Body body) : name_(std::move(name)) {
  if (!Bodies().Add(name_, std::move(body)))
    WarnOnLoad(Invalid("a kernel named ", Quoted(name_), " exists already"));
}

const Body* FindBody(absl::string_view kernel) { return Bodies().Find(kernel); }

std::vector<std::string> BodyNames() { return Bodies().Names(); }

}  // namespace shardwise
