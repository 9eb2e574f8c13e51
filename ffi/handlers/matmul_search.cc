// ltblas_matmul_search: () -> report. The report is text padded with zero bytes, one line for each
// algorithm, with tabs between its hexadecimal form, workspace bytes, microseconds and failure.

#include "plans/matmul_search.h"

#include <locale>
#include <sstream>
#include <string>

#include "base/arithmetic.h"
#include "base/hex.h"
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

std::string Format(const std::vector<MatmulTrial>& trials) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  for (const auto& [algorithm, microseconds, failure] : trials) {
    text << ToHex(algorithm.configuration.data) << '\t' << algorithm.workspace_bytes << '\t'
         << microseconds << '\t' << failure << '\n';
  }
  return text.str();
}

ffi::Error Search(driver::CUstream stream, int32_t device, ffi::ScratchAllocator scratch,
                  ffi::ResultBufferR1<ffi::U8> report, ffi::Dictionary attributes) {
  const auto read_problem = [&] { return ReadMatmulProblem(attributes); };
  return Guard("ltblas_matmul_search", read_problem, [&](const MatmulProblem& problem) {
    const auto workspace_bytes =
        Narrow<size_t>(ReadAttribute<int64_t>(attributes, "workspace_bytes"), "workspace_bytes");
    std::vector<MatmulTrial> trials;
    try {
      trials = ListMatmulTrials(device, problem, workspace_bytes);
      if (ReadAttribute<bool>(attributes, "timed")) {
        const auto allocate = [&](size_t bytes) { return AllocateAligned(scratch, bytes); };
        TimeMatmulTrials(device, problem, trials, allocate, stream);
      }
    } catch (const Error& error) {
      // Having no algorithm is an answer: the caller has other ways to try.
      if (!trials.empty() || error.kind() != ErrorKind::kUnsupported) throw;
      trials.push_back({{}, 0, error.what()});
    }
    std::string text = Format(trials);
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
