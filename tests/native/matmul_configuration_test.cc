#include "plans/matmul_configuration.h"

#include "check.h"

using namespace ltblas;

int main() {
  const MatmulConfiguration configuration = {66, 10, -2, 0, 0, 3, 35, 0, 7};
  Check(FormatConfiguration(configuration) == "66 10 -2 0 0 3 35 0 7");
  Check(ParseConfiguration(FormatConfiguration(configuration)) == configuration);
  for (const char* text :
       {"", "1 2 3", "1 2 3 4 5 6 7 8 9 10", "1 2 3 4 5 6 7 8 x", "1 2 3 4 5 6 7 8 2147483648"}) {
    Check(Throws("must be 9 integers", [&] { ParseConfiguration(text); }));
  }
  Check(SplitMayDropTerms(16 * 256 + 8, 16) && SplitMayDropTerms(9 * 960 + 8, 9));
  Check(!SplitMayDropTerms(16 * 256, 16) && !SplitMayDropTerms(16 * 256 + 8, 15));
  Check(!SplitMayDropTerms(4104, 1) && !SplitMayDropTerms(4104, 0));
  Summarise();
}
