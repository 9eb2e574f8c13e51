// ltblas_matmul: (A, B, [C], [bias], [alpha, beta]) -> (D, [pre-activation], workspace).

#include "handlers/attributes.h"
#include "handlers/buffers.h"
#include "handlers/guard.h"
#include "handlers/matmul_attributes.h"
#include "handlers/targets.h"
#include "plans/matmul_plan.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

MatmulBuffers ReadBuffers(const MatmulProblem& problem, BufferReader reader) {
  const ElementType in = problem.input_type, out = problem.output_type;
  const int64_t d_span = problem.d.Span(problem.batch);
  MatmulBuffers buffers;
  buffers.a = reader.Operand("A", in, problem.a.Span(problem.batch));
  buffers.b = reader.Operand("B", in, problem.b.Span(problem.batch));
  if (problem.has_addend) buffers.addend = reader.Operand("C", out, d_span);
  if (problem.has_bias) {
    buffers.bias = reader.Operand("bias", out, problem.bias().Span(problem.batch));
  }
  if (problem.scales_on_device) {
    buffers.alpha = reader.Operand("alpha", problem.scale_type(), 1);
    buffers.beta = reader.Operand("beta", problem.scale_type(), 1);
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

HostScale ReadScale(const XlaAttributes& attributes, std::string_view name, ElementType type) {
  const auto parts = attributes.Nested(name);
  return {{parts.Read<double>("real"), parts.Read<double>("imag")}, type};
}

ffi::Error Matmul(driver::CUstream stream, int32_t device, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Dictionary dictionary) {
  const XlaAttributes attributes(dictionary);
  const auto read_problem = [&] { return ReadMatmulProblem(attributes); };
  return Guard("ltblas_matmul", read_problem, [&](const MatmulProblem& problem) {
    MatmulBuffers buffers = ReadBuffers(problem, BufferReader(operands, results));
    const HostScale alpha = ReadScale(attributes, "alpha", problem.scale_type());
    const HostScale beta = ReadScale(attributes, "beta", problem.scale_type());
    if (!problem.scales_on_device) {
      buffers.alpha = alpha.data();
      buffers.beta = beta.data();
    }
    const ChosenAlgorithm chosen{attributes.Read<std::string_view>("algorithm"),
                                 attributes.Read<int64_t>("library_version")};
    LaunchMatmul(device, problem, chosen, buffers, stream);
  });
}

}  // namespace
}  // namespace ltblas

XLA_FFI_DEFINE_HANDLER_SYMBOL(ltblas_matmul, ltblas::Matmul,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<ltblas::driver::CUstream>>()
                                  .Ctx<xla::ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
