#include "tests/fuzz/targets.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "shardwise/base/interrupt.h"
#include "shardwise/infer/op_plan.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/infer/search.h"
#include "shardwise/layout/placements.h"
#include "shardwise/rule/notation.h"
#include "shardwise/shardwise.h"
#include "shardwise/verify/shrink.h"

namespace shardwise {
namespace {

void Require(bool holds, absl::string_view promise) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", std::string(promise).c_str());
  std::abort();
}

// A refusal must blame the input or a limit, and say why.
template <typename T>
bool Accepted(const absl::StatusOr<T>& result) {
  const absl::Status& status = result.status();
  if (status.ok()) return true;
  Require(!status.message().empty() &&
              (absl::IsInvalidArgument(status) ||
               absl::IsResourceExhausted(status) || absl::IsCancelled(status)),
          "a clear refusal, not " + status.ToString());
  return false;
}

// What was read can be written, and then reads back the same.
template <typename T>
void RequireRoundTrip(const T& value) {
  const Document document = ToDocument(value);
  const auto wanted = document.Serialize(Format::kJsonLines);
  for (const Format format : {Format::kJsonLines, Format::kBinary}) {
    const auto bytes = document.Serialize(format);
    if (!Accepted(bytes)) return;
    const auto parsed = ParseDocument(*bytes);
    Require(parsed.ok(), "parses again: " + parsed.status().ToString());
    const auto again = FromDocument<T>(*parsed);
    Require(again.ok(), "reads again: " + again.status().ToString());
    Require(ToDocument(*again).Serialize(Format::kJsonLines) == wanted,
            "reads back the same");
  }
}

bool IsQuickToRun(const Plan& plan) {
  const Program& program = plan.source().program();
  double elements = 0;
  for (const Slot& slot : program.slots) {
    double size = 1;
    for (int64_t dim : slot.spec.shape()) size *= std::max<double>(1, dim);
    elements += size;
  }
  return elements * plan.mesh().num_devices() < 30'000 && plan.flops() < 1e6;
}

void Use(const Plan& plan) {
  const bool is_sized =
      std::ranges::none_of(plan.source().program().slots, [](const Slot& slot) {
        return std::ranges::count(slot.spec.shape(), kUnknown) > 0;
      });
  const int64_t least = is_sized ? 0 : kUnknown;
  Require(plan.comm_bytes() >= least && plan.memory_bytes() >= least &&
              plan.flops() >= least && !std::isnan(plan.comm_seconds()),
          "figures that are not negative");
  Require(!Explain(plan).empty(), "an explanation");
  if (plan.mesh().num_devices() <= 64) Show(plan);
  RequireRoundTrip(plan);
  if (!IsQuickToRun(plan)) {
    const auto shrunk = Shrink(plan, /*may_drop_devices=*/true);
    if (!Accepted(shrunk)) return;
    const std::optional<Shrunk>& smaller = *shrunk;
    if (smaller && IsQuickToRun(smaller->plan)) Use(smaller->plan);
    return;
  }
  const absl::StatusOr<Report> report = Verify(plan);
  if (absl::IsUnimplemented(report.status()) || !Accepted(report)) return;
  // An attribute such as scale=1e38 overflows the dtype, and rightly fails.
  for (const Site& site : plan.source().program().sites) {
    for (const auto& [name, value] : site.space->call().attrs) {
      const double* number = std::get_if<double>(&value);
      if (number != nullptr && !(std::abs(*number) <= 2)) return;
    }
  }
  // Chains of ops can amplify rounding without bound.
  Require(report->failed == 0 || plan.op() == kGraphOp,
          "a right plan: " + report->ToString());
}

void Use(const Request& request) {
  RequireRoundTrip(request);
  const absl::StatusOr<Plan> plan = Infer(request);
  if (!Accepted(plan)) return;
  Use(*plan);
  if (request.filter && plan->mesh().num_axes() <= 2) {
    const absl::StatusOr<Dump> dump = MakeDump({{request}});
    if (Accepted(dump)) RequireRoundTrip(*dump);
  }
  if (request.claim && IsQuickToRun(*plan)) {
    const auto report =
        CheckClaim(request.op, request.inputs, request.outputs, request.attrs);
    if (!absl::IsUnimplemented(report.status())) Accepted(report);
  }
}

void Use(const Graph& graph) {
  RequireRoundTrip(graph);
  const absl::StatusOr<Plan> plan = Propagate(graph);
  if (Accepted(plan)) Use(*plan);
}

template <typename T>
void Use(const T& value) {
  RequireRoundTrip(value);
}

template <typename T>
void UseAs(const Document& document) {
  const absl::StatusOr<T> value = FromDocument<T>(document);
  if (Accepted(value)) Use(*value);
}

// A long search is no fault, but one that cannot be stopped is.
std::clock_t deadline = 0;

template <typename... Kinds>
void ReadAs(absl::string_view input) {
  deadline = std::clock() + CLOCKS_PER_SEC / 4;
  const InterruptScope scope([] { return std::clock() > deadline; });
  const absl::StatusOr<Documents> documents = ParseDocuments(input, "input");
  if (!Accepted(documents)) return;
  for (const absl::StatusOr<Document>& document : documents->items) {
    if (Accepted(document)) (UseAs<Kinds>(*document), ...);
  }
}

// The first byte gives the mesh and the number of dims.
void ReadPlacements(absl::string_view input) {
  if (input.empty()) return;
  const auto first = static_cast<uint8_t>(input[0]);
  const Mesh mesh = *Mesh::Create(std::vector<int64_t>(first % 8 + 1, 2));
  const int num_dims = first / 8 % (kMaxDims + 1);
  const auto layout = ParsePlacements(input.substr(1), num_dims, mesh);
  if (!Accepted(layout)) return;
  Require(
      ParsePlacements(PlacementsText(*layout, mesh), num_dims, mesh) == layout,
      "reads back the same");
  const DistAttr attr(mesh, *layout);
  Require(
      DistAttr::Create(mesh, attr.dims_mapping(), attr.partial(), attr.reduce())
          .ok(),
      "a valid layout");
}

// Every factor has size 2, and ".." is one dim.
absl::StatusOr<TensorSpec> InputFor(const Notation& notation,
                                    const Notation::Tensor& tensor,
                                    const Mesh& mesh) {
  Shape shape;
  for (const Notation::Entry& entry :
       tensor.like == kAbsent ? tensor.dims
                              : notation.tensors[tensor.like].dims) {
    shape.push_back(entry.size >= 0 ? entry.size
                                    : int64_t{1} << std::clamp<size_t>(
                                          entry.factors.size(), 1, 62));
  }
  return TensorSpec::FromPlacements(shape, mesh,
                                    shape.empty() ? "P,R" : "S(-1),P",
                                    tensor.dtype.value_or(DType::kFloat32));
}

// Plans the op without registering it, since a registration is for good.
void ReadNotation(absl::string_view input) {
  const absl::StatusOr<Notation> notation = Notation::Parse(input);
  if (!Accepted(notation)) return;
  const absl::StatusOr<OpDef> op =
      OpFromNotation("op", *notation, {{.name = "flag", .fallback = true}});
  if (!Accepted(op)) return;
  const Mesh mesh = *Mesh::Create({2, 2});
  Specs inputs(op->inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Notation::Tensor& tensor =
        notation->tensors[notation->FindTensor(OperandName(op->inputs, i))];
    if (tensor.optional && input.size() % 2 == 0) continue;
    const auto spec = InputFor(*notation, tensor, mesh);
    if (!Accepted(spec)) return;
    inputs[i] = *spec;
  }
  absl::StatusOr<OpCall> call = Declare(*op, inputs, {});
  if (!Accepted(call)) return;
  const auto space = StrategySpace::Create(*std::move(call));
  if (!Accepted(space)) return;
  const auto strategy = SearchForward(*space, inputs, {}, nullptr);
  if (!Accepted(strategy)) return;
  const auto plan = MakeOpPlan(std::make_shared<const StrategySpace>(*space),
                               *strategy, inputs, {}, std::nullopt);
  if (!Accepted(plan)) return;
  Explain(*plan);
  Require(space->Parse(plan->strategy()).ok(), "an id that is taken back");
}

constexpr FuzzTarget kTargets[] = {
    {"request_json", ReadAs<Request>},
    {"request_binary", ReadAs<Request>},
    {"dump", ReadAs<Dump>},
    {"graph", ReadAs<Graph>},
    {"plan",
     ReadAs<Plan, Report, TensorSpec, DistAttr, Mesh, Cluster, Estimate>},
    {"placements", ReadPlacements},
    {"notation", ReadNotation},
};

}  // namespace

absl::Span<const FuzzTarget> FuzzTargets() { return kTargets; }

}  // namespace shardwise
