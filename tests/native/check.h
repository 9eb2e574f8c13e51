#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>
#include <string_view>

#include "base/error.h"

inline int checks_passed = 0;

inline void Check(bool condition, std::source_location where = std::source_location::current()) {
  if (!condition) {
    std::printf("%s:%u: check failed\n", where.file_name(), where.line());
    std::exit(1);
  }
  ++checks_passed;
}

template <typename Action>
bool Throws(std::string_view text, Action action) {
  try {
    action();
  } catch (const ltblas::Error& error) {
    return std::string_view(error.what()).find(text) != std::string_view::npos;
  }
  return false;
}

inline void Summarise() { std::printf("%d checks passed\n", checks_passed); }
