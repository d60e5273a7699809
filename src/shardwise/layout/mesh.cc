#include "shardwise/layout/mesh.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "absl/hash/hash.h"
#include "absl/strings/str_join.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

absl::Status CheckShape(const std::vector<int64_t>& shape) {
  if (shape.empty() || shape.size() > kMaxMeshAxes) {
    return Invalid("a mesh has 1 to ", kMaxMeshAxes, " axes, not ",
                   shape.size());
  }
  int64_t devices = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 1) {
      return Invalid("mesh axis ", axis, " has size ", shape[axis],
                     "; a size is at least 1");
    }
    devices = SaturatingMultiply(devices, shape[axis]);
  }
  if (devices > kMaxDevices) {
    return Invalid("mesh ", absl::StrJoin(shape, "x"), " is past the limit of ",
                   kMaxDevices, " devices");
  }
  return absl::OkStatus();
}

absl::Status CheckNames(const std::vector<std::string>& names, size_t axes) {
  if (!names.empty() && names.size() != axes) {
    return Invalid("the mesh has ", axes, " axes but ", names.size(),
                   " names; name every axis or none");
  }
  for (const std::string& name : names) {
    if (name.empty()) return Invalid("a mesh axis name cannot be empty");
    if (std::count(names.begin(), names.end(), name) > 1) {
      return Invalid("two mesh axes are named ", Quoted(name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckIds(std::vector<int64_t> ids, size_t devices) {
  if (ids.empty()) return absl::OkStatus();
  if (ids.size() != devices) {
    return Invalid("the mesh has ", devices, " devices but ", ids.size(),
                   " process ids");
  }
  std::sort(ids.begin(), ids.end());
  if (ids[0] < 0) return Invalid("process id ", ids[0], " is negative");
  const auto twice = std::adjacent_find(ids.begin(), ids.end());
  if (twice != ids.end()) {
    return Invalid("process id ", *twice, " appears twice in the mesh");
  }
  return absl::OkStatus();
}

}  // namespace

Mesh::Mesh() {
  static const Mesh* const single = new Mesh(*Create({1}));
  rep_ = single->rep_;
}

absl::StatusOr<Mesh> Mesh::Create(std::vector<int64_t> shape,
                                  std::vector<std::string> names,
                                  std::vector<int64_t> process_ids) {
  SW_RETURN_IF_ERROR(CheckShape(shape));
  SW_RETURN_IF_ERROR(CheckNames(names, shape.size()));
  auto rep = std::make_shared<Rep>();
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    rep->sizes[axis] = static_cast<int>(shape[axis]);
    rep->strides[axis] = rep->num_devices;
    rep->num_devices *= rep->sizes[axis];
    if (shape[axis] > 1) rep->wide_axes.insert(axis);
  }
  SW_RETURN_IF_ERROR(CheckIds(process_ids, rep->num_devices));
  if (std::is_sorted(process_ids.begin(), process_ids.end()) &&
      !process_ids.empty() && process_ids.back() == rep->num_devices - 1) {
    process_ids.clear();
  }
  rep->hash = absl::HashOf(shape, names, process_ids);
  rep->shape = std::move(shape);
  rep->names = std::move(names);
  rep->process_ids = std::move(process_ids);
  return Mesh(std::move(rep));
}

Mesh Mesh::From(int64_t first) const {
  std::vector<int64_t> ids(num_devices());
  std::iota(ids.begin(), ids.end(), first);
  return *Create(shape(), names(), std::move(ids));
}

std::vector<int> Mesh::Group(int rank, AxisSet axes) const {
  for (int axis : axes) rank -= Coordinate(rank, axis) * rep_->strides[axis];
  std::vector<int> group(Count(axes), rank);
  int repeat = static_cast<int>(group.size());
  for (int axis : axes) {
    repeat /= size(axis);
    for (int i = 0; i < static_cast<int>(group.size()); ++i) {
      group[i] += i / repeat % size(axis) * rep_->strides[axis];
    }
  }
  return group;
}

int Mesh::IndexInGroup(int rank, AxisSet axes) const {
  int index = 0;
  for (int axis : axes) index = index * size(axis) + Coordinate(rank, axis);
  return index;
}

absl::StatusOr<int> Mesh::AxisNamed(absl::string_view name) const {
  if (names().empty()) {
    return Invalid("mesh ", ToString(), " has no axis names, so ", Quoted(name),
                   " names nothing; use an axis index");
  }
  const auto found = std::find(names().begin(), names().end(), name);
  if (found == names().end()) return UnknownName("mesh axis", name, names());
  return static_cast<int>(found - names().begin());
}

std::string Mesh::AxisLabel(int axis) const {
  return names().empty() ? absl::StrCat(axis) : Printable(names()[axis]);
}

std::string Mesh::ToString() const {
  if (names().empty()) return absl::StrJoin(shape(), "x");
  std::string text;
  for (int axis = 0; axis < num_axes(); ++axis) {
    absl::StrAppend(&text, axis > 0 ? "," : "", AxisLabel(axis), "=",
                    size(axis));
  }
  return text;
}

bool Mesh::operator==(const Mesh& other) const {
  const auto fields = [](const Rep& rep) {
    return std::tie(rep.hash, rep.shape, rep.names, rep.process_ids);
  };
  return rep_ == other.rep_ || fields(*rep_) == fields(*other.rep_);
}

std::pair<std::string, std::string> Contrast(const Mesh& a, const Mesh& b) {
  constexpr int kShown = 8;
  const int shared = std::min(a.num_devices(), b.num_devices());
  int same = 0;
  while (same < shared && a.process_id(same) == b.process_id(same)) ++same;
  if (same == shared) return {a.ToString(), b.ToString()};
  const int first = same < kShown ? 0 : same;
  const auto text = [&](const Mesh& mesh) {
    const int end = std::min(first + kShown, mesh.num_devices());
    std::string ids = first > 0 ? "..., " : "";
    for (int rank = first; rank < end; ++rank)
      absl::StrAppend(&ids, rank > first ? ", " : "", mesh.process_id(rank));
    return absl::StrCat(mesh.ToString(), " (process ids ", ids,
                        end < mesh.num_devices() ? ", ...)" : ")");
  };
  return {text(a), text(b)};
}

}  // namespace shardwise
