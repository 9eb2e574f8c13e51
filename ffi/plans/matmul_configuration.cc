#include "plans/matmul_configuration.h"

#include <charconv>

#include "base/error.h"

namespace ltblas {

bool SplitMayDropTerms(int64_t depth, int32_t parts) {
  // No attribute tells a kernel's block, but it is a multiple of this.
  constexpr int64_t kBlockMultiple = 16;
  return parts > 1 && depth % parts != 0 && depth / parts % kBlockMultiple == 0;
}

std::string FormatConfiguration(const MatmulConfiguration& configuration) {
  std::string text;
  for (int32_t value : configuration) text.append(std::to_string(value)).push_back(' ');
  text.pop_back();
  return text;
}

MatmulConfiguration ParseConfiguration(std::string_view text) {
  MatmulConfiguration configuration{};
  const char* next = text.data();
  const char* const end = next + text.size();
  bool valid = true;
  for (int32_t& value : configuration) {
    if (next != end && *next == ' ') ++next;
    const auto [after, error] = std::from_chars(next, end, value);
    valid = valid && error == std::errc{};
    next = after;
  }
  Require(valid && next == end, "an algorithm must be ", configuration.size(),
          " integers of 32 bits, not '", text, "'");
  return configuration;
}

}  // namespace ltblas
