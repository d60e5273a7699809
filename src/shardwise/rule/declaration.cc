#include "shardwise/rule/declaration.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shardwise {
namespace {

std::string DimText(const Declaration& declaration, const Dim& dim) {
  if (dim.own)
    return absl::StrCat(declaration.factors[dim.label()].name, ":", dim.size);
  std::vector<std::string> parts;
  int64_t covered = 1;
  for (int id : dim.factors()) {
    const Factor& factor = declaration.factors[id];
    parts.push_back(absl::StrCat(factor.name, factor.whole ? "!" : ""));
    covered *= factor.size;
  }
  if (parts.empty() || (covered != 0 && covered != dim.size)) {
    parts.push_back(absl::StrCat(dim.size / covered));
  }
  if (parts.size() == 1) return parts[0];
  return absl::StrCat("(", absl::StrJoin(parts, " "), ")");
}

std::string TensorText(const Declaration& declaration, int id) {
  const TensorDecl& tensor = declaration.tensors[id];
  std::vector<std::string> dims;
  for (const Dim& dim : tensor.dims) {
    const bool parts = tensor.per_part >= 0 && dim.label() == tensor.per_part;
    dims.push_back(parts ? absl::StrCat(declaration.factors[dim.label()].name,
                                        ":", dim.size)
                         : DimText(declaration, dim));
  }
  return absl::StrCat(tensor.name, "[", absl::StrJoin(dims, " "), "]");
}

}  // namespace

bool IsHeavy(const Declaration& declaration) {
  return absl::c_any_of(declaration.stages, [&](const Stage& stage) {
    const auto spans_all = [&](int id) {
      return id != kAbsent && declaration.tensors[id].factors == stage.factors;
    };
    return !spans_all(stage.output) && absl::c_none_of(stage.inputs, spans_all);
  });
}

std::vector<bool> LiveTensors(const Declaration& declaration,
                              const std::vector<bool>& wanted) {
  std::vector<bool> live(declaration.tensors.size());
  for (size_t i = 0; i < declaration.outputs.size(); ++i) {
    if (wanted[i] && declaration.outputs[i] != kAbsent)
      live[declaration.outputs[i]] = true;
  }
  for (size_t s = declaration.stages.size(); s-- > 0;) {
    const Stage& stage = declaration.stages[s];
    for (const int id : stage.inputs) {
      if (id != kAbsent && live[stage.output]) live[id] = true;
    }
  }
  return live;
}

std::string ToString(const Declaration& declaration) {
  std::vector<std::string> lines;
  for (const Stage& stage : declaration.stages) {
    std::string line;
    for (int id : stage.inputs) {
      if (id != kAbsent) {
        absl::StrAppend(&line, TensorText(declaration, id), " ");
      }
    }
    absl::StrAppend(&line, "-> ", TensorText(declaration, stage.output));
    if (stage.reduced != 0) absl::StrAppend(&line, "  ", Name(stage.reduce));
    for (int f = 0; f < std::ssize(declaration.factors); ++f) {
      if (HasFactor(stage.reduced, f)) {
        absl::StrAppend(&line, " ", declaration.factors[f].name);
      }
    }
    if (!stage.terms.empty()) line += "  ";
    for (const TensorIds& term : stage.terms) {
      std::vector<std::string> names;
      for (int id : term) names.push_back(declaration.tensors[id].name);
      absl::StrAppend(&line, "{", absl::StrJoin(names, " "), "}");
    }
    lines.push_back(std::move(line));
  }
  return absl::StrJoin(lines, "\n");
}

}  // namespace shardwise
