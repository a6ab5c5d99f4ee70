#include "support/folder.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "base/check.h"

namespace zerodrift::test {

namespace fs = std::filesystem;

TempFolder::TempFolder() {
  std::string pattern = (fs::temp_directory_path() / "zerodrift-test-XXXXXX").string();
  ZD_CHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TempFolder::TempFolder(const Path& original) : TempFolder() {
  fs::copy(original, path_, fs::copy_options::recursive);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void put_file(const Path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  fs::remove(path);  // ext4 flushes a file that is written over
  ZD_CHECK((std::ofstream(path, std::ios::binary) << text << std::flush).good());
}

void flip_bit(const Path& file, int64_t offset) {
  std::string bytes = read_file(file);
  bytes.at(offset < 0 ? std::ssize(bytes) + offset : offset) ^= 1;
  put_file(file, bytes);
}

std::vector<std::string> list_folder(const Path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    names.push_back(entry.path().filename().string());
  }
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace zerodrift::test
