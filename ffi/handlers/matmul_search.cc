// ltblas_matmul_search: () -> report. The report is text padded with zero bytes. It has a line for
// each algorithm, the fastest first, with tabs between its configuration, workspace bytes,
// microseconds, whether the heuristic suggested it, and why it did not run.

#include "plans/matmul_search.h"

#include <locale>
#include <sstream>
#include <string>

#include "base/arithmetic.h"
#include "handlers/attributes.h"
#include "handlers/guard.h"
#include "handlers/matmul_attributes.h"
#include "handlers/targets.h"
#include "vendor/driver.h"

namespace ltblas {
namespace {

namespace ffi = xla::ffi;

void* AllocateAligned(ffi::ScratchAllocator& scratch, size_t bytes) {
  const std::optional<void*> memory = scratch.Allocate(bytes + kMaxAlignment);
  if (!memory) throw Error(ErrorKind::kOutOfMemory, Concat("cannot allocate ", bytes, " bytes"));
  return reinterpret_cast<void*>(AlignUp(reinterpret_cast<uintptr_t>(*memory)));
}

MatmulSearchRequest ReadRequest(const XlaAttributes& attributes) {
  MatmulSearchRequest request{
      .workspace_bytes = Narrow<size_t>(attributes.Read<int64_t>("workspace_bytes"), "workspace"),
      .seeds = {},
      .explore_seconds = attributes.Read<double>("explore_seconds"),
      .race_seconds = attributes.Read<double>("race_seconds"),
  };
  std::istringstream seeds(std::string(attributes.Read<std::string_view>("seeds")));
  for (std::string seed; std::getline(seeds, seed, ',');) {
    request.seeds.push_back(ParseConfiguration(seed));
  }
  return request;
}

std::string Format(const std::vector<MatmulTrial>& trials) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  for (const MatmulTrial& trial : trials) {
    const MatmulAlgorithm& algorithm = trial.algorithm;
    text << FormatConfiguration(algorithm.configuration) << '\t' << algorithm.workspace_bytes
         << '\t' << trial.microseconds() << '\t' << trial.is_suggested << '\t' << algorithm.refusal
         << '\n';
  }
  return text.str();
}

ffi::Error Search(driver::CUstream stream, int32_t device, ffi::ScratchAllocator scratch,
                  ffi::ResultBufferR1<ffi::U8> report, ffi::Dictionary dictionary) {
  const XlaAttributes attributes(dictionary);
  const auto read_problem = [&] { return ReadMatmulProblem(attributes); };
  return Guard("ltblas_matmul_search", read_problem, [&](const MatmulProblem& problem) {
    const auto allocate = [&](size_t bytes) { return AllocateAligned(scratch, bytes); };
    std::string text =
        Format(SearchMatmul(device, problem, ReadRequest(attributes), allocate, stream));
    Require(text.size() <= report->size_bytes(), "the report needs ", text.size(), " bytes");
    text.resize(report->size_bytes(), '\0');
    driver::Upload(report->untyped_data(), text.data(), text.size(), stream);
  });
}

}  // namespace
}  // namespace ltblas

XLA_FFI_DEFINE_HANDLER_SYMBOL(ltblas_matmul_search, ltblas::Search,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<ltblas::driver::CUstream>>()
                                  .Ctx<xla::ffi::DeviceOrdinal>()
                                  .Ctx<xla::ffi::ScratchAllocator>()
                                  .Ret<xla::ffi::BufferR1<xla::ffi::U8>>()
                                  .Attrs());
