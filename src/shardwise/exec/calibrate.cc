#include "shardwise/exec/calibrate.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"

namespace shardwise {
namespace {

constexpr int kTimings = 3;
constexpr int kMostRepeats = 1024;
// A plan grows until one run of it takes this part of a timing.
constexpr double kPartOfATiming = 0.1;

// Its steps `count` times over, with no results to fetch.
Program Repeating(const Program& once, int count) {
  Program program = once;
  program.outputs.clear();
  for (int turn = 1; turn < count; ++turn) {
    const int first =
        static_cast<int>(program.slots.size() - once.inputs.size());
    const auto renamed = [&](int slot) {
      return slot < std::ssize(once.inputs) ? slot : first + slot;
    };
    for (Step step : once.steps) {
      for (int& slot : step.reads) slot = renamed(slot);
      program.slots.push_back(once.slots[step.writes]);
      step.writes = renamed(step.writes);
      program.steps.push_back(std::move(step));
    }
  }
  return program;
}

// Cards run faster on constants than on the numbers of a real model.
absl::StatusOr<Array> Varied(const TensorSpec& spec) {
  std::vector<double> values(4099);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = std::sin(static_cast<double>(i * i));
  SW_ASSIGN_OR_RETURN(
      const Array run,
      Array::FromDoubles(spec.dtype(), {std::ssize(values)}, values));
  SW_ASSIGN_OR_RETURN(Array array,
                      Array::Allocate(spec.dtype(), spec.LocalShape(0)));
  for (int64_t at = 0; at < array.bytes(); at += run.bytes())
    std::memcpy(array.mutable_data() + at, run.data(),
                std::min(run.bytes(), array.bytes() - at));
  return array;
}

class Calibrator {
 public:
  Calibrator(const Backend& backend, Mesh mesh, double seconds,
             Cluster& cluster)
      : backend_(backend),
        mesh_(std::move(mesh)),
        seconds_(seconds),
        cluster_(cluster) {
    for (const DType half : {DType::kFloat16, DType::kBFloat16}) {
      if (backend.device->Supports("contract", half)) dtype_ = half;
    }
  }

  absl::Status Run() {
    SW_ASSIGN_OR_RETURN(const double wide, ProductRate(DType::kFloat32));
    SW_ASSIGN_OR_RETURN(cluster_.flops, ProductRate(dtype_));
    cluster_.float32_share = wide / cluster_.flops;
    SW_ASSIGN_OR_RETURN(const Timed sums,
                        Largest(1 << 10, 1 << 13, [&](int64_t size) {
                          const TensorSpec x = Whole(size, DType::kFloat32);
                          return InferForward("add", {x, x});
                        }));
    cluster_.memory_bandwidth =
        3 *
        static_cast<double>(
            sums.plan.source().program().slots[0].spec.LocalBytes(0)) /
        sums.seconds;
    SW_RETURN_IF_ERROR(MeasureAxis(1, "Within a node", cluster_.link_latency,
                                   cluster_.link_bandwidth));
    return MeasureAxis(0, "Between nodes", cluster_.network_latency,
                       cluster_.network_bandwidth);
  }

 private:
  struct Timed {
    Plan plan;
    double seconds;  // Of one run.
  };
  using Maker = absl::FunctionRef<absl::StatusOr<Plan>(int64_t size)>;

  TensorSpec Whole(int64_t size, DType dtype) const {
    return {{size, size}, dtype, DistAttr(mesh_, Layout::Replicated(2))};
  }

  // The best of a few timings, each by the slowest process.
  absl::StatusOr<double> Time(const Program& program,
                              const std::vector<Array>& arrays) const {
    double best = std::numeric_limits<double>::infinity();
    for (int timing = 0; timing < kTimings; ++timing) {
      const auto start = std::chrono::steady_clock::now();
      absl::Status status =
          Execute(
              program, [&](size_t input, int) { return arrays[input]; },
              backend_)
              .status();
      if (status.ok()) status = backend_.device->Synchronize();
      const std::chrono::duration<double> taken =
          std::chrono::steady_clock::now() - start;
      if (status.ok()) status = CheckInterrupt();
      SW_RETURN_IF_ERROR(backend_.communicator->Agree("a timing", status));
      SW_ASSIGN_OR_RETURN(
          const std::vector<std::string> all,
          backend_.communicator->Collect(absl::StrCat(taken.count())));
      double slowest = 0;
      for (const std::string& text : all) {
        if (double one = 0; absl::SimpleAtod(text, &one))
          slowest = std::max(slowest, one);
      }
      best = std::min(best, slowest);
    }
    return best;
  }

  // What further runs add to the first, so that the upload is left out.
  absl::StatusOr<double> SecondsOf(const Plan& plan) const {
    const Program& once = plan.source().program();
    SW_RETURN_IF_ERROR(backend_.communicator->Agree(
        "a check of the plan", CheckExecutable(once, backend_)));
    std::vector<Array> arrays;
    for (const int slot : once.inputs) {
      SW_ASSIGN_OR_RETURN(arrays.emplace_back(), Varied(once.slots[slot].spec));
    }
    SW_ASSIGN_OR_RETURN(const double first, Time(Repeating(once, 1), arrays));
    for (int count = 4;; count *= 4) {
      SW_ASSIGN_OR_RETURN(const double all,
                          Time(Repeating(once, count), arrays));
      if (all - first >= std::max(seconds_ / 2, first) || count == kMostRepeats)
        return std::max(all - first, all / 2) / (count - 1);
    }
  }

  absl::StatusOr<Timed> Largest(int64_t size, int64_t most, Maker make) const {
    for (;; size *= 2) {
      SW_ASSIGN_OR_RETURN(const Plan plan, make(size));
      SW_ASSIGN_OR_RETURN(const double seconds, SecondsOf(plan));
      if (seconds >= kPartOfATiming * seconds_ || 2 * size > most)
        return Timed{plan, seconds};
    }
  }

  absl::StatusOr<double> ProductRate(DType dtype) const {
    SW_ASSIGN_OR_RETURN(
        const Timed timed, Largest(1 << 8, 1 << 13, [&](int64_t size) {
          return InferForward("matmul",
                              {Whole(size, dtype), Whole(size, dtype)});
        }));
    return timed.plan.flops() / timed.seconds;
  }

  // The cluster gets the mean of the three collectives that training leans on.
  absl::Status MeasureAxis(int axis, absl::string_view where, double& latency,
                           double& bandwidth) {
    const int64_t count = mesh_.size(axis);
    if (count == 1) return absl::OkStatus();
    std::array<Layout, 4> layouts;
    layouts.fill(Layout::Replicated(2));
    auto& [whole, rows, columns, partial] = layouts;
    rows.dims[0].push_back(axis);
    columns.dims[1].push_back(axis);
    partial.SetPartial(AxisSet::Of(axis), Reduce::kSum);
    const std::array<std::pair<Layout, Layout>, 4> moves = {
        {{rows, whole}, {partial, rows}, {partial, whole}, {rows, columns}}};
    absl::StrAppend(&cluster_.note, " ", where);
    double waits = 0;
    double lags = 0;
    for (size_t i = 0; i < moves.size(); ++i) {
      const auto make = [&](int64_t size) {
        const TensorSpec x = Whole((size + count - 1) / count * count, dtype_);
        return Reshard(x.WithLayout(moves[i].first),
                       x.WithLayout(moves[i].second));
      };
      SW_ASSIGN_OR_RETURN(const Timed small, Largest(count, count, make));
      SW_ASSIGN_OR_RETURN(const Timed large, Largest(1 << 10, 1 << 13, make));
      const double lag =
          std::max(large.seconds - small.seconds, large.seconds / 2) /
          static_cast<double>(large.plan.comm_bytes());
      absl::StrAppendFormat(
          &cluster_.note, "%s %s %.3g GB/s after %.3g us", i == 0 ? ":" : ",",
          Name(large.plan.steps()[0].kind), 1e-9 / lag, 1e6 * small.seconds);
      if (i == 3) break;
      waits += small.seconds;
      lags += lag;
    }
    cluster_.note += ".";
    latency = waits / 3 / std::log2(count);
    bandwidth = 3 / lags;
    return absl::OkStatus();
  }

  const Backend& backend_;
  const Mesh mesh_;
  const double seconds_;
  Cluster& cluster_;
  DType dtype_ = DType::kFloat32;
};

}  // namespace

absl::StatusOr<Cluster> Calibrate(const Backend& backend, int64_t nodes,
                                  int64_t cards, double memory,
                                  double seconds) {
  if (!(seconds > 0 && seconds <= 60))
    return Invalid("a timing takes up to 60 seconds, not ", seconds);
  std::map<std::string, double> figures = {{"memory", memory}};
  for (const char* name :
       {"flops", "memory_bandwidth", "flops_efficiency", "memory_efficiency",
        "link_efficiency", "network_efficiency"})
    figures[name] = 1;
  if (cards > 1) figures["link_bandwidth"] = 1;
  if (nodes > 1) figures["network_bandwidth"] = 1;
  SW_ASSIGN_OR_RETURN(Cluster cluster,
                      Cluster::Create("", nodes, cards, figures));
  cluster.note =
      absl::StrCat("Measured on ", backend.device->name(), ", with the ",
                   backend.communicator->name(), " communicator.");
  SW_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Create({nodes, cards}));
  SW_RETURN_IF_ERROR(UnlessOutOfMemory([&] {
    return Calibrator(backend, std::move(mesh), seconds, cluster).Run();
  }));
  SW_RETURN_IF_ERROR(cluster.Check());
  return cluster;
}

}  // namespace shardwise
