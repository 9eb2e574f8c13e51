// ltblas_sparse_compress: weights -> (compressed, workspace).
// ltblas_sparse_matmul: (x, compressed, [scale], [bias]) -> (y, workspace).
// ltblas_sparse_search: () -> report.

#include "handlers/attributes.h"
#include "handlers/binding.h"
#include "handlers/buffers.h"
#include "handlers/guard.h"
#include "handlers/search.h"
#include "handlers/sparse_attributes.h"
#include "handlers/targets.h"
#include "plans/sparse_plan.h"
#include "plans/sparse_search.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

ffi::Error Compress(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary dictionary) {
  const auto read_weight = [&] { return ReadSparseWeight(XlaAttributes(dictionary)); };
  return Guard("ltblas_sparse_compress", read_weight, [&](const SparseWeight& weight) {
    BufferReader reader(operands, results);
    const int64_t elements = MultiplyAdd(weight.batch, weight.dense_elements(), 0);
    const void* dense = Aligned(reader.Operand("the weight", weight.type, elements), "the weight");
    const std::span<std::byte> compressed = reader.BytesResult("compressed");
    const Workspace workspace = reader.WorkspaceResult();
    reader.RequireAllRead();
    stage.Run(weight, [&](driver::CUstream stream) {
      LaunchCompress(stage.device(), weight, dense, Aligned(compressed.data(), "compressed"),
                     workspace.data, {compressed.size() / weight.batch, workspace.bytes}, stream);
    });
  });
}

ffi::Error Matmul(const Stage& stage, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary dictionary) {
  const XlaAttributes attributes(dictionary);
  const auto read_problem = [&] { return ReadSparseProblem(attributes); };
  return Guard("ltblas_sparse_matmul", read_problem, [&](const SparseProblem& problem) {
    BufferReader reader(operands, results);
    const SparseWeight& weight = problem.weight;
    const auto in_batch = [&](int64_t each) { return MultiplyAdd(weight.batch, each, 0); };
    const auto operand = [&](std::string_view name, ElementType type, int64_t each) {
      return Aligned(reader.Operand(name, type, in_batch(each)), name);
    };
    SparseBuffers buffers;
    buffers.x = operand("x", weight.type, problem.x_elements());
    const std::span<std::byte> compressed = reader.BytesOperand("compressed");
    buffers.compressed = Aligned(compressed.data(), "compressed");
    if (problem.has_scale) buffers.scale = operand("scale", ElementType::kF32, weight.columns);
    if (problem.has_bias) buffers.bias = operand("bias", problem.output_type, weight.columns);
    buffers.y =
        Aligned(reader.Result("y", problem.output_type, in_batch(problem.y_elements())), "y");
    const Workspace workspace = reader.WorkspaceResult();
    buffers.workspace = workspace.data;
    reader.RequireAllRead();
    const std::optional<int> configuration = ReadSparseConfiguration(attributes);
    stage.Run(std::pair(problem, configuration), [&](driver::CUstream stream) {
      LaunchSparseMatmul(stage.device(), problem, configuration, buffers,
                         {compressed.size() / weight.batch, workspace.bytes}, stream);
    });
  });
}

ffi::Error Search(driver::CUstream stream, int32_t device, ffi::ScratchAllocator scratch,
                  Report report, ffi::Dictionary dictionary) {
  const XlaAttributes attributes(dictionary);
  const auto read_problem = [&] { return ReadSparseProblem(attributes); };
  return Guard("ltblas_sparse_search", read_problem, [&](const SparseProblem& problem) {
    const double race_seconds = attributes.Read<double>("race_seconds");
    WriteReport(SearchSparse(device, problem, race_seconds, AllocatingFrom(scratch), stream),
                report, stream);
  });
}

}  // namespace
}  // namespace ltblas

LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_sparse_compress, ltblas::Compress);
LTBLAS_DEFINE_GRAPH_HANDLER(ltblas_sparse_matmul, ltblas::Matmul);
LTBLAS_DEFINE_SEARCH_HANDLER(ltblas_sparse_search, ltblas::Search);
