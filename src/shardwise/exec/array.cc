#include "shardwise/exec/array.h"

#include <algorithm>
#include <limits>

#include "shardwise/base/arithmetic.h"
#include "shardwise/base/parallel.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/element.h"
#include "shardwise/exec/memory.h"
#include "shardwise/exec/overlap.h"
#include "shardwise/exec/strided_copy.h"

namespace shardwise {
namespace {

bool Contains(const Shape& shape, const Box& box) {
  return std::ranges::equal(shape, box, [](int64_t size, Range range) {
    return range.start >= 0 && range.size >= 0 &&
           range.size <= size - range.start;
  });
}

// Whether every dim after the first that has several indices is whole.
bool IsOneRun(const Shape& shape, const Box& box) {
  size_t d = 0;
  while (d < box.size() && box[d].size == 1) ++d;
  for (++d; d < box.size(); ++d) {
    if (box[d].size != shape[d]) return false;
  }
  return true;
}

void CopyOverlap(const Region& held, const Array& from, const Region& wanted,
                 Array& to) {
  const int size = SizeOf(from.dtype());
  for (const auto& [shape, offsets, strides] : Overlap(held, wanted).pieces) {
    StridedCopy(size, shape, from.data() + offsets[0] * size, strides[0],
                to.mutable_data() + offsets[1] * size, strides[1]);
  }
}

template <typename From, typename To>
void ConvertAll(const From* from, To* to, int64_t count) {
  ParallelFor(count, sizeof(From) + sizeof(To), [=](int64_t i, int64_t end) {
    for (; i < end; ++i) to[i] = Convert<To>(from[i]);
  });
}

}  // namespace

absl::StatusOr<Array> Array::Allocate(DType dtype, Shape shape) {
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    return Invalid("shape ", ShapeText(shape), " has a negative size");
  }
  std::shared_ptr<std::byte> data =
      AllocateBytes(SaturatingMultiply(NumElements(shape), SizeOf(dtype)));
  if (data == nullptr) {
    return TooLarge("not enough memory for a ", Name(dtype), " array of shape ",
                    ShapeText(shape));
  }
  return Array(dtype, std::move(shape), std::move(data), /*borrowed=*/false);
}

absl::StatusOr<Array> Array::FromDoubles(DType dtype, Shape shape,
                                         absl::Span<const double> values) {
  if (NumElements(shape) != std::ssize(values)) {
    return Invalid(values.size(), " values do not make an array of shape ",
                   ShapeText(shape));
  }
  SW_ASSIGN_OR_RETURN(Array array, Allocate(dtype, std::move(shape)));
  VisitDType(dtype, [&]<typename T>(T) {
    ConvertAll(values.data(), reinterpret_cast<T*>(array.mutable_data()),
               std::ssize(values));
  });
  return array;
}

Array Array::Borrow(DType dtype, Shape shape,
                    const std::shared_ptr<const void>& data) {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(data.get()));
  return {dtype, std::move(shape), {data, bytes}, /*borrowed=*/true};
}

Array Array::Reshaped(Shape shape) const {
  return {dtype_, std::move(shape), data_, borrowed_};
}

absl::StatusOr<Array> Array::Slice(const Box& box) const {
  Shape shape = ShapeOf(box);
  if (box.size() == shape_.size() && NumElements(shape) == 0) {
    return Allocate(dtype_, std::move(shape));
  }
  if (!Contains(shape_, box)) {
    return Invalid("a slice of shape ", ShapeText(shape),
                   " reaches outside an array of shape ", ShapeText(shape_));
  }
  if (std::optional<Array> run = RunAt(box)) {
    run->borrowed_ = true;
    return *std::move(run);
  }
  SW_ASSIGN_OR_RETURN(Array part, Allocate(dtype_, shape));
  StridedCopy(SizeOf(dtype_), shape, At(box), DenseStrides(shape_),
              part.mutable_data(), DenseStrides(shape));
  return part;
}

std::optional<Array> Array::RunAt(const Box& box) const {
  if (NumElements(box) == 0 || !IsOneRun(shape_, box)) return std::nullopt;
  return Array(dtype_, ShapeOf(box), {data_, const_cast<std::byte*>(At(box))},
               borrowed_);
}

const std::byte* Array::At(const Box& box) const {
  int64_t offset = 0;
  for (size_t d = 0; d < box.size(); ++d) {
    offset = offset * shape_[d] + box[d].start;
  }
  return data() + offset * SizeOf(dtype_);
}

void Array::Assign(const Box& box, const Array& part) {
  if (part.size() == 0 || part.data() == At(box)) return;
  const Shape shape = ShapeOf(box);
  StridedCopy(SizeOf(dtype_), shape, part.data(), DenseStrides(shape),
              const_cast<std::byte*>(At(box)), DenseStrides(shape_));
}

absl::StatusOr<Array> Array::Take(const Region& region) const {
  if (IsBox(region)) return Slice(BoxOf(region));
  SW_ASSIGN_OR_RETURN(Array part, Allocate(dtype_, ShapeOf(region)));
  CopyOverlap(WholeOf(shape_), *this, region, part);
  return part;
}

void Array::Put(const Region& region, const Array& part) {
  if (IsBox(region)) return Assign(BoxOf(region), part);
  CopyOverlap(region, part, WholeOf(shape_), *this);
}

absl::StatusOr<Array> Array::Clone() const {
  SW_ASSIGN_OR_RETURN(Array copy, Allocate(dtype_, shape_));
  StridedCopy(SizeOf(dtype_), {size()}, data(), {1}, copy.mutable_data(), {1});
  return copy;
}

std::vector<double> Array::ToDoubles() const {
  std::vector<double> values(size());
  VisitDType(dtype_, [&]<typename T>(T) {
    ConvertAll(reinterpret_cast<const T*>(data()), values.data(),
               std::ssize(values));
  });
  return values;
}

double RoundTo(DType dtype, double value) {
  return VisitDType(dtype, [value]<typename T>(T) {
    return Convert<double>(Convert<T>(value));
  });
}

}  // namespace shardwise
