// ltblas_inverse, on our kernels: A[batch, n, n] -> (inverse, info).
// ltblas_getri, on cuBLAS: A -> (inverse, info, factors, pivots, second info, pointers, workspace).
// A and its factors must be one buffer.

#include "handlers/attributes.h"
#include "handlers/binding.h"
#include "handlers/buffers.h"
#include "handlers/guard.h"
#include "handlers/targets.h"
#include "plans/getri_plan.h"
#include "plans/inverse_plan.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

constexpr ElementType kIndexType = ElementType::kI32;
constexpr int64_t kIndicesPerPointer = sizeof(void*) / sizeof(int32_t);

// Its sizes come from the operand, so that an exported program may have a symbolic batch.
InverseProblem ReadProblem(ffi::Dictionary dictionary, const BufferReader& reader) {
  const auto shape = reader.OperandShape(0, "A");
  Require(shape.size() == 3 && shape[1] == shape[2], "A must be a batch of square matrices");
  const auto type = XlaAttributes(dictionary).Read<std::string_view>("type");
  return {ParseElementType(type), shape[0], shape[1]};
}

InverseBuffers ReadBuffers(const InverseProblem& problem, BufferReader& reader) {
  return {
      .a = reader.Operand("A", problem.type, problem.elements()),
      .inverse = reader.Result("the inverse", problem.type, problem.elements()),
      .info = reader.Result("info", kIndexType, problem.batch),
  };
}

ffi::Error Inverse(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary dictionary) {
  BufferReader reader(operands, results);
  const auto read_problem = [&] { return ReadProblem(dictionary, reader); };
  return Guard("ltblas_inverse", read_problem, [&](const InverseProblem& problem) {
    const InverseBuffers buffers = ReadBuffers(problem, reader);
    reader.RequireAllRead();
    stage.Run(problem, [&](driver::CUstream stream) {
      LaunchInverse(stage.device(), problem, buffers, stream);
    });
  });
}

ffi::Error Getri(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary dictionary) {
  BufferReader reader(operands, results);
  const auto read_problem = [&] { return ReadProblem(dictionary, reader); };
  return Guard("ltblas_getri", read_problem, [&](const InverseProblem& problem) {
    const InverseBuffers buffers = ReadBuffers(problem, reader);
    Require(reader.Result("the factors", problem.type, problem.elements()) == buffers.a,
            "the factors must alias A");
    GetriScratch scratch;
    scratch.pivots = reader.Result("pivots", kIndexType, problem.batch * problem.order);
    scratch.second_info = reader.Result("the second info", kIndexType, problem.batch);
    scratch.pointers = Aligned(
        reader.Result("pointers", kIndexType, 2 * problem.batch * kIndicesPerPointer), "pointers");
    const Workspace workspace = reader.WorkspaceResult();
    reader.RequireAllRead();
    stage.Run(problem, [&, device = stage.device()](driver::CUstream stream) {
      LaunchGetri(device, {device, stream, workspace.data, workspace.bytes, false}, problem,
                  buffers, scratch, stream);
    });
  });
}

}  // namespace
}  // namespace ltblas

LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_inverse, ltblas::Inverse);
LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_getri, ltblas::Getri);
