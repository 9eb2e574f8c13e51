#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "plans/element_type.h"
#include "plans/matrix_layout.h"

namespace ltblas {

// y = alpha * op(A) * x + beta * y. A vector is one row, so its leading dimension is its step.
struct GemvProblem {
  MatrixLayout a;
  MatrixLayout x;
  MatrixLayout y;
  bool transpose;
  int64_t batch;
  ElementType input_type;
  ElementType output_type;
  bool has_addend;
  bool scales_on_device;

  // Throws unless the fields agree with each other.
  void Validate() const;
  std::string Describe() const;

  ElementType scale_type() const { return TraitsOf(output_type).scale_type; }
  auto operator<=>(const GemvProblem&) const = default;
};

}  // namespace ltblas
