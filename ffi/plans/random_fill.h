#pragma once

#include <cstddef>

#include "plans/element_type.h"
#include "vendor/driver_api.h"

namespace ltblas {

// Fills device memory with finite random numbers. Timings on zeros mislead, since such data draws
// less power and so runs at a higher clock.
void FillRandom(void* destination, size_t bytes, ElementType type, driver::CUstream stream);

}  // namespace ltblas
