// References for the ops that read or write by indices, and their gradients.
#include <algorithm>

#include "absl/strings/match.h"
#include "shardwise/verify/references/indexing.h"

namespace shardwise::places_references {
namespace {

using Input = Example::Input;

// The elements that are read or written, and where each lies in x.
struct Pairs {
  Shape shape;
  std::function<Shape(Shape)> place;
};

int64_t Wrap(double index, int64_t size) {
  return static_cast<int64_t>(index) + (index < 0 ? size : 0);
}

Pairs ByList(const ReferenceCall& call, const Shape& x) {
  const Values& index = *call.input("index");
  const size_t d = DimAt(call.attr<int64_t>("axis"), x);
  Shape shape = x;
  shape[d] = std::ssize(index.data);
  if (index.shape.empty()) shape.erase(shape.begin() + d);
  return {shape, [&index, d, x](Shape i) {
            if (index.shape.empty()) i.insert(i.begin() + d, 0);
            i[d] = Wrap(index.data[i[d]], x[d]);
            return i;
          }};
}

Pairs AlongAxis(const ReferenceCall& call, const Shape& x) {
  const Values& indices = *call.input("indices");
  const size_t axis = DimAt(call.attr<int64_t>("axis"), x);
  Shape shape = indices.shape;
  for (size_t d = 0; d < x.size() && call.attr<bool>("broadcast"); ++d) {
    if (d != axis && shape[d] == 1) shape[d] = x[d];
  }
  return {shape, [&indices, axis, x](Shape i) {
            i[axis] = Wrap(At(indices, i), x[axis]);
            return i;
          }};
}

Pairs ByTuple(const ReferenceCall& call, const Shape& x) {
  std::vector<const Values*> indices;
  Shape common;
  while (const Values* index =
             call.input(absl::StrCat("indices", indices.size()))) {
    indices.push_back(index);
    common = Broadcast(common, index->shape);
  }
  Shape shape = common;
  shape.insert(shape.end(), x.begin() + indices.size(), x.end());
  return {shape, [indices, common, x](const Shape& i) {
            const Shape lead(i.begin(), i.begin() + common.size());
            Shape place;
            for (const Values* index : indices)
              place.push_back(Wrap(At(*index, lead), x[place.size()]));
            place.insert(place.end(), i.begin() + common.size(), i.end());
            return place;
          }};
}

Pairs Packed(const ReferenceCall& call, const Shape& x) {
  const Values& index = *call.input("index");
  const size_t lead = index.shape.size() - 1;
  Shape shape(index.shape.begin(), index.shape.end() - 1);
  shape.insert(shape.end(), x.begin() + index.shape.back(), x.end());
  return {shape, [&index, lead, x](const Shape& i) {
            Shape entry(i.begin(), i.begin() + lead);
            Shape place;
            for (entry.push_back(0); entry.back() < index.shape.back();
                 ++entry.back())
              place.push_back(Wrap(At(index, entry), x[place.size()]));
            place.insert(place.end(), i.begin() + lead, i.end());
            return place;
          }};
}

using Pairer = Pairs (*)(const ReferenceCall&, const Shape&);

auto Taking(const std::string& name, Pairer pairer) {
  return [=](ReferenceCall& call) {
    const Values* grad = call.input("out_grad");
    const Shape x = InputShapeOf(call, name);
    const Pairs pairs = pairer(call, x);
    Values result = Values::Zeros(grad != nullptr ? x : pairs.shape);
    ForEachIndex(pairs.shape, [&](const Shape& i) {
      if (grad != nullptr) {
        At(result, pairs.place(i)) += At(*grad, i);
      } else {
        At(result, i) = At(*call.input(name), pairs.place(i));
      }
    });
    call.Set(grad != nullptr ? name + "_grad" : "out", std::move(result));
  };
}

// A value that reaches an element of out, and where its gradient goes.
struct Term {
  double value;
  double* grad;
};

double Join(const std::string& reduce, const std::vector<Term>& terms,
            size_t without) {
  double result = reduce == "amax"            ? -HUGE_VAL
                  : reduce == "amin"          ? HUGE_VAL
                  : reduce.starts_with("mul") ? 1
                                              : 0;
  for (size_t t = 0; t < terms.size(); ++t) {
    const double x = terms[t].value;
    if (t == without && !std::isnan(x)) continue;
    result = reduce == "assign"          ? x
             : reduce == "amax"          ? Larger(result, x)
             : reduce == "amin"          ? -Larger(-result, -x)
             : reduce.starts_with("mul") ? result * x
                                         : result + x;
  }
  return reduce == "mean" ? result / static_cast<double>(terms.size()) : result;
}

void Spread(const std::string& reduce, const std::vector<Term>& terms,
            double out, double grad) {
  if (reduce == "assign") {
    *terms.back().grad += grad;
    return;
  }
  const auto ties =
      static_cast<double>(std::ranges::count(terms, out, &Term::value));
  for (size_t t = 0; t < terms.size(); ++t) {
    *terms[t].grad +=
        grad * (reduce == "add"    ? 1
                : reduce == "mean" ? 1 / static_cast<double>(terms.size())
                : reduce.starts_with("mul")
                    ? Join(reduce, terms, t)
                    : (terms[t].value == out ? 1 : 0) / ties);
  }
}

// scatter_nd_add has no attribute, and always does.
bool Accumulates(const Attrs& attrs) {
  return FindAttr<bool>(attrs, "accumulate") != nullptr
             ? GetAttr<bool>(attrs, "accumulate")
             : std::ranges::all_of(attrs, [](const auto& attr) {
                 return attr.first.ends_with("_shape");
               });
}

std::string ReduceOf(const Attrs& attrs) {
  if (const auto* reduce = FindAttr<std::string>(attrs, "reduce"))
    return *reduce;
  const auto* overwrite = FindAttr<bool>(attrs, "overwrite");
  if (overwrite != nullptr) return *overwrite ? "assign" : "add";
  return Accumulates(attrs) ? "add" : "assign";
}

auto Putting(const std::string& name, const std::string& written,
             Pairer pairer) {
  return [=](ReferenceCall& call) {
    const Values* grad = call.input("out_grad");
    const Values* x = call.input(name);
    const Values* values = call.input(written);
    Values out = Values::Zeros(grad != nullptr ? grad->shape : x->shape);
    Values x_grad = out;
    Values values_grad = Values::Zeros(InputShapeOf(call, written));
    const Pairs pairs = pairer(call, out.shape);
    std::vector<std::vector<Term>> terms(out.data.size());
    ForEachIndex(pairs.shape, [&](const Shape& i) {
      terms[&At(out, pairs.place(i)) - out.data.data()].push_back(
          {values != nullptr ? At(*values, i) : 0, &At(values_grad, i)});
    });
    const std::string reduce = ReduceOf(call.call().attrs);
    const bool keeps_self =
        call.attr<bool>("include_self") || Accumulates(call.call().attrs);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (keeps_self || terms[i].empty())
        terms[i].insert(terms[i].begin(),
                        {x != nullptr ? x->data[i] : 0, &x_grad.data[i]});
      out.data[i] = Join(reduce, terms[i], terms[i].size());
      if (grad != nullptr) Spread(reduce, terms[i], out.data[i], grad->data[i]);
    }
    call.Set("out", std::move(out));
    call.Set(name + "_grad", std::move(x_grad));
    call.Set(written + "_grad", std::move(values_grad));
  };
}

void OneHot(ReferenceCall& call) {
  const Values& x = *call.input("x");
  Values out{x.shape, {}};
  out.shape.push_back(call.attr<int64_t>("num_classes"));
  for (const double index : x.data) {
    for (int64_t c = 0; c < out.shape.back(); ++c)
      out.data.push_back(index == static_cast<double>(c) ? 1 : 0);
  }
  call.Set("out", std::move(out));
}

// -1 is the last place.
Domain Indices(const OpCall& call, absl::string_view input) {
  if (!absl::StartsWith(input, "ind")) {
    if (!ReduceOf(call.attrs).starts_with("mul") || input == "out_grad")
      return {};
    return {.kind = Domain::kUnit, .agreed = Domain::kNanToo};
  }
  int x = kAbsent;
  for (const char* name : {"x", "arr", "x_grad", "arr_grad"})
    x = std::max(x, call.FindTensor(name));
  const Shape shape = call.declaration.tensors[x].shape();
  if (absl::StrContains(call.op->name, "_nd")) {
    const int64_t count =
        call.declaration.tensors[call.FindTensor(input)].shape().back();
    return {Domain::kIndex,
            *std::min_element(shape.begin(), shape.begin() + count), -1};
  }
  int64_t dim = GetAttr<int64_t>(call.attrs, "axis");
  if (std::isdigit(input.back()) != 0)
    dim = std::stoi(std::string(input.substr(7)));
  return {Domain::kIndex, shape[DimAt(dim, shape)], -1};
}

Input Index(Shape shape, DType dtype = DType::kInt64) {
  return {std::move(shape), dtype};
}

std::vector<Example> ListExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, v, h, a, b] = sizes;
  return {
      {{Input{{v, h}}, Index({n})}},
      {{Input{{a, v}}, Index({b, 1}, DType::kInt32)}, {{"axis", int64_t{-1}}}},
      {{Input{{v, b}}, Index({})}}};
}

std::vector<Example> TakeExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, v, h, a, b] = sizes;
  return {{{Input{{n, v}}, Index({n, b})}, {{"axis", int64_t{1}}}},
          {{Input{{v, a, 1}}, Index({b, 1, 2}, DType::kInt32)},
           {{"axis", int64_t{0}}}},
          {{Input{{a + 1, h}}, Index({a, 2})},
           {{"axis", int64_t{-1}}, {"broadcast", false}}}};
}

std::vector<Example> PutExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, v, h, a, b] = sizes;
  std::vector<Example> examples = {
      {{Input{{v, a}}, Index({b, 1}, DType::kInt32), Input{Shape()}},
       {{"axis", int64_t{0}}, {"reduce", "add"}}},
      {{Input{{a + 1, h}}, Index({a, 2}), Input{{a, 2}}},
       {{"axis", int64_t{-1}}, {"broadcast", false}}}};
  for (const auto& [reduce, keeps_self] : {std::pair("assign", true),
                                           {"add", true},
                                           {"mean", false},
                                           {"mul", true},
                                           {"amax", true},
                                           {"amin", false}}) {
    examples.push_back({{Input{{a, h}}, Index({a, b}), Input{{a, b}}},
                        {{"axis", int64_t{1}},
                         {"reduce", reduce},
                         {"include_self", keeps_self}}});
  }
  return examples;
}

std::vector<Example> ScatterExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, v, h, a, b] = sizes;
  return {{{Input{{v, h}}, Index({n}), Input{{n, h}}}},
          {{Input{{v, a}}, Index({b, 1}, DType::kInt32), Input{{b, a}}},
           {{"overwrite", false}}},
          {{Input{{v}}, Index({}), Input{Shape()}}}};
}

std::vector<Example> IndexPutExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, v, h, a, b] = sizes;
  return {{{Input{{v, h}}, Input{{n, h}}, Index({n})}, {{"accumulate", true}}},
          {{Input{{a, h, 2}}, Input{{3, b, 1}}, Index({3, 1}),
            Index({b}, DType::kInt32)}}};
}

std::vector<Example> PackedExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [n, v, h, a, b] = sizes;
  return {{{Input{{v, h}}, Index({n, 1})}},
          {{Input{{a + 1, h}}, Index({b, 2, 2}, DType::kInt32)}}};
}

std::vector<Example> PackedAddExamples(const Sizes& s, DType dtype) {
  std::vector<Example> examples = PackedExamples(s, dtype);
  examples[0].inputs.emplace_back(Input{{s[0], s[2]}});
  examples[1].inputs.emplace_back(Input{{s[4], 2}});
  return examples;
}

References Table() {
  References table;
  const auto add = [&](const char* op, const auto& compute, auto examples) {
    const auto exact = [](const OpCall& call) {
      const std::string reduce = ReduceOf(call.attrs);
      return reduce == "assign" || reduce == "add";
    };
    AddPair(table, op, {compute, examples, exact, Indices},
            {compute, nullptr, exact, Indices});
  };
  add("gather", Taking("x", ByList), ListExamples);
  add("index_select", Taking("x", ByList), ListExamples);
  add("take_along_axis", Taking("arr", AlongAxis), TakeExamples);
  add("put_along_axis", Putting("arr", "values", AlongAxis), PutExamples);
  add("scatter", Putting("x", "updates", ByList), ScatterExamples);
  add("gather_nd", Taking("x", Packed), PackedExamples);
  add("scatter_nd_add", Putting("x", "updates", Packed), PackedAddExamples);
  add("index_put", Putting("x", "value", ByTuple), IndexPutExamples);
  const auto examples = [](const Sizes& s,
                           DType dtype) -> std::vector<Example> {
    return {
        {{Index({s[0], s[3]}, dtype == DType::kInt32 ? dtype : DType::kInt64)},
         {{"num_classes", s[1]}}}};
  };
  const auto classes = [](const OpCall& call, absl::string_view) {
    return Domain{Domain::kIndex, GetAttr<int64_t>(call.attrs, "num_classes")};
  };
  table.push_back({"one_hot", {OneHot, examples, Exact, classes}});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::places_references
