// Ops that read or write at the places which a tensor of indices names. The
// indexed dim may stay split: a rank reads zeros for the places that it lacks,
// which makes a partial sum, and writes only those that it holds.
#include <algorithm>

#include "rules/formulas.h"
#include "shardwise/rule/entry.h"

namespace shardwise::indexing_rules {
namespace {

// In the place of a dim: one tensor lists an index for each leading dim, along
// its own last one.
constexpr int kPacked = -1;

// The inputs from `first` on index the dims of `target` from constant 0 on.
// Without `broadcast`, its other dims are cut down to those of the indices.
Picks PicksOf(Scope& s, int target, int first) {
  Picks picks;
  const auto add = [&](int64_t dim, int input, const Expr& given) {
    const Label label = s.label(target, dim);
    s.RequireWithin(input, {-label.size, 2 * label.size}, {}, given);
    const Expr index = Cast(given, DType::kInt64);
    picks.push_back(
        {label, Select(index < 0, index + Given(label.size), index)});
  };
  const auto dim = static_cast<int64_t>(s.constant(0));
  const Label packed = s.label(first, -1);
  for (int64_t d = 0; dim == kPacked && d < packed.size; ++d)
    add(d, first, s.At(s[first], {packed}, d));
  for (int input = first; dim != kPacked && input < s.num_inputs(); ++input)
    add(dim + input - first, input, s[input]);
  const auto* broadcasts = FindAttr<bool>(s.attrs(), "broadcast");
  for (int d = 0; broadcasts != nullptr && !*broadcasts &&
                  d < std::ssize(s.labels(target));
       ++d) {
    const Label label = s.label(target, d);
    if (d != s.constant(0) && label.id != s.label(first, d).id)
      picks.push_back({label, s.Position({s.label(first, d)})});
  }
  return picks;
}

const Kernel kTake("take",
                   [](Scope& s) { return s.Gather(s[0], PicksOf(s, 0, 1)); });
const Kernel kTakeGrad("take_grad", [](Scope& s) {
  return s.Scatter(Reduce::kSum, s[0], PicksOf(s, Scope::kResult, 1));
});

enum class Mode : uint8_t { kAssign, kAdd, kMean, kMul, kMax, kMin };

// Values that are written to x. The inputs are x, the values, out_grad and the
// indices. Constant 1 is the mode, and 2 says whether x counts where it is hit.
class Writes {
 public:
  explicit Writes(Scope& s) : s_(s) {
    for (const Pick& pick : picks_) over_ |= pick.index.labels();
    over_ &= ~s[target_].labels();
  }

  Expr Out() {
    if (mode_ == Mode::kAssign) {
      const Expr last = Last();
      return Select(last < 0, x_, s_.At(values_, Writers(), Max(last, 0)));
    }
    const Expr all = Joined(ReduceOf(mode_), x_, values_);
    return mode_ == Mode::kMean ? all / Joined(Reduce::kSum, 1, 1) : all;
  }

  Expr XGrad() {
    return Select(SelfCounts(),
                  Share(x_, [](const Expr& total) { return total; }), 0);
  }

  Expr ValuesGrad() {
    const auto read = [&](const Expr& total) {
      return s_.Gather(total, picks_);
    };
    if (mode_ == Mode::kAssign)
      return Select(read(Last()) == s_.Position(Writers()), read(grad_), 0);
    return Select(read(1), Share(values_, read), 0);
  }

 private:
  static Reduce ReduceOf(Mode mode) {
    return mode == Mode::kMul   ? Reduce::kProd
           : mode == Mode::kMax ? Reduce::kMax
           : mode == Mode::kMin ? Reduce::kMin
                                : Reduce::kSum;
  }

  Labels Writers() const {
    Labels labels = s_.LabelsIn(over_);
    std::ranges::sort(labels, {}, &Label::factor);
    return labels;
  }

  // The place of each element's last writer, which is negative if it has none.
  Expr Last() {
    return s_.Scatter(Reduce::kMax, s_.Position(Writers()), picks_, over_);
  }

  // Absent if x counts everywhere.
  Expr SelfCounts() { return s_.constant(2) != 0 ? Expr() : Last() < 0; }

  Expr Joined(Reduce reduce, const Expr& own, const Expr& written) {
    const Expr others = s_.Scatter(reduce, written, picks_, over_);
    return s_.constant(2) != 0 ? Join(reduce, own, others)
                               : Select(SelfCounts(), own, others);
  }

  // The gradient of `term`, which is x or the values. `read` takes a total of
  // x's shape to it.
  template <typename Read>
  Expr Share(const Expr& term, const Read& read) {
    if (mode_ == Mode::kMean) return read(grad_ / Joined(Reduce::kSum, 1, 1));
    if (mode_ == Mode::kMul) {
      const Expr product = read(Joined(Reduce::kProd, Select(x_, x_, 1),
                                       Select(values_, values_, 1)));
      return read(grad_) *
             ProductSlope(term, product,
                          read(Joined(Reduce::kSum, !x_, !values_)));
    }
    if (mode_ <= Mode::kAdd) return read(grad_);
    const Expr best = s_.Keep(Out());
    const Expr ties =
        Joined(Reduce::kSum, x_ == best, values_ == s_.Gather(best, picks_));
    return read(grad_ / ties) * (term == read(best));
  }

  Scope& s_;
  const Expr x_ = s_[0];
  const Expr values_ = s_[1];
  const Expr grad_ = s_[2];
  const int target_ = grad_.present() ? 2 : 0;
  const Mode mode_ = static_cast<Mode>(s_.constant(1));
  const Picks picks_ = PicksOf(s_, target_, 3);
  expr::LabelSet over_ = 0;
};

const Kernel kPut[] = {
    {"put", [](Scope& s) { return Writes(s).Out(); }},
    {"put_x_grad", [](Scope& s) { return Writes(s).XGrad(); }},
    {"put_values_grad", [](Scope& s) { return Writes(s).ValuesGrad(); }}};

// How indices pair the elements of x with those that are read or written.
struct Pairing {
  Dims x;
  Dims paired;
  std::vector<Tensor> indices;
  int dim = 0;  // The first that is indexed, or kPacked.
};

// A gradient has it as an attribute.
Shape ShapeOf(Rule& r, absl::string_view name) {
  return r.Has(name) ? r.shape(name)
                     : r.ShapeAttr(absl::StrCat(name, "_shape"));
}

// The sizes of the indices' own dims. Only sums can be made in parts.
Dims Places(Rule& r, const Shape& shape, bool whole) {
  Dims dims;
  for (size_t d = 0; d < shape.size(); ++d) {
    const std::string name = shape.size() == 1 ? "i" : absl::StrCat("i", d);
    dims = dims +
           (whole ? r.WholeFactor(name, shape[d]) : r.Factor(name, shape[d]));
  }
  return dims;
}

// `places` take the place of `count` dims of x.
Pairing Replacing(Rule& r, const Shape& x, int dim, int count,
                  const Dims& places) {
  Pairing pairing{.x = r.SizedFactors("d", x), .dim = dim};
  if (!r.ok()) return pairing;
  pairing.paired = Dims(pairing.x.begin(), pairing.x.begin() + dim) + places +
                   Dims(pairing.x.begin() + dim + count, pairing.x.end());
  return pairing;
}

// One index, a list of them, or a column.
Pairing ByList(Rule& r, const Shape& x, bool whole) {
  Shape shape = r.shape("index");
  const bool is_column = shape.size() == 2 && shape[1] == 1;
  if (is_column) shape.pop_back();
  if (shape.size() > 1)
    r.Fail("index has shape ", ShapeText(shape),
           ", but must be [], [n] or [n, 1]");
  const int dim =
      r.Axis("axis", r.attr<int64_t>("axis"), static_cast<int>(x.size()));
  const Dims places = Places(r, shape, whole);
  Pairing pairing = Replacing(r, x, dim, 1, places);
  pairing.indices = {
      r.Input("index", is_column ? places + Unsplit(1) : places)};
  return pairing;
}

// Indices with x's number of dims. With `grows`, x may be broadcast to them.
Pairing AlongAxis(Rule& r, const Shape& x, bool whole, bool grows) {
  const Shape& shape = r.shape("indices");
  const int dim =
      r.Axis("axis", r.attr<int64_t>("axis"), static_cast<int>(x.size()));
  const bool broadcasts = r.attr<bool>("broadcast");
  const auto misfit = [&] {
    r.Fail("indices has shape ", ShapeText(shape),
           ", which does not fit arr's ", ShapeText(x), " apart from dim ",
           dim);
    return Pairing();
  };
  if (shape.size() != x.size() || !r.ok()) return misfit();
  Pairing pairing{.dim = dim};
  Dims own;
  for (int d = 0; d < std::ssize(x); ++d) {
    const bool repeats = d != dim && broadcasts && shape[d] == 1;
    const bool is_shared = d != dim && (shape[d] == x[d] || repeats);
    if (d != dim && !is_shared &&
        !(broadcasts ? grows && x[d] == 1 : shape[d] < x[d]))
      return misfit();
    const Dim of_x = d == dim || is_shared || !broadcasts
                         ? r.Factor(absl::StrCat("d", d), x[d])[0]
                         : Dim();
    const std::string name = d == dim ? "i" : absl::StrCat("i", d);
    pairing.x.push_back(of_x);
    pairing.paired.push_back(is_shared ? of_x
                             : whole   ? r.WholeFactor(name, shape[d])[0]
                                       : r.Factor(name, shape[d])[0]);
    own.push_back(is_shared && shape[d] != x[d] ? Dim()
                                                : pairing.paired.back());
  }
  pairing.indices = {r.Input("indices", own)};
  return pairing;
}

// A tensor for each leading dim of x. They broadcast together.
Pairing ByTuple(Rule& r, const Shape& x, bool whole) {
  std::vector<std::string> names;
  Shape common;
  while (r.Has(absl::StrCat("indices", names.size()))) {
    names.push_back(absl::StrCat("indices", names.size()));
    const Shape& shape = r.shape(names.back());
    while (common.size() < shape.size()) common.insert(common.begin(), 1);
    for (auto size = common.end() - std::ssize(shape);
         const int64_t own : shape) {
      if (own != 1) *size = own;
      ++size;
    }
  }
  if (names.size() > x.size())
    r.Fail("x has ", x.size(), " dims, but there are ", names.size(),
           " indices");
  const Dims places = Places(r, common, whole);
  Pairing pairing = Replacing(r, x, 0, static_cast<int>(names.size()), places);
  for (const std::string& name : names)
    pairing.indices.push_back(
        r.Input(name, r.BroadcastFrom(name, r.shape(name), places)));
  return pairing;
}

Pairing Packed(Rule& r, const Shape& x) {
  Shape shape = r.shape("index");
  if (shape.empty() || shape.back() < 1 || shape.back() > std::ssize(x)) {
    r.Fail("index has shape ", ShapeText(shape),
           ", but its last dim must count 1 to ", x.size(), " of x's dims");
    return {};
  }
  const int64_t count = shape.back();
  shape.pop_back();
  const Dims places = Places(r, shape, false);
  Pairing pairing = Replacing(r, x, 0, static_cast<int>(count), places);
  pairing.indices = {r.Input("index", places + Unsplit(count))};
  pairing.dim = kPacked;
  return pairing;
}

std::vector<Tensor> WithIndices(Rule& r, std::vector<Tensor> inputs,
                                const Pairing& pairing) {
  for (const Tensor index : pairing.indices) {
    r.RequireIndex(index);
    inputs.push_back(index);
  }
  return inputs;
}

void Take(Rule& r, absl::string_view name, const Pairing& pairing) {
  const bool forward = r.Has(name);
  const Tensor x =
      forward ? r.Input(name, pairing.x) : r.Input("out_grad", pairing.paired);
  if (!forward) r.RequireFloat(x);
  StageBuilder out =
      r.Stage(forward ? kTake : kTakeGrad, WithIndices(r, {x}, pairing),
              forward ? "out" : absl::StrCat(name, "_grad"),
              forward ? pairing.paired : pairing.x);
  out.Constants({1.0 * pairing.dim}).Terms({{x}}).Flops(0);
  if (forward) out.Moves();
  if (forward && r.dtype(name) == DType::kBool) {
    out.ReducedBy(Reduce::kAny);
  } else if (forward) {
    out.RisesWith(x);
  }
}

struct Writing {
  std::string x;
  std::string values;
  Mode mode;
  bool keeps_self;

  bool is_linear() const { return mode <= Mode::kMean; }
  bool is_sum() const { return mode == Mode::kAdd && keeps_self; }
  const Shape& XShape(Rule& r) const {
    return r.shape(r.Has(x) ? x : "out_grad");
  }
};

void Put(Rule& r, const Writing& w, const Pairing& pairing) {
  const Dims dims =
      r.BroadcastFrom(w.values, ShapeOf(r, w.values), pairing.paired);
  const Tensor x = r.Input(w.x, pairing.x);
  const Tensor values = r.Input(w.values, dims);
  const Tensor grad = r.Input("out_grad", pairing.x);
  r.SameDType({grad ? grad : x, x, values});
  if (w.mode != Mode::kAssign) r.RequireNumber(x);
  if (w.mode == Mode::kMean) r.RequireFloat(x);
  const std::array constants = {
      1.0 * pairing.dim, static_cast<double>(w.mode),
      w.keeps_self && w.mode != Mode::kAssign ? 1.0 : 0.0};
  if (!grad) {
    StageBuilder out = r.Stage("put", WithIndices(r, {x, values, {}}, pairing),
                               "out", pairing.x);
    out.Constants(constants).Flops(0);
    if (w.is_linear()) out.Terms({{x}, {values}});
    if (w.mode == Mode::kAssign) out.Moves();
    return;
  }
  r.RequireFloat(grad);
  if (!w.is_linear() && !(x && values))
    r.Fail("this reduce needs ", w.x, " and ", w.values);
  const auto inputs =
      WithIndices(r,
                  w.is_linear() ? std::vector<Tensor>{{}, {}, grad}
                                : std::vector{x, values, grad},
                  pairing);
  const auto finish = [&](StageBuilder stage) {
    stage.Constants(constants).As(r.dtype("out_grad")).Terms({{grad}}).Flops(0);
  };
  finish(w.is_sum() ? r.Stage("copy", {grad}, w.x + "_grad", pairing.x)
                    : r.Stage("put_x_grad", inputs, w.x + "_grad", pairing.x));
  finish(r.Stage("put_values_grad", inputs, w.values + "_grad", dims));
}

void Gather(Rule& r) { Take(r, "x", ByList(r, ShapeOf(r, "x"), false)); }

void TakeAlongAxis(Rule& r) {
  Take(r, "arr", AlongAxis(r, ShapeOf(r, "arr"), false, true));
}

// In the order of Mode.
const std::vector<std::string> kReduces = {"assign", "add",  "mean",    "mul",
                                           "amax",   "amin", "multiply"};

Writing AlongAxisWriting(const Attrs& attrs) {
  const auto reduce = GetAttr<std::string>(attrs, "reduce");
  const auto mode =
      reduce == "multiply"
          ? Mode::kMul
          : static_cast<Mode>(std::ranges::find(kReduces, reduce) -
                              kReduces.begin());
  return {"arr", "values", mode, GetAttr<bool>(attrs, "include_self")};
}

void PutAlongAxis(Rule& r) {
  const Writing w = AlongAxisWriting(r.attrs());
  Put(r, w, AlongAxis(r, w.XShape(r), !w.is_sum(), false));
}

void Scatter(Rule& r) {
  const Writing w{"x", "updates",
                  r.attr<bool>("overwrite") ? Mode::kAssign : Mode::kAdd,
                  false};
  Put(r, w, ByList(r, w.XShape(r), true));
}

void IndexPut(Rule& r) {
  const Writing w{"x", "value",
                  r.attr<bool>("accumulate") ? Mode::kAdd : Mode::kAssign,
                  true};
  Put(r, w, ByTuple(r, w.XShape(r), !w.is_sum()));
}

void GatherNd(Rule& r) { Take(r, "x", Packed(r, ShapeOf(r, "x"))); }

void ScatterNdAdd(Rule& r) {
  const Writing w{"x", "updates", Mode::kAdd, true};
  Put(r, w, Packed(r, w.XShape(r)));
}

const Kernel kOneHot("one_hot", [](Scope& s, Expr x) {
  const Label classes = s.label(Scope::kResult, -1);
  s.RequireWithin(0, {0, classes.size});
  return x == s.Position({classes});
});

void OneHot(Rule& r) {
  const auto classes = r.attr<int64_t>("num_classes");
  if (classes < 1)
    return r.Fail(
        "num_classes is ", classes,
        ", but must be positive: a shape cannot depend on x's values");
  const Dims dims = r.Factors("d", r.num_dims("x"));
  const Tensor x = r.Input("x", dims);
  r.RequireIndex(x);
  r.Stage(kOneHot, {x}, "out", dims + r.Factor("c", classes))
      .As(DType::kFloat32);
}

Entry Listed(const char* name) {
  return Entry(name, "x index", "out", Gather,
               {{.name = "axis",
                 .type = AttrType::kInt,
                 .fallback = int64_t{0},
                 .aliases = {"dim"}}})
      .GradWith("x", "index out_grad", "x_grad", Gather);
}

const AttrDef kAxis{.name = "axis",
                    .type = AttrType::kInt,
                    .required = true,
                    .aliases = {"dim"}};
const AttrDef kBroadcast{.name = "broadcast", .fallback = true};

const Family kOps(
    "Indexing",
    {
        Listed("gather").Note("Slices along `axis`, as in Paddle. PyTorch's "
                              "gather is `take_along_axis`."),
        Listed("index_select")
            .ATen("index_select.default")
            .Note("As `gather`."),
        Entry("take_along_axis", "arr indices", "out", TakeAlongAxis,
              {kAxis, kBroadcast})
            .GradWith("arr", "indices out_grad", "arr_grad", TakeAlongAxis)
            .ATen("gather.default take_along_dim.default")
            .Note("Without `broadcast`, indices may be smaller than arr in "
                  "other dims."),
        Entry("put_along_axis", "arr indices values", "out", PutAlongAxis,
              {kAxis,
               {.name = "reduce",
                .type = AttrType::kString,
                .fallback = "assign",
                .choices = kReduces},
               {.name = "include_self", .fallback = true},
               kBroadcast})
            .GradWith("values", "arr? indices values? out_grad",
                      "arr_grad values_grad", PutAlongAxis)
            .Wired([](const OpCall& call, Gradient& gradient) {
              if (AlongAxisWriting(call.attrs).is_linear())
                gradient.unread = {"arr", "values"};
            })
            .ATen("scatter.src scatter_add.default scatter_reduce.two")
            .Note("values broadcast to the indices. Ties for `amax` and `amin` "
                  "share the gradient."),
        Entry("scatter", "x index updates", "out", Scatter,
              {{.name = "overwrite", .fallback = true}})
            .GradWith("updates", "index out_grad", "x_grad updates_grad",
                      Scatter)
            .ATen("index_copy.default")
            .Note("Writes rows. Without `overwrite`, a row becomes the sum of "
                  "its updates."),
        Entry("gather_nd", "x index", "out", GatherNd)
            .GradWith("x", "index out_grad", "x_grad", GatherNd)
            .Note("The last dim of index has a place for each of x's leading "
                  "dims."),
        Entry("scatter_nd_add", "x index updates", "out", ScatterNdAdd)
            .GradWith("updates", "index out_grad", "x_grad updates_grad",
                      ScatterNdAdd)
            .Note("Adds to the slices that `gather_nd` reads."),
        Entry("index_put", "x value indices*", "out", IndexPut,
              {{.name = "accumulate", .fallback = false}})
            .GradWith("value", "out_grad indices*", "x_grad value_grad",
                      IndexPut)
            .ATen("index_put.default")
            .Note("Integer indices for x's leading dims. They come after the "
                  "value. For a mask use `where`."),
        Entry(
            "one_hot", "x", "out", OneHot,
            {{.name = "num_classes", .type = AttrType::kInt, .required = true}})
            .ATen("one_hot.default")
            .Note("Gives float32. The classes may be split."),
    });

}  // namespace
}  // namespace shardwise::indexing_rules
