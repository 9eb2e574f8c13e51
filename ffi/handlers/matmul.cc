// ltblas_matmul: (A, B, [C], [bias], [alpha, beta], [A's factors, B's factors])
//     -> (D, [pre-activation], workspace).

#include "handlers/attributes.h"
#include "handlers/binding.h"
#include "handlers/buffers.h"
#include "handlers/guard.h"
#include "handlers/matmul_attributes.h"
#include "handlers/scales.h"
#include "handlers/targets.h"
#include "plans/matmul_plan.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

// A program that was exported with symbolic shapes has its sizes only in its buffers.
MatmulSizes ReadSizes(const XlaAttributes& attributes, const BufferReader& reader) {
  if (!attributes.Has("batch_axes")) return ReadMatmulSizes(attributes);
  const XlaAttributes axes = attributes.Nested("batch_axes");
  const auto d_shape = reader.ResultShape(0, "D");
  const auto d_axis = axes.Read<int64_t>("d");
  const MatrixLayout d = MatrixLayout::OfArray(d_shape, d_axis);
  return {
      .a = MatrixLayout::OfArray(reader.OperandShape(0, "A"), axes.Read<int64_t>("a")),
      .b = MatrixLayout::OfArray(reader.OperandShape(1, "B"), axes.Read<int64_t>("b")),
      .d = d,
      .batch = d_axis < 0 ? 1 : d_shape[d_axis],
      .bias_stride = axes.Read<int64_t>("bias") < 0 ? 0 : d.rows,
  };
}

MatmulBuffers ReadBuffers(const MatmulProblem& problem, BufferReader reader) {
  const ElementType out = problem.output_type;
  const int64_t d_span = problem.d.Span(problem.batch);
  MatmulBuffers buffers;
  buffers.a = reader.Operand("A", problem.a_type, problem.a.Span(problem.batch));
  buffers.b = reader.Operand("B", problem.b_type, problem.b.Span(problem.batch));
  if (problem.has_addend) buffers.addend = reader.Operand("C", out, d_span);
  if (problem.has_bias) {
    buffers.bias = reader.Operand("bias", out, problem.bias().Span(problem.batch));
  }
  if (problem.scales_on_device) {
    buffers.alpha = reader.Operand("alpha", problem.scale_type(), 1);
    buffers.beta = reader.Operand("beta", problem.scale_type(), 1);
  }
  if (problem.has_factors()) {
    const auto read = [&](std::string_view name, FactorLayout layout) {
      return Aligned(reader.Operand(name, ElementType::kF32, layout.Span(problem.batch)), name);
    };
    buffers.a_factors = read("A's scale", problem.a_factors());
    buffers.b_factors = read("B's scale", problem.b_factors());
  }
  buffers.d = reader.Result("D", out, d_span);
  if (problem.keeps_preactivation) {
    buffers.preactivation = reader.Result("pre-activation", out, d_span);
  }
  const Workspace workspace = reader.WorkspaceResult();
  buffers.workspace = workspace.data;
  buffers.workspace_bytes = workspace.bytes;
  reader.RequireAllRead();
  return buffers;
}

ffi::Error Matmul(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary dictionary) {
  const XlaAttributes attributes(dictionary);
  const BufferReader reader(operands, results);
  const auto read_problem = [&] {
    return ReadMatmulProblem(attributes, ReadSizes(attributes, reader));
  };
  return Guard("ltblas_matmul", read_problem, [&](const MatmulProblem& problem) {
    MatmulBuffers buffers = ReadBuffers(problem, reader);
    const ConstantScales constants(attributes, problem.scale_type());
    if (!problem.scales_on_device) constants.PointAt(buffers);
    const ChosenAlgorithm chosen{attributes.Read<std::string_view>("algorithm"),
                                 attributes.Read<int64_t>("library_version")};
    const MatmulPlanKey key = MatmulPlanKey::Of(problem, chosen, buffers);
    stage.Run(key,
              [&](driver::CUstream stream) { LaunchMatmul(stage.device(), key, buffers, stream); });
  });
}

}  // namespace
}  // namespace ltblas

LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_matmul, ltblas::Matmul);
