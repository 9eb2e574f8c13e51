// ltblas_geam: (A, [B], [alpha, beta]) -> (C[batch, columns, rows], workspace).

#include "handlers/attributes.h"
#include "handlers/binding.h"
#include "handlers/buffers.h"
#include "handlers/guard.h"
#include "handlers/scales.h"
#include "handlers/targets.h"
#include "plans/geam_plan.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

// Its sizes come from the result, so that an exported program may have symbolic ones.
GeamProblem ReadProblem(const XlaAttributes& attributes, const BufferReader& reader) {
  const auto shape = reader.ResultShape(0, "C");
  Require(shape.size() == 3, "C must have three axes");
  return {
      .batch = shape[0],
      .rows = shape[2],
      .columns = shape[1],
      .type = ParseElementType(attributes.Read<std::string_view>("type")),
      .transpose_a = attributes.Read<bool>("transpose_a"),
      .has_b = attributes.Read<bool>("has_b"),
      .transpose_b = attributes.Read<bool>("transpose_b"),
      .scales_on_device = attributes.Read<bool>("scales_on_device"),
      .scales_each_matrix = attributes.Read<bool>("scales_each_matrix"),
  };
}

ffi::Error Geam(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Dictionary dictionary) {
  const XlaAttributes attributes(dictionary);
  BufferReader reader(operands, results);
  const auto read_problem = [&] { return ReadProblem(attributes, reader); };
  return Guard("ltblas_geam", read_problem, [&](const GeamProblem& problem) {
    GeamBuffers buffers;
    buffers.a = reader.Operand("A", problem.type, problem.elements());
    if (problem.has_b) buffers.b = reader.Operand("B", problem.type, problem.elements());
    const ConstantScales constants(attributes, problem.type);
    if (problem.scales_on_device) {
      buffers.alpha = reader.Operand("alpha", problem.type, problem.scales());
      buffers.beta = reader.Operand("beta", problem.type, problem.scales());
    } else {
      constants.PointAt(buffers);
    }
    buffers.c = reader.Result("C", problem.type, problem.elements());
    const Workspace workspace = reader.WorkspaceResult();
    reader.RequireAllRead();
    stage.Run(problem, [&](driver::CUstream stream) {
      LaunchGeam(
          {stage.device(), stream, workspace.data, workspace.bytes, problem.scales_on_device},
          problem, buffers);
    });
  });
}

}  // namespace
}  // namespace ltblas

LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_geam, ltblas::Geam);
