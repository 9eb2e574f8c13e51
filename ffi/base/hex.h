#pragma once

#include <charconv>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"

namespace ltblas {

inline constexpr size_t kHexDigitsPerWord = 16;

inline std::string ToHex(std::span<const uint64_t> words) {
  std::string text;
  for (uint64_t word : words) {
    for (int shift = 60; shift >= 0; shift -= 4) text += "0123456789abcdef"[(word >> shift) & 15];
  }
  return text;
}

inline void FromHex(std::string_view text, std::span<uint64_t> words, std::string_view name) {
  Require(text.size() == words.size() * kHexDigitsPerWord, name, " must have ",
          words.size() * kHexDigitsPerWord, " hexadecimal digits, not ", text.size());
  for (size_t i = 0; i < words.size(); ++i) {
    const char* first = text.data() + i * kHexDigitsPerWord;
    const char* last = first + kHexDigitsPerWord;
    Require(std::from_chars(first, last, words[i], 16).ptr == last, name, " is not hexadecimal");
  }
}

}  // namespace ltblas
