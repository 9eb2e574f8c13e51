#pragma once

#include <cstdint>
#include <string_view>

#include "plans/quantize_problem.h"

namespace ltblas {

// `attributes` are a custom call's, or the same from Python.
template <typename Attributes>
QuantizeProblem ReadQuantizeProblem(const Attributes& attributes) {
  const auto layout = [&](std::string_view name) {
    const auto fields = attributes.Nested(name);
    return QuantizeLayout{
        .rows = fields.template Read<int64_t>("rows"),
        .columns = fields.template Read<int64_t>("columns"),
        .transposed = fields.template Read<bool>("transposed"),
        .scale_transposed = fields.template Read<bool>("scale_transposed"),
        .has_maxima = fields.template Read<bool>("has_maxima"),
        .weighted = fields.Has("weighted") && fields.template Read<bool>("weighted"),
    };
  };
  const auto type = [&](std::string_view name) {
    return ParseElementType(attributes.template Read<std::string_view>(name));
  };
  const auto second = attributes.Has("second") ? std::optional(layout("second")) : std::nullopt;
  return {
      .variant = {type("input_type"), type("output_type"), layout("first"), second},
      .batch = attributes.template Read<int64_t>("batch"),
      .rows = attributes.template Read<int64_t>("rows"),
      .columns = attributes.template Read<int64_t>("columns"),
  };
}

}  // namespace ltblas
