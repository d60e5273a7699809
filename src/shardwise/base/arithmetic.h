// Integer arithmetic on sizes that may come close to 2^63.
#ifndef SHARDWISE_BASE_ARITHMETIC_H_
#define SHARDWISE_BASE_ARITHMETIC_H_

#include <bit>
#include <cstdint>
#include <limits>

namespace shardwise {

// Where the saturating operations stop. No valid size reaches it.
inline constexpr int64_t kSaturated = std::numeric_limits<int64_t>::max();

// All take operands that are not negative. The search divides a great deal,
// and mostly by powers of two, for which a shift is far quicker.
constexpr int64_t FloorDiv(int64_t n, int64_t parts) {
  const auto bits = static_cast<uint64_t>(parts);
  return (bits & (bits - 1)) == 0 ? n >> std::countr_zero(bits) : n / parts;
}

constexpr bool Divides(int64_t parts, int64_t n) {
  return FloorDiv(n, parts) * parts == n;
}

constexpr int64_t CeilDiv(int64_t n, int64_t parts) {
  const int64_t floor = FloorDiv(n, parts);
  return floor + (floor * parts != n ? 1 : 0);
}

constexpr int64_t SaturatingAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? kSaturated : sum;
}

constexpr int64_t SaturatingMultiply(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? kSaturated : product;
}

}  // namespace shardwise

#endif  // SHARDWISE_BASE_ARITHMETIC_H_
