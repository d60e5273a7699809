#include "shardwise/graph/segments.h"

#include <fnmatch.h>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

// "gpt2" and "gpt2.h.3" of "gpt2.h.3.mlp.up".
std::vector<absl::string_view> NumberedModules(absl::string_view name) {
  std::vector<absl::string_view> modules;
  for (size_t end = 1; end < name.size(); ++end) {
    if (name[end] == '.' && absl::ascii_isdigit(name[end - 1]))
      modules.push_back(name.substr(0, end));
  }
  return modules;
}

// The outermost module of `name`, or the name itself, that `glob` matches.
std::string ModuleOf(const std::string& name, const std::string& glob) {
  for (size_t end = 0; end != std::string::npos;) {
    end = name.find('.', end + 1);
    std::string module = name.substr(0, end);
    if (fnmatch(glob.c_str(), module.c_str(), 0) == 0) return module;
  }
  return "";
}

// After each forward node: the bytes made so far that later ones read.
std::vector<double> BytesAcross(const Flow& flow, size_t count) {
  std::vector<double> changes(count);
  std::vector<bool> is_read(flow.tensors.size());
  const auto bytes = [&](int id) {
    return static_cast<double>(flow.TypeOf(id).LocalBytes(0));
  };
  std::vector<bool> is_made(flow.tensors.size(), true);
  for (const int id : flow.inputs) is_made[id] = false;
  for (size_t n = count; n-- > 0;) {
    for (const int id : flow.nodes[n].outputs)
      changes[n] += id != kAbsent && is_read[id] ? bytes(id) : 0;
    for (const int id : flow.nodes[n].inputs) {
      if (id == kAbsent || !is_made[id] || is_read[id]) continue;
      is_read[id] = true;
      changes[n] -= bytes(id);
    }
  }
  absl::c_partial_sum(changes, changes.begin());
  return changes;
}

absl::StatusOr<std::vector<int>> ByModules(
    const Flow& flow, const std::vector<std::string>& globs) {
  const size_t count = flow.nodes.size();
  std::vector<int> segments(count, kAbsent);
  absl::flat_hash_map<std::string, int> numbers;
  for (const std::string& glob : globs) {
    bool matches = false;
    for (size_t n = 0; n < count; ++n) {
      const std::string module = ModuleOf(flow.nodes[n].name, glob);
      matches |= !module.empty();
      if (module.empty() || segments[n] != kAbsent) continue;
      // Nodes that match by their own names, in a row, count as one module.
      const bool goes_on = module == flow.nodes[n].name && n > 0 &&
                           absl::c_any_of(globs, [&](const std::string& any) {
                             return ModuleOf(flow.nodes[n - 1].name, any) ==
                                    flow.nodes[n - 1].name;
                           });
      segments[n] =
          goes_on ? kAbsent - 1
                  : numbers.try_emplace(module, numbers.size()).first->second;
    }
    if (!matches) {
      return Invalid("recompute: the pattern ", Quoted(glob),
                     " matches no module; nodes have names such as ",
                     Quoted(count > 0 ? flow.nodes[count / 2].name : ""));
    }
  }
  for (size_t n = 1; n < count; ++n) {
    if (segments[n] < kAbsent) segments[n] = segments[n - 1];
  }
  return segments;
}

}  // namespace

// Layers are the innermost modules that hold products and have numbered
// siblings, and each is a segment. The rest is cut
// where less passes than after the products before and after.
std::vector<int> Layers(const Flow& flow, bool finely) {
  const size_t count = flow.nodes.size();
  const auto is_heavy = [&](size_t n) {
    const int call = flow.nodes[n].call;
    return call != kAbsent && IsHeavy(flow.calls[call].space->declaration());
  };
  const auto stem = [](absl::string_view module) {
    return module.substr(0, module.find_last_not_of("0123456789") + 1);
  };
  absl::flat_hash_map<absl::string_view, int> products;
  absl::flat_hash_map<absl::string_view, int> siblings;
  for (size_t n = 0; n < count; ++n) {
    for (const absl::string_view module : NumberedModules(flow.nodes[n].name)) {
      if (is_heavy(n) && ++products[module] == 2) ++siblings[stem(module)];
    }
  }
  std::vector<absl::string_view> layers(count);
  for (size_t n = 0; n < count; ++n) {
    for (const absl::string_view module : NumberedModules(flow.nodes[n].name)) {
      if (!finely && products[module] > 1 && siblings[stem(module)] > 1)
        layers[n] = module;
    }
  }
  const auto layer = [&](size_t n) { return layers[n]; };
  const std::vector<double> across = BytesAcross(flow, count);
  // What comes after the last node that follows from a product, such as an
  // update's constants, is no layer.
  size_t last = 0;
  std::vector<bool> follows(flow.tensors.size());
  for (size_t n = 0; n < count; ++n) {
    const auto is_marked = [&](int id) { return id != kAbsent && follows[id]; };
    if (!is_heavy(n) && absl::c_none_of(flow.nodes[n].inputs, is_marked))
      continue;
    last = n;
    for (const int id : flow.nodes[n].outputs) {
      if (id != kAbsent) follows[id] = true;
    }
  }
  std::vector<size_t> narrows;
  for (size_t n = 0; n < last; ++n) {
    if (is_heavy(n)) narrows.push_back(n);
    if (!narrows.empty() && across[n] <= across[narrows.back()])
      narrows.back() = n;
  }
  std::vector<bool> ends(count);
  for (size_t i = 0; i < narrows.size(); ++i) {
    ends[narrows[i]] =
        finely ||
        absl::c_all_of(
            std::array{narrows[i - (i > 0)],
                       narrows[i + (i + 1 < narrows.size())]},
            [&](size_t other) { return across[narrows[i]] <= across[other]; });
  }
  std::vector<int> segments(std::min<size_t>(count, 1));
  absl::string_view current = count > 0 ? layer(0) : "";
  // A node without a layer belongs to the one that goes on after it.
  std::vector<absl::string_view> next(count + 1);
  for (size_t n = count; n-- > 0;)
    next[n] = layer(n).empty() ? next[n + 1] : layer(n);
  for (size_t n = 1; n < count; ++n) {
    const absl::string_view own = next[n] == current ? current : layer(n);
    const bool is_cut = own != current || (own.empty() && ends[n - 1]);
    segments.push_back(segments.back() + (is_cut ? 1 : 0));
    current = own;
  }
  return segments;
}

absl::Status MarkSegments(Flow& flow, const Recomputation& recomputation) {
  std::vector<int> segments;
  if (!recomputation.modules.empty()) {
    SW_ASSIGN_OR_RETURN(segments, ByModules(flow, recomputation.modules));
  } else if (recomputation.where_it_pays) {
    segments = Layers(flow);
  }
  for (size_t n = 0; n < segments.size(); ++n)
    flow.nodes[n].segment = segments[n];
  return absl::OkStatus();
}

Segments::Segments(const Flow& flow, bool is_forced)
    : states(absl::c_find_if(flow.nodes, std::mem_fn(&FlowNode::is_backward)) -
                 flow.nodes.begin(),
             Only(kOnce)),
      remakers(flow.tensors.size(), kAbsent) {
  const size_t count = states.size();
  // By tensor: the segment of its forward readers, if they have but one.
  std::vector<std::optional<int>> readers(flow.tensors.size());
  std::vector<bool> is_wanted(flow.tensors.size());
  absl::flat_hash_map<int, bool> is_needed;  // By segment.
  for (const int id : flow.outputs) readers[id] = kAbsent;
  for (size_t n = flow.nodes.size(); n-- > 0;) {
    const FlowNode& node = flow.nodes[n];
    const int segment = node.segment;
    bool runs_late = n >= count;
    for (const int id : node.outputs) {
      if (id == kAbsent || segment == kAbsent ||
          !(is_wanted[id] || is_forced) ||
          readers[id].value_or(segment) != segment)
        continue;
      remakers[id] = static_cast<int>(n);
      states[n] |= Only(kAgain);
      is_needed[segment] |= is_wanted[id];
      runs_late |= is_wanted[id];
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!flow.Reads(node, i)) continue;
      const int id = node.inputs[i];
      if (runs_late) is_wanted[id] = true;
      if (n < count)
        readers[id] =
            readers[id].value_or(segment) == segment ? segment : kAbsent;
    }
  }
  for (size_t n = 0; is_forced && n < count; ++n) {
    const FlowNode& node = flow.nodes[n];
    const bool runs = is_needed[node.segment] &&
                      (node.call != kAbsent || states[n] != Only(kOnce));
    states[n] = Only(runs ? kAgain : kOnce);
    for (const int id : node.outputs) {
      if (id != kAbsent && !runs) remakers[id] = kAbsent;
    }
  }
}

}  // namespace shardwise
