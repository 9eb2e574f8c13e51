#include "vendor/library.h"

#include "check.h"

using namespace ltblas;

int main() {
  const auto open_absent = [] { Library({"libabsent.so.1", "libabsent.so.2"}, "Install it."); };
  Check(Throws("libabsent.so.1 (", open_absent));
  Check(Throws("libabsent.so.2 (", open_absent));
  Check(Throws("Install it.", open_absent));

  // The first could be loaded, but the second is in the process already.
  Check(Library({"libresolv.so.2", "libc.so.6"}, "").path().ends_with("libc.so.6"));

  Library maths({"libabsent.so.1", "libm.so.6"}, "Upgrade it.");
  const Symbol<double(double)> present(maths, "sqrt"), absent(maths, "no_such_function");
  Check(present(9) == 3);
  Check(maths.missing_symbols() == std::vector<std::string>{"no_such_function"});
  Check(Throws("libm.so.6 has no symbol no_such_function. Upgrade it.", [&] { absent(9); }));
  absent.CallIfPresent(9);
  Summarise();
}
