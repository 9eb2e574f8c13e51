#pragma once

#include <cstdint>

#include "handlers/stage.h"
#include "vendor/driver.h"
#include "xla/ffi/api/ffi.h"

namespace ltblas {

template <auto kFunction, bool kExecutes>
xla::ffi::Error AtStage(driver::CUstream stream, int32_t device, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, xla::ffi::Dictionary dictionary) {
  return kFunction(Stage(device, stream, kExecutes), operands, results, dictionary);
}

}  // namespace ltblas

#define LTBLAS_DEFINE_STAGE(symbol, function, stage)                                    \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                        \
      symbol, (ltblas::AtStage<function, stage == xla::ffi::ExecutionStage::kExecute>), \
      xla::ffi::Ffi::Bind<stage>()                                                      \
          .Ctx<xla::ffi::PlatformStream<ltblas::driver::CUstream>>()                    \
          .Ctx<xla::ffi::DeviceOrdinal>()                                               \
          .RemainingArgs()                                                              \
          .RemainingRets()                                                              \
          .Attrs(),                                                                     \
      {xla::ffi::Traits::kCmdBufferCompatible})

// Defines `symbol` and `symbol_initialize`: the stages of a handler that XLA may capture in a CUDA
// graph. `function` takes a Stage, the operands, the results and the attributes.
#define LTBLAS_DEFINE_GRAPH_HANDLER(symbol, function)                                        \
  LTBLAS_DEFINE_STAGE(symbol##_initialize, function, xla::ffi::ExecutionStage::kInitialize); \
  LTBLAS_DEFINE_STAGE(symbol, function, xla::ffi::ExecutionStage::kExecute)
