#pragma once

#include <cstdint>
#include <string_view>

#include "plans/matmul_problem.h"

namespace ltblas {

template <typename Attributes>
MatrixLayout ReadMatrixLayout(const Attributes& attributes, std::string_view name) {
  const auto fields = attributes.Nested(name);
  return {
      .rows = fields.template Read<int64_t>("rows"),
      .columns = fields.template Read<int64_t>("columns"),
      .leading = fields.template Read<int64_t>("leading"),
      .batch_stride = fields.template Read<int64_t>("batch_stride"),
  };
}

struct MatmulSizes {
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout d;
  int64_t batch;
  int64_t bias_stride;
};

// The readers of what `MatmulCall.attributes` writes, be it in a custom call or a Python dict.
template <typename Attributes>
MatmulSizes ReadMatmulSizes(const Attributes& attributes) {
  return {
      .a = ReadMatrixLayout(attributes, "a"),
      .b = ReadMatrixLayout(attributes, "b"),
      .d = ReadMatrixLayout(attributes, "d"),
      .batch = attributes.template Read<int64_t>("batch"),
      .bias_stride = attributes.template Read<int64_t>("bias_stride"),
  };
}

template <typename Attributes>
MatmulProblem ReadMatmulProblem(const Attributes& attributes, const MatmulSizes& sizes) {
  const auto flag = [&](std::string_view name) { return attributes.template Read<bool>(name); };
  const auto text = [&](std::string_view name) {
    return attributes.template Read<std::string_view>(name);
  };
  // Only FP8 calls have all the attributes.
  const auto text_or = [&](std::string_view name, std::string_view absent) {
    return attributes.Has(name) ? text(name) : absent;
  };
  return {
      .a = sizes.a,
      .b = sizes.b,
      .d = sizes.d,
      .transpose_a = flag("transpose_a"),
      .transpose_b = flag("transpose_b"),
      .batch = sizes.batch,
      .a_type = ParseElementType(text("input_type")),
      .b_type = ParseElementType(text_or("b_type", text("input_type"))),
      .output_type = ParseElementType(text("output_type")),
      .tf32 = flag("tf32"),
      .has_addend = flag("has_addend"),
      .has_bias = flag("has_bias"),
      .bias_stride = sizes.bias_stride,
      .activation = ParseActivation(text("activation")),
      .keeps_preactivation = flag("keeps_preactivation"),
      .scales_on_device = flag("scales_on_device"),
      .a_scaling = ParseScaling(text_or("a_scaling", "none")),
      .b_scaling = ParseScaling(text_or("b_scaling", "none")),
      .fast_sums = attributes.Has("fast_sums") && flag("fast_sums"),
  };
}

template <typename Attributes>
MatmulProblem ReadMatmulProblem(const Attributes& attributes) {
  return ReadMatmulProblem(attributes, ReadMatmulSizes(attributes));
}

}  // namespace ltblas
