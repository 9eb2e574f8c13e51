// ltblas_find_maxima: (x, *weights) -> (*maxima).
// ltblas_quantize: (x, *weights, *maxima) -> (values and scale for each layout).
// There are weights, and maxima, for each layout that has them.

#include "handlers/attributes.h"
#include "handlers/binding.h"
#include "handlers/buffers.h"
#include "handlers/guard.h"
#include "handlers/quantize_attributes.h"
#include "handlers/targets.h"
#include "plans/quantize_plan.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

constexpr ElementType kScaleType = ElementType::kF32;

void ReadWeights(const QuantizeProblem& problem, BufferReader& reader, const void* (&weights)[2]) {
  for (int i = 0; i < problem.variant.layout_count(); ++i) {
    if (const QuantizeLayout& layout = problem.variant.layout(i); layout.weighted) {
      weights[i] = reader.Operand("weights", kScaleType, problem.Weights(layout));
    }
  }
}

ffi::Error FindMaxima(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary dictionary) {
  const auto read_problem = [&] { return ReadQuantizeProblem(XlaAttributes(dictionary)); };
  return Guard("ltblas_find_maxima", read_problem, [&](const QuantizeProblem& problem) {
    BufferReader reader(operands, results);
    const void* x = reader.Operand("x", problem.variant.input_type, problem.elements());
    const void* weights[2] = {};
    ReadWeights(problem, reader, weights);
    void* maxima[2] = {};
    for (int i = 0; i < problem.variant.layout_count(); ++i) {
      if (const QuantizeLayout& layout = problem.variant.layout(i); layout.has_maxima) {
        maxima[i] = reader.Result("maxima", kScaleType, problem.Scales(layout));
      }
    }
    reader.RequireAllRead();
    stage.Run(problem.variant, [&](driver::CUstream stream) {
      LaunchFindMaxima(stage.device(), problem, x, weights, maxima, stream);
    });
  });
}

ffi::Error Quantize(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary dictionary) {
  const auto read_problem = [&] { return ReadQuantizeProblem(XlaAttributes(dictionary)); };
  return Guard("ltblas_quantize", read_problem, [&](const QuantizeProblem& problem) {
    BufferReader reader(operands, results);
    QuantizeBuffers buffers;
    buffers.x = reader.Operand("x", problem.variant.input_type, problem.elements());
    ReadWeights(problem, reader, buffers.weights);
    for (int i = 0; i < problem.variant.layout_count(); ++i) {
      const QuantizeLayout& layout = problem.variant.layout(i);
      const int64_t scales = problem.Scales(layout);
      if (layout.has_maxima) buffers.maxima[i] = reader.Operand("maxima", kScaleType, scales);
      buffers.values[i] = reader.Result("values", problem.variant.output_type, problem.elements());
      buffers.scales[i] = reader.Result("scale", kScaleType, scales);
    }
    reader.RequireAllRead();
    stage.Run(problem.variant, [&](driver::CUstream stream) {
      LaunchQuantize(stage.device(), problem, buffers, stream);
    });
  });
}

}  // namespace
}  // namespace ltblas

LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_find_maxima, ltblas::FindMaxima);
LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_quantize, ltblas::Quantize);
