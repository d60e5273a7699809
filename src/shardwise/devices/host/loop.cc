#include "shardwise/devices/host/loop.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "shardwise/base/arithmetic.h"
#include "shardwise/base/parallel.h"
#include "shardwise/devices/host/interpreter.h"
#include "shardwise/exec/element.h"
#include "shardwise/layout/reduction.h"

namespace shardwise::host {
namespace {

template <typename T>
constexpr int64_t kBlock = kBlockBytes / sizeof(T);

// Reducing down columns takes this many blocks of a row before the next row.
// With shorter runs the hardware's prefetching barely gets started.
constexpr int64_t kPanelBlocks = 4;

template <typename T>
constexpr DType kTypeOf =
    std::is_integral_v<T> ? sizeof(T) == 4 ? DType::kInt32 : DType::kInt64
    : sizeof(T) == 4      ? DType::kFloat32
                          : DType::kFloat64;

template <typename T>
void Store(const Blocks& blocks, const T* values, int64_t n, const Loop& loop,
           int64_t offset) {
  VisitDType(loop.output_dtype, [&]<typename To>(To) {
    To* to = static_cast<To*>(loop.output) + offset;
    if constexpr (std::is_same_v<To, T>) {
      if (to != values) std::copy_n(values, n, to);
    } else if constexpr (std::is_same_v<T, float> &&
                         std::is_same_v<To, Float16>) {
      blocks.to_float16(values, to, n);
    } else if constexpr (std::is_same_v<T, float> &&
                         std::is_same_v<To, BFloat16>) {
      blocks.to_bfloat16(values, to, n);
    } else {
      for (int64_t i = 0; i < n; ++i) to[i] = Convert<To>(values[i]);
    }
  });
}

const Reducer& ReducerFor(const Blocks& blocks, Reduce reduce) {
  if (reduce == Reduce::kMax || reduce == Reduce::kAny) return blocks.max;
  if (reduce == Reduce::kMin || reduce == Reduce::kAll) return blocks.min;
  return reduce == Reduce::kProd ? blocks.product : blocks.sum;
}

// A loop cut into runs of `width` along its `inner` dim. A task makes a run of
// the output, or one element if `inner` is reduced, from `steps` runs of
// points.
struct Schedule {
  Schedule(const Loop& loop, int64_t block) {
    SplitDims(loop.dims, kept, reduced);
    terms = NumPoints(reduced);
    // Runs go the way that the inputs lie in memory.
    constexpr int64_t kWorthFolding = 16;
    folds = terms > 1 && !loop.in_order &&
            (kept.empty() || (reduced.back().size >= kWorthFolding &&
                              (Gaps(reduced.back()) < Gaps(kept.back()) ||
                               kept.back().size < kWorthFolding / 2)));
    if (LoopDims& from = folds ? reduced : kept; !from.empty()) {
      inner = from.back();
      from.pop_back();
    }
    width = std::min(folds || terms == 1 ? block : kPanelBlocks * block,
                     inner.size);
    runs = CeilDiv(inner.size, width);
    tasks = NumPoints(kept) * (folds ? 1 : runs);
    steps = NumPoints(reduced) * (folds ? runs : 1);
  }

  // Moves `at` to run number `index` of `outer` and `inner`. Returns its
  // size.
  int64_t Advance(const LoopDims& outer, int64_t index, Offsets& at) const {
    const int64_t row = runs == 1 ? index : index / runs;
    const int64_t first = (index - row * runs) * width;
    at = Locate(outer, row, at);
    for (size_t i = 0; i < at.size(); ++i) at[i] += first * inner.strides[i];
    return std::min(width, inner.size - first);
  }

  LoopDims kept;
  LoopDims reduced;
  LoopDim inner;
  bool folds = false;  // `inner` is reduced.
  int64_t terms = 0;   // For each element of the output.
  int64_t width = 0;
  int64_t runs = 0;  // Along `inner`.
  int64_t tasks = 0;
  int64_t steps = 0;
};

// The formula's shortcut, if the inputs lie along `inner` as that wants.
const Shortcut* ShortcutFor(const Loop& loop, const Formula* formula,
                            const LoopDim& inner) {
  if (formula == nullptr || formula->shortcut.float32 == nullptr)
    return nullptr;
  const DType dtype = loop.inputs[0].dtype;
  if (dtype != DType::kFloat32 && dtype != DType::kBFloat16) return nullptr;
  for (int i = 0; i < formula->num_inputs; ++i) {
    const bool fits =
        (formula->shortcut.scalars >> i & 1) != 0
            ? inner.strides[i] == 0
            : inner.strides[i] == 1 && loop.inputs[i].dtype == dtype;
    if (!fits) return nullptr;
  }
  return &formula->shortcut;
}

// One thread's share of a loop, computed in T.
template <typename T>
class Worker {
 public:
  // NOLINTNEXTLINE(*-member-init): clearing the buffers would swamp tiny loops.
  Worker(const Loop& loop, const LoopBody& body, const Schedule& schedule)
      : loop_(loop), body_(body), schedule_(schedule) {
    if (body.code == nullptr) return;
    interpreter_.emplace(loop, *body.code, schedule.inner,
                         std::min(schedule.width, kBlock<T>));
  }

  void Start(int64_t task) {
    at_ = loop_.start;
    if (schedule_.folds) {
      at_ = Locate(schedule_.kept, task, at_);
    } else {
      size_ = schedule_.Advance(schedule_.kept, task, at_);
    }
  }

  // The whole task. `direct` is the output, if its elements are T.
  void Run(T* direct) {
    alignas(64) T buffer[kPanelBlocks * kBlock<T>];
    T* total = direct != nullptr ? direct + at_[kOutput] : buffer;
    if (schedule_.terms == 1 && HasShortcut(size_) && from_bfloat16_ &&
        loop_.output_dtype == DType::kBFloat16) {
      return TakeShortcut(shortcut_->bfloat16, at_, size_,
                          static_cast<BFloat16*>(loop_.output) + at_[kOutput]);
    }
    if (schedule_.terms == 1) {
      return Store(blocks_, Evaluate(at_, size_, total), size_, loop_,
                   at_[kOutput]);
    }
    if (schedule_.terms == 0) {
      std::fill_n(total, size_, Convert<T>(Identity(loop_.reduce)));
    } else {
      Accumulate(0, schedule_.steps, total);
    }
    Finish(total);
  }

  // Sets `total` to the reduction of the task's steps from `begin` to `end`.
  void Accumulate(int64_t begin, int64_t end, T* total) {
    constexpr int64_t kLongestChain = 16;
    if (end - begin > kLongestChain && !loop_.in_order) {
      alignas(64) T rest[kPanelBlocks * kBlock<T>];
      const int64_t middle = begin + (end - begin) / 2;
      Accumulate(begin, middle, total);
      Accumulate(middle, end, rest);
      return Merge(total, rest);
    }
    for (int64_t step = begin; step < end; ++step) {
      if (schedule_.folds) {
        FoldStep(step, step == begin, total);
      } else {
        ColumnStep(step, step == begin, total);
      }
    }
  }

  void Merge(T* total, const T* more) const {
    Absorb(false, total, more, size_);
  }

  void Finish(T* total) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (loop_.reduce == Reduce::kAvg) {
        const auto terms = static_cast<T>(schedule_.terms);
        for (int64_t i = 0; i < size_; ++i) total[i] /= terms;
      }
    }
    Store(blocks_, total, size_, loop_, at_[kOutput]);
  }

 private:
  void Absorb(bool first, T* total, const T* more, int64_t n) const {
    if (first) {
      std::copy_n(more, n, total);
    } else {
      const void* pair[] = {total, more};
      reducer_.pair.template in<T>()(pair, total, n, nullptr);
    }
  }

  void FoldStep(int64_t step, bool first, T* total) {
    Offsets at = at_;
    const int64_t n = schedule_.Advance(schedule_.reduced, step, at);
    const void* values = Evaluate(at, n, values_);
    T folded{};
    reducer_.fold.template in<T>()(&values, &folded, n, nullptr);
    Absorb(first, total, &folded, 1);
  }

  void ColumnStep(int64_t step, bool first, T* total) {
    const Offsets row = Locate(schedule_.reduced, step, at_);
    for (int64_t done = 0; done < size_; done += kBlock<T>) {
      const int64_t n = std::min(kBlock<T>, size_ - done);
      const Offsets at = Locate({&schedule_.inner, 1}, done, row);
      Absorb(first, total + done, Evaluate(at, n, values_), n);
    }
  }

  bool HasShortcut(int64_t n) const {
    return shortcut_ != nullptr && n % kShortcutUnit == 0;
  }

  void TakeShortcut(BlockFunction function, const Offsets& at, int64_t n,
                    void* out) const {
    const void* inputs[kMaxInputs];
    float scalars[kMaxInputs];
    for (int i = 0; i < body_.formula->num_inputs; ++i) {
      const LoopInput& input = loop_.inputs[i];
      VisitDType(input.dtype, [&]<typename From>(From) {
        const From* from = static_cast<const From*>(input.data) + at[i];
        scalars[i] = Convert<float>(*from);
        inputs[i] = from;
      });
      if ((shortcut_->scalars >> i & 1) != 0) inputs[i] = &scalars[i];
    }
    function(inputs, out, n, body_.constants);
  }

  // It returns `out` or memory that already holds the values.
  const T* Evaluate(const Offsets& at, int64_t n, T* out) {
    const Offsets& strides = schedule_.inner.strides;
    if (interpreter_)
      return static_cast<const T*>(interpreter_->Run(at, n, out));
    if (HasShortcut(n)) {
      TakeShortcut(
          from_bfloat16_ ? shortcut_->widening_bfloat16 : shortcut_->float32,
          at, n, out);
      return out;
    }
    for (int i = 0; i < body_.formula->num_inputs; ++i) {
      // A broadcast input is often where the last block left it.
      if (n <= loaded_[i] && at[i] == loaded_at_[i]) continue;
      inputs_[i] = LoadBlock(kTypeOf<T>, loop_.inputs[i], at[i], strides[i], n,
                             buffers_[i]);
      loaded_[i] = n;
      loaded_at_[i] = at[i];
    }
    body_.formula->template in<T>()(inputs_, out, n, body_.constants);
    return out;
  }

  // Padded, so that the buffers do not all start in one set of the cache.
  alignas(64) T buffers_[kMaxInputs][kBlock<T> + 320 / sizeof(T)];
  alignas(64) T values_[kBlock<T>];
  const Loop& loop_;
  const LoopBody& body_;
  const Schedule& schedule_;
  const Blocks& blocks_ = BestBlocks();
  const Reducer& reducer_ = ReducerFor(blocks_, loop_.reduce);
  const Shortcut* shortcut_ =
      ShortcutFor(loop_, body_.formula, schedule_.inner);
  std::optional<Interpreter> interpreter_;
  const bool from_bfloat16_ =
      shortcut_ != nullptr && loop_.inputs[0].dtype == DType::kBFloat16;
  Offsets at_{};      // Where the task starts.
  int64_t size_ = 1;  // How many elements it makes.
  const void* inputs_[kMaxInputs] = {};
  Offsets loaded_{};
  Offsets loaded_at_{};
};

// A long reduction with few results, cut into pieces so that threads can share
// it. The number of pieces is fixed, so the result is the same without them.
constexpr int64_t kPieces = 16;

template <typename T>
void RunInPieces(const Loop& loop, const LoopBody& body,
                 const Schedule& schedule, int64_t task_work) {
  const int64_t size = schedule.folds ? 1 : schedule.width;
  std::vector<T> totals(schedule.tasks * kPieces * size);
  ParallelFor(schedule.tasks * kPieces, task_work / kPieces,
              [&](int64_t i, int64_t end) {
                for (Worker<T> worker(loop, body, schedule); i < end; ++i) {
                  // Neighbouring tasks read the same rows, so they run back to
                  // back.
                  const int64_t piece = i / schedule.tasks;
                  worker.Start(i % schedule.tasks);
                  worker.Accumulate(schedule.steps * piece / kPieces,
                                    schedule.steps * (piece + 1) / kPieces,
                                    &totals[i * size]);
                }
              });
  Worker<T> worker(loop, body, schedule);
  for (int64_t task = 0; task < schedule.tasks; ++task) {
    worker.Start(task);
    T* total = &totals[task * size];
    for (int64_t piece = 1; piece < kPieces; ++piece) {
      worker.Merge(total, total + piece * schedule.tasks * size);
    }
    worker.Finish(total);
  }
}

template <typename T>
void RunIn(DType dtype, const Loop& loop, const LoopBody& body) {
  const Schedule schedule(loop, kBlock<T>);
  const int64_t point_work =
      (body.code != nullptr ? Interpreter::Cost(*body.code)
                            : (std::ssize(loop.inputs) + 1) * body.cost) *
      SizeOf(dtype);
  const int64_t task_work =
      SaturatingMultiply(schedule.steps, schedule.width * point_work);
  if (schedule.tasks < kPieces && schedule.steps >= kPieces &&
      task_work >= kParallelWork && !loop.in_order) {
    return RunInPieces<T>(loop, body, schedule, task_work);
  }
  T* direct =
      loop.output_dtype == dtype ? static_cast<T*>(loop.output) : nullptr;
  ParallelFor(schedule.tasks, task_work, [&](int64_t task, int64_t end) {
    for (Worker<T> worker(loop, body, schedule); task < end; ++task) {
      worker.Start(task);
      worker.Run(direct);
    }
  });
}

}  // namespace

void RunLoop(const Loop& loop, const LoopBody& body) {
  const DType type = body.code != nullptr ? body.code->back().type
                                          : Accumulator(loop.inputs[0].dtype);
  VisitType(type, [&]<typename T>(T) { RunIn<T>(type, loop, body); });
}

}  // namespace shardwise::host
