// A plan's allowance follows what the process holds, and that varies with the tests run before.
#include "base/machine.h"

namespace zerodrift::test {
namespace {

[[maybe_unused]] const bool kAssumed = [] {
  assume_resident_memory(int64_t{64} << 20);
  return true;
}();

}  // namespace
}  // namespace zerodrift::test
