#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler ltblas_matmul;
XLA_FFI_Handler ltblas_matmul_search;
}

namespace ltblas {

struct Target {
  const char* name;
  XLA_FFI_Handler* handler;
};

inline constexpr Target kTargets[] = {
    {"ltblas_matmul", ltblas_matmul},
    {"ltblas_matmul_search", ltblas_matmul_search},
};

}  // namespace ltblas
