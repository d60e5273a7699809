#include "shardwise/io/folder.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shardwise {

void Folder::Add(const std::string& label, absl::string_view text,
                 int64_t bytes) {
  std::vector<std::string> words(1);
  std::vector<std::string> numbers;
  for (const char c : text) {
    const bool is_digit = absl::ascii_isdigit(c);
    if (is_digit && numbers.size() < words.size()) numbers.emplace_back();
    if (!is_digit && numbers.size() == words.size()) words.emplace_back();
    (is_digit ? numbers : words).back() += c;
  }
  words.resize(numbers.size() + 1);
  const auto [place, added] =
      places_.try_emplace({label, words}, groups_.size());
  if (added) groups_.push_back({{.label = label}, words});
  Group& group = groups_[place->second];
  group.numbers.resize(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i)
    group.numbers[i].emplace(numbers[i].size(), numbers[i]);
  ++group.row.count;
  group.row.bytes += bytes;
}

Folded Folder::Largest(size_t most) const {
  std::vector<size_t> order(groups_.size());
  absl::c_iota(order, 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return groups_[i].row.bytes; });
  Folded folded;
  for (; order.size() > most; order.pop_back()) {
    folded.rest.count += groups_[order.back()].row.count;
    folded.rest.bytes += groups_[order.back()].row.bytes;
  }
  absl::c_sort(order);
  for (const size_t place : order) {
    const Group& group = groups_[place];
    std::string& text = folded.rows.emplace_back(group.row).text =
        group.words[0];
    for (size_t i = 0; i < group.numbers.size(); ++i)
      absl::StrAppend(&text, Span(group.numbers[i]), group.words[i + 1]);
  }
  return folded;
}

// "7", "{0..3,7}", or "*" for more than a few runs.
std::string Folder::Span(const Numbers& all) {
  if (all.size() == 1) return all.begin()->second;
  std::vector<std::string> runs;
  uint64_t next = 0;
  for (const auto& [length, text] : all) {
    uint64_t number = 0;
    if (absl::SimpleAtoi(text, &number) && !runs.empty() && number == next) {
      runs.back() = absl::StrCat(runs.back().substr(0, runs.back().find('.')),
                                 "..", text);
    } else {
      runs.push_back(text);
    }
    next = number + 1;
  }
  return runs.size() > 3 ? "*"
                         : absl::StrCat("{", absl::StrJoin(runs, ","), "}");
}

}  // namespace shardwise
