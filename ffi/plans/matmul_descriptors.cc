#include "plans/matmul_descriptors.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/arithmetic.h"

namespace ltblas {
namespace {

using namespace cublaslt;

constexpr int kMaxSuggestions = 16;

// No capability tells what an epilogue needs; this is the widest access that kernels make.
constexpr uint32_t kVectorBytes = 16;

template <typename Value>
void Set(const OwnedLayout& layout, cublasLtMatrixLayoutAttribute_t name, Value value) {
  Call(Get().cublasLtMatrixLayoutSetAttribute, layout.get(), name, &value, sizeof value);
}

template <typename Value>
void Set(const OwnedOperation& operation, cublasLtMatmulDescAttributes_t name, Value value) {
  Call(Get().cublasLtMatmulDescSetAttribute, operation.get(), name, &value, sizeof value);
}

template <typename Value>
void Set(const OwnedPreference& wishes, cublasLtMatmulPreferenceAttributes_t name, Value value) {
  Call(Get().cublasLtMatmulPreferenceSetAttribute, wishes.get(), name, &value, sizeof value);
}

uint32_t Capability(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoCapAttributes_t name) {
  uint32_t value = 0;
  size_t written = 0;
  Call(Get().cublasLtMatmulAlgoCapGetAttribute, &algorithm, name, &value, sizeof value, &written);
  return value;
}

OwnedLayout MakeLayout(const MatrixLayout& matrix, ElementType type, int64_t batch) {
  cublasLtMatrixLayout_t created = nullptr;
  Call(Get().cublasLtMatrixLayoutCreate, &created, TraitsOf(type).cuda_type, matrix.rows,
       matrix.columns, matrix.leading);
  OwnedLayout layout(created);
  if (batch > 1) {
    Set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, Narrow<int32_t>(batch, "batch"));
    Set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

cublasComputeType_t ComputeType(const MatmulProblem& problem) {
  switch (problem.scale_type()) {
    case ElementType::kI32:
      return CUBLAS_COMPUTE_32I;
    case ElementType::kF64:
    case ElementType::kC128:
      return CUBLAS_COMPUTE_64F;
    default:
      return problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  }
}

cublasLtEpilogue_t Epilogue(const MatmulProblem& problem) {
  const bool bias = problem.has_bias;
  if (problem.keeps_preactivation) {
    return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  }
  switch (problem.activation) {
    case Activation::kGelu:
      return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    case Activation::kRelu:
      return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    default:
      return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
}

OwnedOperation MakeOperation(const MatmulProblem& problem) {
  cublasLtMatmulDesc_t created = nullptr;
  Call(Get().cublasLtMatmulDescCreate, &created, ComputeType(problem),
       TraitsOf(problem.scale_type()).cuda_type);
  OwnedOperation operation(created);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSA, problem.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSB, problem.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE,
      problem.scales_on_device ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST);
  Set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, Epilogue(problem));
  if (problem.has_bias && problem.batch > 1) {
    Set(operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, problem.bias_stride);
  }
  if (problem.keeps_preactivation) {
    Set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, problem.d.leading);
    if (problem.batch > 1) {
      Set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, problem.d.batch_stride);
    }
  }
  return operation;
}

OwnedPreference MakePreference(const MatmulProblem& problem, const MatmulAlignment& alignment,
                               uint64_t workspace_bytes) {
  cublasLtMatmulPreference_t created = nullptr;
  Call(Get().cublasLtMatmulPreferenceCreate, &created);
  OwnedPreference preference(created);
  Set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment.a);
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment.b);
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment.c);
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment.d);
  // The other split-K schemes hold partial sums in the output's type.
  const bool narrow_output = problem.output_type != problem.scale_type();
  Set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      narrow_output ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_MASK);
  return preference;
}

const void* AddressAlignedTo(uintptr_t bytes) { return reinterpret_cast<const void*>(bytes); }

}  // namespace

MatmulDescriptors::MatmulDescriptors(int device, const MatmulProblem& problem,
                                     const MatmulAlignment& alignment)
    : problem_(problem),
      alignment_(alignment),
      handle_(HandleFor(device)),
      operation_(MakeOperation(problem)),
      a_(MakeLayout(problem.a, problem.input_type, problem.batch)),
      b_(MakeLayout(problem.b, problem.input_type, problem.batch)),
      d_(MakeLayout(problem.d, problem.output_type, problem.batch)) {
  // The heuristic reads these operands' alignment from the pointers, and never follows them.
  PointEpilogueAt(AddressAlignedTo(alignment.bias), AddressAlignedTo(alignment.preactivation));
}

std::vector<MatmulAlgorithm> MatmulDescriptors::Suggest(size_t workspace_bytes) const {
  const OwnedPreference preference = MakePreference(problem_, alignment_, workspace_bytes);
  std::array<cublasLtMatmulHeuristicResult_t, kMaxSuggestions> results{};
  int count = 0;
  Call(Get().cublasLtMatmulAlgoGetHeuristic, handle_, operation_.get(), a_.get(), b_.get(),
       d_.get(), d_.get(), preference.get(), kMaxSuggestions, results.data(), &count);
  std::vector<MatmulAlgorithm> algorithms;
  for (int i = 0; i < count; ++i) {
    if (results[i].state == CUBLAS_STATUS_SUCCESS && CanWriteBesideAddend(results[i].algo)) {
      algorithms.push_back({results[i].algo, results[i].workspaceSize});
    }
  }
  if (algorithms.empty()) {
    throw Error(ErrorKind::kUnsupported, "cublasLtMatmulAlgoGetHeuristic found no algorithm");
  }
  return algorithms;
}

bool MatmulDescriptors::Accepts(const cublasLtMatmulAlgo_t& algorithm,
                                size_t workspace_bytes) const {
  cublasLtMatmulHeuristicResult_t needs{};
  const cublasStatus_t verdict = Get().cublasLtMatmulAlgoCheck(
      handle_, operation_.get(), a_.get(), b_.get(), d_.get(), d_.get(), &algorithm, &needs);
  if (verdict != CUBLAS_STATUS_SUCCESS || needs.workspaceSize > workspace_bytes) return false;
  // That check ignores addresses, and the algorithm was found on well-aligned ones.
  const MatmulAlignment searched = MatmulAlignment::Of(problem_, MatmulBuffers{});
  return alignment_.a >= Capability(algorithm, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES) &&
         alignment_.b >= Capability(algorithm, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_B_BYTES) &&
         alignment_.c >= Capability(algorithm, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_C_BYTES) &&
         alignment_.d >= Capability(algorithm, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_D_BYTES) &&
         alignment_.bias >= std::min(searched.bias, kVectorBytes) &&
         alignment_.preactivation >= std::min(searched.preactivation, kVectorBytes) &&
         CanWriteBesideAddend(algorithm);
}

void MatmulDescriptors::Launch(const cublasLtMatmulAlgo_t& algorithm, const MatmulBuffers& buffers,
                               driver::CUstream stream) {
  PointEpilogueAt(buffers.bias, buffers.preactivation);
  const void* c = problem_.has_addend ? buffers.addend : buffers.d;
  Call(Get().cublasLtMatmul, handle_, operation_.get(), buffers.alpha, buffers.a, a_.get(),
       buffers.b, b_.get(), buffers.beta, c, d_.get(), buffers.d, d_.get(), &algorithm,
       buffers.workspace, buffers.workspace_bytes, stream);
}

void MatmulDescriptors::PointEpilogueAt(const void* bias, const void* preactivation) {
  if (problem_.has_bias) Set(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  if (problem_.keeps_preactivation) {
    Set(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, preactivation);
  }
}

bool MatmulDescriptors::CanWriteBesideAddend(const cublasLtMatmulAlgo_t& algorithm) const {
  return !problem_.has_addend ||
         Capability(algorithm, CUBLASLT_ALGO_CAP_OUT_OF_PLACE_RESULT_SUPPORT) != 0;
}

}  // namespace ltblas
