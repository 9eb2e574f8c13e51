#pragma once

#include <string>

#include "plans/quantize_problem.h"
#include "vendor/driver_api.h"

namespace ltblas {

// The whole text that NVRTC compiles.
std::string QuantizeSource(const QuantizeVariant& variant);

// Each enqueues its work on `stream`, with kernels that are loaded once for `device`.
void LaunchFindMaxima(int device, const QuantizeProblem& problem, const void* x,
                      const void* const (&weights)[2], void* const (&maxima)[2],
                      driver::CUstream stream);
void LaunchQuantize(int device, const QuantizeProblem& problem, const QuantizeBuffers& buffers,
                    driver::CUstream stream);

}  // namespace ltblas
