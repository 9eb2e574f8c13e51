#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "plans/element_type.h"

namespace ltblas {

// C = alpha * op(A) + beta * op(B), on dense batches of column-major matrices.
struct GeamProblem {
  int64_t batch;
  // Of C.
  int64_t rows;
  int64_t columns;
  ElementType type;
  bool transpose_a;
  bool has_b;
  bool transpose_b;
  bool scales_on_device;
  bool scales_each_matrix;

  // Throws unless the fields agree with each other.
  void Validate() const;
  std::string Describe() const;

  int64_t elements() const;
  int64_t scales() const { return scales_each_matrix ? batch : 1; }
  auto operator<=>(const GeamProblem&) const = default;
};

}  // namespace ltblas
