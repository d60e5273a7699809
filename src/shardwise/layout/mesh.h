// A grid of devices. A rank is a row-major position in it.
#ifndef SHARDWISE_LAYOUT_MESH_H_
#define SHARDWISE_LAYOUT_MESH_H_

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "shardwise/layout/axes.h"

namespace shardwise {

inline constexpr int kMaxDevices = 1 << 20;

// An immutable value, cheap to copy.
class Mesh {
 public:
  // One axis of one device.
  Mesh();

  // `names` and `process_ids` are optional: the ids default to 0..n-1.
  static absl::StatusOr<Mesh> Create(std::vector<int64_t> shape,
                                     std::vector<std::string> names = {},
                                     std::vector<int64_t> process_ids = {});

  const std::vector<int64_t>& shape() const { return rep_->shape; }
  // Empty when the axes have no names.
  const std::vector<std::string>& names() const { return rep_->names; }
  int num_axes() const { return static_cast<int>(rep_->shape.size()); }
  int num_devices() const { return rep_->num_devices; }
  int size(int axis) const { return rep_->sizes[axis]; }

  // The number of devices along a set or list of axes.
  template <typename Axes>
  int Count(Axes axes) const {
    int count = 1;
    for (int axis : axes) count *= size(axis);
    return count;
  }

  // The axes with more than one device: only they move data.
  AxisSet wide_axes() const { return rep_->wide_axes; }

  bool has_default_ids() const { return rep_->process_ids.empty(); }
  int64_t process_id(int rank) const {
    return has_default_ids() ? rank : rep_->process_ids[rank];
  }

  // The same grid, with process ids that count up from `first`.
  Mesh From(int64_t first) const;

  // How far apart the ranks of neighbours along `axis` are.
  int stride(int axis) const { return rep_->strides[axis]; }
  int Coordinate(int rank, int axis) const {
    return rank / stride(axis) % size(axis);
  }
  // The ranks that differ from `rank` only along `axes`, ascending.
  std::vector<int> Group(int rank, AxisSet axes) const;
  // Where `rank` stands in that group.
  int IndexInGroup(int rank, AxisSet axes) const;

  absl::StatusOr<int> AxisNamed(absl::string_view name) const;
  // For people: the axis's name, or its index.
  std::string AxisLabel(int axis) const;
  // "dp=2,tp=4", or "2x4" without names.
  std::string ToString() const;

  bool operator==(const Mesh& other) const;
  template <typename H>
  friend H AbslHashValue(H state, const Mesh& mesh) {
    return H::combine(std::move(state), mesh.rep_->hash);
  }

 private:
  struct Rep {
    std::vector<int64_t> shape;
    std::vector<std::string> names;
    std::vector<int64_t> process_ids;  // Empty for 0..n-1.
    std::array<int, kMaxMeshAxes> sizes{};
    std::array<int, kMaxMeshAxes> strides{};
    int num_devices = 1;
    AxisSet wide_axes;
    size_t hash = 0;
  };

  explicit Mesh(std::shared_ptr<const Rep> rep) : rep_(std::move(rep)) {}
  std::shared_ptr<const Rep> rep_;
};

// Two different meshes as texts that show what differs: "2x4" and "4x2", or
// "2 (process ids 0, 1)" and "2 (process ids 2, 3)".
std::pair<std::string, std::string> Contrast(const Mesh& a, const Mesh& b);

}  // namespace shardwise

#endif  // SHARDWISE_LAYOUT_MESH_H_
