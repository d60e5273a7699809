// The libFuzzer program. SHARDWISE_FUZZ_TARGET names its target.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "shardwise/io/document.h"
#include "shardwise/verify/random.h"
#include "tests/fuzz/targets.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace shardwise {
namespace {

const FuzzTarget& Target() {
  static const FuzzTarget& chosen = *[] {
    const char* name = std::getenv("SHARDWISE_FUZZ_TARGET");
    for (const FuzzTarget& target : FuzzTargets()) {
      if (name != nullptr && target.name == name) return &target;
    }
    std::fputs("SHARDWISE_FUZZ_TARGET names no target\n", stderr);
    std::exit(2);
  }();
  return chosen;
}

constexpr absl::string_view kEdges[] = {"-1",
                                        "-2",
                                        "16",
                                        "17",
                                        "64",
                                        "65",
                                        "1024",
                                        "1048576",
                                        "2147483647",
                                        "2147483648",
                                        "-2147483649",
                                        "3037000500",
                                        "4294967296",
                                        "1e308",
                                        "1e-320",
                                        "0.5",
                                        "1152921504606846976",
                                        "2305843009213693951",
                                        "4611686018427387904",
                                        "9223372036854775807",
                                        "-9223372036854775808",
                                        "18446744073709551615"};

// The numbers, names and bracketed parts of `text`.
std::vector<absl::string_view> PartsOf(absl::string_view text) {
  std::vector<absl::string_view> parts;
  std::vector<size_t> open;
  for (size_t i = 0; i < text.size(); ++i) {
    if (absl::StrContains("([{", text[i])) open.push_back(i);
    if (absl::StrContains(")]}", text[i]) && !open.empty()) {
      parts.push_back(text.substr(open.back(), i + 1 - open.back()));
      open.pop_back();
    }
    size_t end = i;
    while (end < text.size() &&
           (absl::ascii_isalnum(text[end]) || text[end] == '_')) {
      ++end;
    }
    if (end == i) continue;
    parts.push_back(text.substr(i, end - i));
    i = end - 1;
  }
  return parts;
}

// Changes one part and keeps the syntax, which changing bytes rarely does.
void MutatePart(std::string& text, Random& random) {
  const std::vector<absl::string_view> parts = PartsOf(text);
  if (parts.empty()) return;
  const auto draw = [&] { return parts[random.Below(std::ssize(parts))]; };
  absl::string_view part = draw();
  // Keys are most of the parts, and the least rewarding.
  for (int i = 0; i < 3 && absl::ascii_isalpha(part[0]); ++i) part = draw();
  std::string other(draw());
  if (random.Chance(0.15)) {
    other = absl::StrCat(part, random.Chance(0.8) ? "," : " ", part);
  } else if (absl::ascii_isdigit(part[0])) {
    other = random.Chance(0.6)
                ? absl::StrCat(random.Below(9))
                : std::string(kEdges[random.Below(std::ssize(kEdges))]);
  } else {
    for (int i = 0; i < 8 && (other[0] >= 'A') != (part[0] >= 'A'); ++i) {
      other = std::string(draw());
    }
  }
  // Operands must agree on their sizes, so a number often changes everywhere.
  const bool everywhere = absl::ascii_isdigit(part[0]) && random.Chance(0.4);
  std::string mutated;
  size_t copied = 0;
  for (const absl::string_view each : parts) {
    if (each != part || (!everywhere && each.data() != part.data())) continue;
    const size_t at = each.data() - text.data();
    absl::StrAppend(&mutated, text.substr(copied, at - copied), other);
    copied = at + each.size();
  }
  text = mutated + text.substr(copied);
}

// Empty unless `bytes` are a document.
std::string Convert(absl::string_view bytes, Format format) {
  const absl::StatusOr<Document> document = ParseDocument(bytes);
  return document.ok() ? document->Serialize(format).value_or("") : "";
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size,
                                          size_t max_size, unsigned seed) {
  Random random(seed);
  if (random.Chance(0.5)) return LLVMFuzzerMutate(data, size, max_size);
  std::string text(data, data + size);
  const bool binary = absl::StartsWith(text, "\x08");
  if (binary) text = Convert(text, Format::kJsonLines);
  MutatePart(text, random);
  if (binary) text = Convert(text, Format::kBinary);
  if (text.empty() || text.size() > max_size) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  std::copy(text.begin(), text.end(), data);
  return text.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Target().run({reinterpret_cast<const char*>(data), size});
  return 0;
}

}  // namespace shardwise
