// Gathers texts that differ only in their numbers, as those of a model's layers
// do: "layers.0.up" and "layers.1.up" become "layers.{0..1}.up".
#ifndef SHARDWISE_IO_FOLDER_H_
#define SHARDWISE_IO_FOLDER_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace shardwise {

struct Folded {
  struct Row {
    std::string text;
    std::string label;
    int64_t count = 0;
    int64_t bytes = 0;
  };

  std::vector<Row> rows;
  Row rest;  // The sum of those that are left out.
};

class Folder {
 public:
  // Only texts with the same `label` are folded.
  void Add(const std::string& label, absl::string_view text, int64_t bytes);
  // The `most` that have the most bytes, in their order.
  Folded Largest(size_t most) const;

 private:
  // Each number comes with its length, so that they sort by value.
  using Numbers = std::set<std::pair<size_t, std::string>>;
  struct Group {
    Folded::Row row;
    std::vector<std::string> words;  // Those around the numbers.
    std::vector<Numbers> numbers;
  };

  static std::string Span(const Numbers& all);

  std::vector<Group> groups_;
  absl::flat_hash_map<std::pair<std::string, std::vector<std::string>>, size_t>
      places_;
};

}  // namespace shardwise

#endif  // SHARDWISE_IO_FOLDER_H_
