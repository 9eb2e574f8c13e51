#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "plans/element_type.h"
#include "plans/matrix_layout.h"

namespace ltblas {

enum class Activation { kNone, kRelu, kGelu };

Activation ParseActivation(std::string_view name);

// Which elements of an FP8 operand share a factor. A line is a row of op(A) or a column of op(B).
enum class Scaling { kNone, kMatrix, kLine, kVector128, kBlock128 };

Scaling ParseScaling(std::string_view name);

// The f32 factors of one operand.
struct FactorLayout {
  // For each matrix, with cuBLASLt's own padding.
  int64_t count;

  // Each matrix's factors start on a multiple of 16 bytes.
  int64_t batch_stride() const;
  int64_t Span(int64_t batch) const;
};

// D = activation(alpha * op(A) * op(B) + beta * C + bias). C and the pre-activation have D's
// layout; the bias has one element for each row of D.
struct MatmulProblem {
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout d;
  bool transpose_a;
  bool transpose_b;
  int64_t batch;
  ElementType a_type;
  ElementType b_type;
  ElementType output_type;
  bool tf32;
  bool has_addend;
  bool has_bias;
  int64_t bias_stride;
  Activation activation;
  bool keeps_preactivation;
  bool scales_on_device;
  Scaling a_scaling;
  Scaling b_scaling;
  // Whether FP8 sums stay in the tensor cores' short accumulator.
  bool fast_sums = false;

  // Throws unless the fields agree with each other.
  void Validate() const;
  std::string Describe() const;

  int64_t depth() const { return transpose_a ? a.rows : a.columns; }
  MatrixLayout bias() const { return {d.rows, 1, d.rows, bias_stride}; }
  ElementType scale_type() const { return TraitsOf(output_type).scale_type; }
  bool has_factors() const { return a_scaling != Scaling::kNone; }
  FactorLayout a_factors() const;
  FactorLayout b_factors() const;
  // These two take cuBLASLt's version and, as 90, the card's architecture.
  int64_t MatricesPerCall(int64_t version, int architecture) const;
  bool RisksMisaddressing(int64_t version) const;
  auto operator<=>(const MatmulProblem&) const = default;
};

// Addresses for one launch; null where the problem has no such operand.
struct MatmulBuffers {
  const void* a = nullptr;
  const void* b = nullptr;
  const void* a_factors = nullptr;
  const void* b_factors = nullptr;
  const void* addend = nullptr;
  const void* bias = nullptr;
  const void* alpha = nullptr;
  const void* beta = nullptr;
  void* d = nullptr;
  void* preactivation = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;

  // Those of one matrix of the batch.
  MatmulBuffers OfMatrix(const MatmulProblem& problem, int64_t index) const;
};

// In bytes, holding for every matrix of the batch.
struct MatmulAlignment {
  uint32_t a;
  uint32_t b;
  uint32_t c;
  uint32_t d;
  uint32_t bias;
  uint32_t preactivation;

  static MatmulAlignment Of(const MatmulProblem& problem, const MatmulBuffers& buffers);
  auto operator<=>(const MatmulAlignment&) const = default;
};

}  // namespace ltblas
