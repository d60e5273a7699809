#include "shardwise/exec/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "absl/base/config.h"

namespace shardwise {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

constexpr size_t kMapFrom = size_t{256} << 10;

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

std::byte* AlignUp(void* address, size_t alignment) {
  return static_cast<std::byte*>(address) +
         (-reinterpret_cast<uintptr_t>(address) & (alignment - 1));
}

// Pages straight from the system. Only those that get touched take up memory.
struct Mapping {
  static Mapping Make(size_t bytes) {
    const size_t slack = bytes >= kHugePage ? kHugePage : 0;
    void* base = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return {};
    if (slack == 0) return {base, bytes, static_cast<std::byte*>(base), bytes};
    std::byte* data = AlignUp(base, kHugePage);
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return {base, bytes + slack, data, bytes};
  }

  void Release() const { munmap(base, length); }

  void* base = nullptr;
  size_t length = 0;
  std::byte* data = nullptr;
  size_t bytes = 0;
};

// Freed mappings, kept because faulting in fresh pages costs more than most
// kernels do. A request that none fits releases at least its own size first, so
// keeping them does not raise the peak.
//
// Nobody waits for the lock, so a child forked while it was held still runs.
class SpareMappings {
 public:
  Mapping Take(size_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return {};
    // The newest is the likeliest to be in cache.
    for (auto it = spare_.end(); it != spare_.begin();) {
      const Mapping mapping = *--it;
      if (mapping.bytes < bytes || mapping.bytes > bytes + bytes / 8) continue;
      spare_.erase(it);
      held_ -= mapping.bytes;
      return mapping;
    }
    ShrinkTo(held_ > bytes ? held_ - bytes : 0);
    return {};
  }

  void Keep(const Mapping& mapping) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || mapping.bytes > kMaxHeld) return mapping.Release();
    ShrinkTo(kMaxHeld - mapping.bytes);
    spare_.push_back(mapping);
    held_ += mapping.bytes;
  }

 private:
  static constexpr size_t kMaxHeld = size_t{256} << 20;

  void ShrinkTo(size_t bytes) {
    auto it = spare_.begin();
    for (; held_ > bytes; ++it) {
      held_ -= it->bytes;
      it->Release();
    }
    spare_.erase(spare_.begin(), it);
  }

  std::mutex mutex_;
  std::vector<Mapping> spare_;  // Oldest first.
  size_t held_ = 0;
};

SpareMappings& Spare() {
  static auto* const spare = new SpareMappings;
  return *spare;
}

}  // namespace

std::shared_ptr<std::byte> AllocateBytes(int64_t bytes) {
  if (bytes < 0) return nullptr;
  const auto size = static_cast<size_t>(bytes);
  if constexpr (kSanitized) {
    // AddressSanitizer guards the ends of what malloc gave, so there is no
    // slack.
    void* data = nullptr;
    if (size > size_t{1} << 36 ||
        posix_memalign(&data, kAlignment, size) != 0) {
      return nullptr;
    }
    return {static_cast<std::byte*>(data), std::free};
  }
  if (size < kMapFrom) {
    // aligned_alloc would miss malloc's per-thread cache.
    void* base = std::malloc(size + kAlignment);
    if (base == nullptr) return nullptr;
    return {AlignUp(base, kAlignment), [base](std::byte*) { std::free(base); }};
  }
  Mapping mapping = Spare().Take(size);
  if (mapping.data == nullptr) mapping = Mapping::Make(size);
  if (mapping.data == nullptr) return nullptr;
  return {mapping.data, [mapping](std::byte*) { Spare().Keep(mapping); }};
}

}  // namespace shardwise
