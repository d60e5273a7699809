// Turns a function of vectors into a Formula, once for each Highway target:
//
//   struct Square {
//     template <class D>
//     static Vec<D> Of(D, Constants, Vec<D> x) { return hn::Mul(x, x); }
//   };
//   constexpr Formula kSquare = OnFloats<Square, 1>();
#if defined(SHARDWISE_DEVICES_HOST_FORMULA_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_DEVICES_HOST_FORMULA_INL_H_
#undef SHARDWISE_DEVICES_HOST_FORMULA_INL_H_
#else
#define SHARDWISE_DEVICES_HOST_FORMULA_INL_H_
#endif

#include "shardwise/devices/host/simd_targets.h"
// Highway comes after the choice of targets.
#include <cstring>
#include <utility>

#include "hwy/highway.h"
#include "shardwise/devices/host/block.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using hn::Vec;

// The stage's constants.
using Constants = const double* HWY_RESTRICT;

template <class D>
HWY_INLINE Vec<D> Splat(D d, double value) {
  return hn::Set(d, static_cast<hn::TFromD<D>>(value));
}

// Highway 1.0 cannot multiply 64-bit integers. Integers wrap.
template <class D>
HWY_INLINE Vec<D> Times(D d, Vec<D> a, Vec<D> b) {
  using T = hn::TFromD<D>;
  if constexpr (std::is_integral_v<T>) {
    constexpr size_t kLanes = hn::MaxLanes(D());
    T x[kLanes];
    T y[kLanes];
    hn::StoreU(a, d, x);
    hn::StoreU(b, d, y);
    for (size_t i = 0; i < kLanes; ++i) {
      x[i] = static_cast<T>(static_cast<std::make_unsigned_t<T>>(x[i]) * y[i]);
    }
    return hn::LoadU(d, x);
  } else {
    return hn::Mul(a, b);
  }
}

using Floats = hn::ScalableTag<float>;

HWY_INLINE Vec<Floats> LoadFloats(const float* from) {
  return hn::LoadU(Floats(), from);
}

HWY_INLINE Vec<Floats> LoadFloats(const BFloat16* from) {
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, Floats>(), &from->bits);
  const auto wide = hn::PromoteTo(hn::RebindToUnsigned<Floats>(), bits);
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(wide));
}

// The bits of the nearest bfloat16, in the low half of each lane.
HWY_INLINE auto RoundToBFloat16(Vec<Floats> x) {
  const hn::RebindToUnsigned<Floats> du;
  const auto bits = hn::BitCast(du, x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
  const auto rounded = hn::Add(hn::Add(bits, hn::Set(du, 0x7FFF)), odd);
  const auto quiet = hn::Or(bits, hn::Set(du, 0x400000));
  const auto chosen =
      hn::IfThenElse(hn::RebindMask(du, hn::Eq(x, x)), rounded, quiet);
  return hn::BitCast(hn::RebindToSigned<Floats>(), hn::ShiftRight<16>(chosen));
}

HWY_INLINE void StoreFloats(Vec<Floats> x, float* to) {
  hn::StoreU(x, Floats(), to);
}

HWY_INLINE void StoreFloats(Vec<Floats> x, BFloat16* to) {
  const hn::Rebind<uint16_t, Floats> dh;
  hn::StoreU(hn::DemoteTo(dh, RoundToBFloat16(x)), dh, &to->bits);
}

template <class Function, typename T, typename... Inputs>
HWY_NOINLINE HWY_FLATTEN void ApplyToVectors(int64_t n, Constants constants,
                                             T* out, const Inputs*... inputs) {
  const hn::ScalableTag<T> d;
  for (int64_t i = 0; i < n; i += hn::Lanes(d)) {
    hn::StoreU(Function::Of(d, constants, hn::LoadU(d, inputs + i)...), d,
               out + i);
  }
}

// The last few elements go through the same instructions, padded, so that a
// result does not depend on where in a shard its element lies.
template <class Function, typename T, size_t... kInput>
void Apply(const void* const* inputs, void* out, int64_t n,
           const double* constants) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const int64_t whole = n / kLanes * kLanes;
  ApplyToVectors<Function>(whole, constants, static_cast<T*>(out),
                           static_cast<const T*>(inputs[kInput])...);
  if (whole == n) return;
  const size_t bytes = (n - whole) * sizeof(T);
  HWY_ALIGN T padded[sizeof...(kInput)][kLanes];
  (hn::Store(hn::Zero(d), d, padded[kInput]), ...);
  (std::memcpy(padded[kInput], static_cast<const T*>(inputs[kInput]) + whole,
               bytes),
   ...);
  ApplyToVectors<Function>(kLanes, constants, padded[0], padded[kInput]...);
  std::memcpy(static_cast<T*>(out) + whole, padded[0], bytes);
}

template <class Function, typename T, size_t... kInput>
constexpr BlockFunction ApplyIn(std::index_sequence<kInput...> /*inputs*/) {
  return Apply<Function, T, kInput...>;
}

template <class Function, int kInputs>
constexpr Formula OnFloats() {
  constexpr auto kEach = std::make_index_sequence<kInputs>();
  return {kInputs, ApplyIn<Function, double>(kEach),
          ApplyIn<Function, float>(kEach)};
}

template <typename From, bool kScalar>
HWY_INLINE Vec<Floats> LoadInput(const void* input, int64_t i) {
  if constexpr (kScalar) {
    return hn::Set(Floats(), *static_cast<const float*>(input));
  } else {
    return LoadFloats(static_cast<const From*>(input) + i);
  }
}

template <class Function, typename From, typename To, unsigned kScalars,
          size_t... kInput>
HWY_FLATTEN void ApplyShortcut(const void* const* inputs, void* out, int64_t n,
                               const double* constants) {
  // Copies, which the compiler knows that no store changes.
  const void* const from[] = {inputs[kInput]...};
  const Constants unchanging = constants;
  To* HWY_RESTRICT to = static_cast<To*>(out);
  const Floats d;
  for (int64_t i = 0; i < n; i += hn::Lanes(d)) {
    StoreFloats(Function::Of(d, unchanging,
                             LoadInput<From, (kScalars >> kInput & 1) != 0>(
                                 from[kInput], i)...),
                to + i);
  }
}

template <class Function, unsigned kScalars, size_t... kInput>
constexpr Shortcut ShortcutOf(std::index_sequence<kInput...> /*inputs*/) {
  return {kScalars, ApplyShortcut<Function, float, float, kScalars, kInput...>,
          ApplyShortcut<Function, BFloat16, float, kScalars, kInput...>,
          ApplyShortcut<Function, BFloat16, BFloat16, kScalars, kInput...>};
}

// OnFloats, with a shortcut for when the inputs numbered kScalar are broadcast.
template <class Function, int kInputs, int... kScalar>
constexpr Formula OnRows() {
  Formula formula = OnFloats<Function, kInputs>();
  formula.shortcut = ShortcutOf<Function, (0U | ... | (1U << kScalar))>(
      std::make_index_sequence<kInputs>());
  return formula;
}

template <class Function, int kInputs>
constexpr Formula OnNumbers() {
  constexpr auto kEach = std::make_index_sequence<kInputs>();
  Formula formula = OnFloats<Function, kInputs>();
  formula.int32 = ApplyIn<Function, int32_t>(kEach);
  formula.int64 = ApplyIn<Function, int64_t>(kEach);
  return formula;
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHARDWISE_DEVICES_HOST_FORMULA_INL_H_
