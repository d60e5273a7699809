#include "shardwise/devices/host/gemm.h"

#include <cblas.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "shardwise/base/arithmetic.h"
#include "shardwise/base/fork.h"
#include "shardwise/base/parallel.h"
#include "shardwise/base/status.h"
#include "shardwise/devices/host/loop.h"
#include "shardwise/devices/host/tuned.h"

namespace shardwise::host {
namespace {

// In multiply-adds. Up to the first, plain loops beat a call into BLAS. Up to
// the second, OpenBLAS uses one thread, so ours may share out a batch.
constexpr int64_t kTinyProduct = 128;
constexpr int64_t kSerialProduct = int64_t{64} * 64 * 64;

// Before a fork OpenBLAS stops its threads, even in the middle of a product,
// which then never ends. So every call into it has a ForkGuard.
[[maybe_unused]] const int kForkHandler = AwaitGuardsAtFork();

// One row of c. Integers come as unsigned, which wrap.
template <typename T>
void MultiplyRow(const Gemm& g, const T* a, const T* b, T* __restrict c) {
  const int64_t n = g.n.size;
  const int64_t k = g.k.size;
  const int64_t a_step = g.k.strides[0];
  const int64_t b_step = g.k.strides[1];
  if (g.n.strides[1] == 1 && n >= 8) {
    if (!g.add_to_c) std::fill_n(c, n, T{0});
    for (int64_t p = 0; p < k; ++p) {
      const T scale = a[p * a_step];
      for (int64_t j = 0; j < n; ++j) c[j] += scale * b[p * b_step + j];
    }
    return;
  }
  for (int64_t j = 0; j < n; ++j, b += g.n.strides[1]) {
    T sum = 0;
    for (int64_t p = 0; p < k; ++p) sum += a[p * a_step] * b[p * b_step];
    c[j] = g.add_to_c ? c[j] + sum : sum;
  }
}

// Calls body(a, b, c) for the matrices numbered `index` in the batch.
template <typename T, typename Body>
void WithMatrices(const Gemm& g, int64_t index, const Body& body) {
  const Offsets at = Locate(g.batch, index);
  body(static_cast<const T*>(g.a) + at[0], static_cast<const T*>(g.b) + at[1],
       static_cast<T*>(g.c) + at[kOutput]);
}

template <typename T>
absl::Status ByLoops(const Gemm& g) {
  const int64_t row_work = g.n.size * g.k.size * int64_t{sizeof(T)};
  ParallelFor(NumPoints(g.batch) * g.m.size, row_work,
              [&](int64_t row, int64_t end) {
                while (row < end) {
                  const int64_t index = row / g.m.size;
                  WithMatrices<T>(g, index, [&](const T* a, const T* b, T* c) {
                    for (int64_t i = row - index * g.m.size;
                         i < g.m.size && row < end; ++i, ++row) {
                      MultiplyRow(g, a + i * g.m.strides[0], b,
                                  c + i * g.m.strides[kOutput]);
                    }
                  });
                }
              });
  return absl::OkStatus();
}

template <typename T, typename Blas>
absl::Status ByBlas(const Gemm& g, Blas* blas) {
  const int64_t product = NumPoints({g.m, g.n, g.k});
  if (product <= kTinyProduct) return ByLoops<T>(g);
  const BlasMatrix in_a(g.m, g.k, 0);
  const BlasMatrix in_b(g.k, g.n, 1);
  const BlasMatrix in_c(g.m, g.n, kOutput);
  constexpr int64_t kLimit = std::numeric_limits<blasint>::max();
  const int64_t largest = std::max(
      {g.m.size, g.n.size, g.k.size, in_a.leading, in_b.leading, in_c.leading});
  if (largest > kLimit) {
    return TooLarge("a matrix has a size or stride of ", largest,
                    ", but BLAS takes at most ", kLimit,
                    "; split the tensor over more devices");
  }
  const auto narrow = [](int64_t value) { return static_cast<blasint>(value); };
  const int64_t work = product <= kSerialProduct ? product : 0;
  ParallelFor(NumPoints(g.batch), work, [&](int64_t index, int64_t end) {
    const ForkGuard guard;
    for (; index < end; ++index) {
      WithMatrices<T>(g, index, [&](const T* a, const T* b, T* c) {
        blas(CblasRowMajor, in_a.transposed ? CblasTrans : CblasNoTrans,
             in_b.transposed ? CblasTrans : CblasNoTrans, narrow(g.m.size),
             narrow(g.n.size), narrow(g.k.size), 1, a, narrow(in_a.leading), b,
             narrow(in_b.leading), g.add_to_c ? 1 : 0, c, narrow(in_c.leading));
      });
    }
  });
  return absl::OkStatus();
}

class HostContractor final : public Contractor {
 public:
  absl::StatusOr<void*> Scratch(DType dtype, int64_t size) override {
    SW_ASSIGN_OR_RETURN(Array array, Array::Allocate(dtype, {size}));
    return scratch_.emplace_back(std::move(array)).mutable_data();
  }
  absl::Status Run(const Loop& loop, const Code& code) override {
    RunLoop(loop, {&code});
    return absl::OkStatus();
  }
  absl::Status MultiplyMatrices(Gemm gemm) override {
    return RunGemm(std::move(gemm));
  }

 private:
  absl::InlinedVector<Array, 3> scratch_;
};

absl::Status ContractOnHost(const KernelCall& call) {
  HostContractor contractor;
  return Contract(call, TheHost(), contractor);
}

const Tuned kTunedContract(std::string(kContract), {.dtypes = kNumbers,
                                                    .run = ContractOnHost,
                                                    .takes_strides = true});

}  // namespace

absl::Status RunGemm(Gemm gemm) {
  MakeRowMajor(gemm);
  if (gemm.dtype == DType::kFloat32) return ByBlas<float>(gemm, cblas_sgemm);
  if (gemm.dtype == DType::kFloat64) return ByBlas<double>(gemm, cblas_dgemm);
  return gemm.dtype == DType::kInt32 ? ByLoops<uint32_t>(gemm)
                                     : ByLoops<uint64_t>(gemm);
}

}  // namespace shardwise::host
