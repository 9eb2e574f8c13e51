// ltblas_gemv: (A, x, [y], [alpha, beta]) -> (y, workspace). The two y's must be one buffer.

#include "handlers/attributes.h"
#include "handlers/binding.h"
#include "handlers/buffers.h"
#include "handlers/guard.h"
#include "handlers/matmul_attributes.h"
#include "handlers/scales.h"
#include "handlers/targets.h"
#include "plans/gemv_plan.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

GemvProblem ReadProblem(const XlaAttributes& attributes) {
  return {
      .a = ReadMatrixLayout(attributes, "a"),
      .x = ReadMatrixLayout(attributes, "x"),
      .y = ReadMatrixLayout(attributes, "y"),
      .transpose = attributes.Read<bool>("transpose"),
      .batch = attributes.Read<int64_t>("batch"),
      .input_type = ParseElementType(attributes.Read<std::string_view>("input_type")),
      .output_type = ParseElementType(attributes.Read<std::string_view>("output_type")),
      .has_addend = attributes.Read<bool>("has_addend"),
      .scales_on_device = attributes.Read<bool>("scales_on_device"),
  };
}

ffi::Error Gemv(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Dictionary dictionary) {
  const XlaAttributes attributes(dictionary);
  const auto read_problem = [&] { return ReadProblem(attributes); };
  return Guard("ltblas_gemv", read_problem, [&](const GemvProblem& problem) {
    BufferReader reader(operands, results);
    const int64_t y_span = problem.y.Span(problem.batch);
    GemvBuffers buffers;
    buffers.a = reader.Operand("A", problem.input_type, problem.a.Span(problem.batch));
    buffers.x = reader.Operand("x", problem.input_type, problem.x.Span(problem.batch));
    buffers.y = reader.Result("y", problem.output_type, y_span);
    if (problem.has_addend) {
      Require(reader.Operand("y", problem.output_type, y_span) == buffers.y,
              "the result must alias y");
    }
    const ConstantScales constants(attributes, problem.scale_type());
    if (problem.scales_on_device) {
      buffers.alpha = reader.Operand("alpha", problem.scale_type(), 1);
      buffers.beta = reader.Operand("beta", problem.scale_type(), 1);
    } else {
      constants.PointAt(buffers);
    }
    const Workspace workspace = reader.WorkspaceResult();
    reader.RequireAllRead();
    stage.Run(problem, [&](driver::CUstream stream) {
      LaunchGemv(
          {stage.device(), stream, workspace.data, workspace.bytes, problem.scales_on_device},
          problem, buffers);
    });
  });
}

}  // namespace
}  // namespace ltblas

LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_gemv, ltblas::Gemv);
