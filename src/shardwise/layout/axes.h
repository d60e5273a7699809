// Sets and ordered lists of mesh axes, each packed into one word so that the
// search can copy and compare them for nothing.
#ifndef SHARDWISE_LAYOUT_AXES_H_
#define SHARDWISE_LAYOUT_AXES_H_

#include <bit>
#include <cstdint>
#include <vector>

namespace shardwise {

inline constexpr int kMaxMeshAxes = 8;

// Iterates in ascending order.
class AxisSet {
 public:
  struct Iterator {
    uint32_t rest;
    int operator*() const { return std::countr_zero(rest); }
    void operator++() { rest &= rest - 1; }
    bool operator==(const Iterator&) const = default;
  };

  constexpr AxisSet() = default;
  static constexpr AxisSet Of(int axis) { return AxisSet(1U << axis); }
  static constexpr AxisSet FirstN(int n) { return AxisSet((1U << n) - 1); }

  bool empty() const { return bits_ == 0; }
  // Without the instruction, which x86-64 may lack, std::popcount is a call.
  int size() const {
    return static_cast<int>(
        (bits_ * 0x08040201U >> 3 & 0x11111111U) * 0x11111111U >> 28);
  }
  bool contains(int axis) const { return (bits_ >> axis & 1) != 0; }
  void insert(int axis) { bits_ |= 1U << axis; }
  uint8_t bits() const { return bits_; }
  Iterator begin() const { return {bits_}; }
  Iterator end() const { return {0}; }
  std::vector<int> ToVector() const {
    std::vector<int> axes;
    for (int axis : *this) axes.push_back(axis);
    return axes;
  }

  AxisSet operator|(AxisSet other) const {
    return AxisSet(bits_ | other.bits_);
  }
  AxisSet operator&(AxisSet other) const {
    return AxisSet(bits_ & other.bits_);
  }
  AxisSet operator-(AxisSet other) const {
    return AxisSet(bits_ & ~other.bits_);
  }
  AxisSet& operator|=(AxisSet other) { return *this = *this | other; }
  bool operator==(const AxisSet&) const = default;

 private:
  explicit constexpr AxisSet(uint32_t bits) : bits_(bits) {}
  uint8_t bits_ = 0;
};

// The axes that cut one dim, outermost first. Each takes four bits, as its
// index plus one, from the low end: [2, 0] is 0x13.
class AxisList {
 public:
  struct Iterator {
    uint32_t rest;
    int operator*() const { return static_cast<int>(rest & 15) - 1; }
    void operator++() { rest >>= 4; }
    bool operator==(const Iterator&) const = default;
  };

  constexpr AxisList() = default;

  bool empty() const { return bits_ == 0; }
  int size() const { return (35 - std::countl_zero(bits_)) / 4; }
  int operator[](int i) const { return *Iterator{bits_ >> 4 * i}; }
  void push_back(int axis) { bits_ |= (axis + 1U) << 4 * size(); }
  void Append(AxisList inner) {
    if (!inner.empty()) bits_ |= inner.bits_ << 4 * size();
  }
  uint32_t bits() const { return bits_; }
  Iterator begin() const { return {bits_}; }
  Iterator end() const { return {0}; }

  AxisList First(int n) const {
    return AxisList(bits_ & ((uint64_t{1} << 4 * n) - 1));
  }
  AxisList From(int n) const { return AxisList(uint64_t{bits_} >> 4 * n); }
  bool StartsWith(AxisList prefix) const {
    return First(prefix.size()) == prefix;
  }
  AxisList Only(AxisSet wanted) const {
    AxisList kept;
    for (int axis : *this) {
      if (wanted.contains(axis)) kept.push_back(axis);
    }
    return kept;
  }
  AxisSet ToSet() const {
    AxisSet set;
    for (int axis : *this) set.insert(axis);
    return set;
  }
  std::vector<int> ToVector() const {
    std::vector<int> axes;
    for (int axis : *this) axes.push_back(axis);
    return axes;
  }

  bool operator==(const AxisList&) const = default;

 private:
  explicit constexpr AxisList(uint64_t bits) : bits_(bits) {}
  uint32_t bits_ = 0;
};

}  // namespace shardwise

#endif  // SHARDWISE_LAYOUT_AXES_H_
