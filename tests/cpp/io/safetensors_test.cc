#include "io/safetensors.h"

#include "support/errors.h"
#include "support/folder.h"
#include "support/tensor_files.h"

namespace zerodrift::test {
namespace {

using Names = std::vector<std::string>;

const Tensors kThree = {{"a", {{2, 2}, {1, 2, 3, 4}}}, {"b", {{1}, {5}}}, {"c", {{3}, {6, 7, 8}}}};

class Safetensors : public testing::Test {
 protected:
  std::function<void()> opening() const {
    return [this] { read_all(folder_.path()); };
  }

  void put(const std::string& header, const std::string& data = std::string(8, '\0')) const {
    put_file(folder_ / "model.safetensors", safetensors_bytes(header, data));
  }

  TempFolder folder_;
};

TEST_F(Safetensors, ShardsReadBackAndEachSaveReplacesTheLastOnesFiles) {
  write_all(folder_.path(), kThree);
  write_all(folder_.path(), kThree, 16);
  EXPECT_EQ(list_folder(folder_.path()),
            (Names{"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                   "model.safetensors.index.json"}));
  EXPECT_TRUE(read_all(folder_.path()) == kThree);
  write_all(folder_.path(), kThree);
  EXPECT_EQ(list_folder(folder_.path()), Names{"model.safetensors"});
}

TEST_F(Safetensors, ASaveThatEndsBetweenTwoRenamesLeavesTheEarlierSaveWhole) {
  write_all(folder_.path(), kThree, 16);
  // Every shard is in place by the time that the index fails to replace the old one.
  const Path index = folder_ / "model.safetensors.index.json";
  const std::string stored = read_file(index);
  std::filesystem::remove(index);
  std::filesystem::create_directories(index / "in the way");
  Tensors other = kThree;
  other.at("a").second[0] = 9;
  expect_error<RunError>([&] { write_all(folder_.path(), other, 16); }, {"cannot write"});
  std::filesystem::remove_all(index);
  put_file(index, stored);
  EXPECT_TRUE(read_all(folder_.path()) == kThree);
  write_all(folder_.path(), other, 16);
  EXPECT_TRUE(read_all(folder_.path()) == other);
  EXPECT_EQ(list_folder(folder_.path()).size(), 3);
}

TEST_F(Safetensors, ASaveThatFailsInALaterShardLeavesTheEarlierSaveWhole) {
  write_all(folder_.path(), kThree, 16);
  const Names before = list_folder(folder_.path());
  const std::vector<TensorToWrite> tensors = {
      {"a", {4}, false, [](const auto& emit) { emit(std::vector<float>(4)); }},
      {"b", {4}, false, [](const auto&) { throw RunError("half-way"); }}};
  expect_error<RunError>([&] { write_tensors(folder_.path(), "model", tensors, 16); },
                         {"half-way"});
  EXPECT_EQ(list_folder(folder_.path()), before);
  EXPECT_TRUE(read_all(folder_.path()) == kThree);
}

TEST_F(Safetensors, NarrowTypesAreWidenedFromAnyOffset) {
  put(R"({"h": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]},
          "b": {"dtype": "BF16", "shape": [2], "data_offsets": [4, 8]}})",
      "\x01\x3C\x01\xC1\x81\x3F\x21\xC0");
  const TensorFiles files(folder_.path(), "model");
  float value = 0;
  files.read("h", 1, {&value, 1});
  EXPECT_EQ(value, -2.5F - 0x1p-9F);
  files.read("b", 1, {&value, 1});
  EXPECT_EQ(value, -2.5F - 0x1p-6F);
}

TEST_F(Safetensors, AFileCutAtAnyByteIsReportedAsCutShort) {
  write_all(folder_.path(), kThree);
  const std::string whole = read_file(folder_ / "model.safetensors");
  for (size_t size = 0; size < whole.size(); ++size) {
    put_file(folder_ / "model.safetensors", whole.substr(0, size));
    expect_error(opening(), {"model.safetensors", "cut short"});
  }
}

TEST_F(Safetensors, MalformedHeadersAreNamed) {
  const auto entry = [](const std::string& dtype, const std::string& shape, const std::string& at) {
    return R"({"w": {"dtype": )" + dtype + R"(, "shape": )" + shape + R"(, "data_offsets": )" + at +
           "}}";
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{", "not valid JSON"},
      {"[]", "JSON object"},
      {std::string(200, '['), "levels deep"},
      {R"({"w": 3})", "w is malformed"},
      {entry("4", "[2]", "[0, 8]"), "w is malformed"},
      {entry(R"("F32")", "[-2]", "[0, 8]"), "w is malformed"},
      {entry(R"("F32")", "[2]", "[8]"), "w is malformed"},
      {entry(R"("F32")", "[3]", "[0, 8]"), "has 8 bytes"},
      {entry(R"("F32")", "[2]", "[8, 0]"), "has -8 bytes"},
      {entry(R"("F32")", "[4294967296, 4294967296]", "[0, 0]"), "has 0 bytes"},
      {entry(R"("F8_E4M3")", "[8]", "[0, 8]"), "F8_E4M3"},
      {R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
           "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})",
       "overlap"}};
  for (const auto& [header, words] : cases) {
    put(header);
    expect_error(opening(), {words, "model.safetensors"});
  }
}

TEST_F(Safetensors, OtherKindsOfFileGetTheWayForward) {
  expect_error(opening(), {"model.safetensors is missing"});
  put_file(folder_ / "pytorch_model.bin", "");
  expect_error(opening(), {"only safetensors"});
  put_file(folder_ / "model.safetensors", "version 1 of a pointer file\n");
  expect_error(opening(), {"git lfs pull"});
  put_file(folder_ / "model.safetensors", "<!DOCTYPE html>");
  expect_error(opening(), {"not a safetensors file"});
}

TEST_F(Safetensors, AnIndexThatDisagreesWithItsShardsIsNamed) {
  write_all(folder_.path(), kThree, 16);
  std::filesystem::copy(folder_ / "model-00001-of-00002.safetensors", folder_ / "copy");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"[]", "no weight_map"},
      {R"({"a": 1})", "no weight_map"},
      {R"({"a": "gone"})", "gone"},
      {R"({"a": "../copy"})", "outside its folder"},
      {R"({"z": "copy"})", "the tensor z"},
      {R"({"a": "copy", "b": "model-00001-of-00002.safetensors"})", "a is in both"}};
  for (const auto& [map, words] : cases) {
    put_file(folder_ / "model.safetensors.index.json", R"({"weight_map": )" + map + "}");
    expect_error(opening(), {words});
  }
}

}  // namespace
}  // namespace zerodrift::test
