#include "launch/ptx.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>

namespace ltblas {

std::string EntriesOf(std::string_view ptx) {
  std::string entries;
  for (size_t at = 0; (at = ptx.find(".entry ", at)) != ptx.npos; ++at) {
    entries += ptx.substr(at, ptx.find(')', at) + 1 - at);
  }
  return entries;
}

int64_t DeclaredBytes(const std::string& declaration) {
  int bits = 0, count = 1;
  std::istringstream words(declaration);
  for (std::string word; words >> word;) {
    std::sscanf(word.c_str(), ".%*1[bfsu]%d", &bits);
    std::sscanf(word.c_str(), "%*[^[][%d]", &count);
  }
  return int64_t{bits} / 8 * count;
}

bool MisleadsAssembler(const std::string& ptx) {
  std::set<std::string> shared_addresses, multiples;
  std::map<std::string, unsigned> size_of_offset;
  std::set<unsigned> sizes;
  std::istringstream lines(ptx);
  for (std::string line; std::getline(lines, line);) {
    if (const size_t end = line.find_first_of("[;"); line.find(".shared .") != line.npos) {
      const size_t start = line.rfind(' ', end) + 1;
      shared_addresses.insert(line.substr(start, end - start));
    }
    std::ranges::replace_if(line, [](char c) { return c == ',' || c == ';'; }, ' ');
    std::string opcode, result, first, second;
    std::istringstream(line) >> opcode >> result >> first >> second;
    const unsigned constant = std::atoi(second.c_str());
    if (opcode == "mul.lo.s32" && constant != 0) {
      multiples.insert(result);
    } else if (opcode.starts_with("mul.wide.") && multiples.contains(first) &&
               std::has_single_bit(constant)) {
      size_of_offset[result] = constant;
    } else if ((opcode == "mov.u64" || opcode == "add.s64" || opcode == "sub.s64") &&
               (shared_addresses.contains(first) || shared_addresses.contains(second))) {
      shared_addresses.insert(result);
      for (const std::string& term : {first, second}) {
        if (size_of_offset.contains(term)) sizes.insert(size_of_offset[term]);
      }
    }
  }
  return sizes.size() > 1;
}

}  // namespace ltblas
