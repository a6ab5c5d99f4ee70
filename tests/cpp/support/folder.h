#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/files.h"

namespace zerodrift::test {

// A new, empty folder that goes away with its contents.
class TempFolder {
 public:
  TempFolder();
  // Starts as a copy of `original`.
  explicit TempFolder(const Path& original);
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }

 private:
  Path path_;
};

// Writes a file, and the folders above it, without waiting for the disk.
void put_file(const Path& path, const std::string& text);

// A negative offset counts from the end.
void flip_bit(const Path& file, int64_t offset);

// The names in a folder, sorted.
std::vector<std::string> list_folder(const Path& folder);

}  // namespace zerodrift::test
