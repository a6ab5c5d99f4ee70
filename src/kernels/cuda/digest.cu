// XXH3-128 with seed 0, as its specification defines it, for inputs of whole floats. The xxHash
// library has no GPU form. A warp hashes one leaf.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/launch.h"

namespace zerodrift::gpu {
namespace {

constexpr uint64_t kSmallPrime1 = 0x9E3779B1;
constexpr uint64_t kSmallPrime2 = 0x85EBCA77;
constexpr uint64_t kSmallPrime3 = 0xC2B2AE3D;
constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87;
constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr uint64_t kPrime3 = 0x165667B19E3779F9;
constexpr uint64_t kPrime4 = 0x85EBCA77C2B2AE63;
constexpr uint64_t kPrime5 = 0x27D4EB2F165667C5;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

__device__ const uint64_t kStarts[8] = {kSmallPrime3, kPrime1,      kPrime2, kPrime3,
                                        kPrime4,      kSmallPrime2, kPrime5, kSmallPrime1};

// The default secret's 192 bytes, as little-endian words.
__device__ const uint64_t kSecret[24] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF};

__device__ uint64_t secret(int byte) {
  const int shift = byte % 8 * 8;
  const uint64_t low = kSecret[byte / 8];
  return shift == 0 ? low : low >> shift | kSecret[byte / 8 + 1] << (64 - shift);
}

struct Input {
  const float* values;
  int bytes;

  __device__ uint64_t half(int byte) const { return std::bit_cast<uint32_t>(values[byte / 4]); }
  __device__ uint64_t word(int byte) const { return half(byte) | half(byte + 4) << 32; }
};

__device__ Digest product(uint64_t a, uint64_t b) { return {__umul64hi(a, b), a * b}; }
__device__ uint64_t folded_product(uint64_t a, uint64_t b) { return __umul64hi(a, b) ^ a * b; }

__device__ uint64_t avalanche(uint64_t x) {
  x = (x ^ x >> 37) * 0x165667919E3779F9;
  return x ^ x >> 32;
}

__device__ Digest hash_up_to_8(const Input& in) {
  const uint64_t keyed = (in.half(0) | in.half(in.bytes - 4) << 32) ^ secret(16) ^ secret(24);
  auto [high, low] = product(keyed, kPrime1 + 4 * in.bytes);
  high += low << 1;
  low ^= high >> 3;
  low = (low ^ low >> 35) * 0x9FB21C651E98DF25;
  return {avalanche(high), low ^ low >> 28};
}

__device__ Digest hash_up_to_16(const Input& in) {
  const uint64_t last = in.word(in.bytes - 8);
  auto [high, low] = product(in.word(0) ^ last ^ secret(32) ^ secret(40), kPrime1);
  const uint64_t keyed = last ^ secret(48) ^ secret(56);
  low += static_cast<uint64_t>(in.bytes - 1) << 54;
  high += keyed + (keyed & 0xFFFFFFFF) * (kSmallPrime2 - 1);
  for (int byte = 0; byte < 8; ++byte) low ^= (high >> 8 * byte & 0xFF) << (56 - 8 * byte);
  const Digest mixed = product(low, kPrime2);
  return {avalanche(mixed.high + high * kPrime2), avalanche(mixed.low)};
}

__device__ Digest hash_up_to_240(const Input& in) {
  const int n = in.bytes;
  uint64_t low = n * kPrime1;
  uint64_t high = 0;
  const auto mix_half = [&](uint64_t state, int own, int other, int key) {
    state += folded_product(in.word(own) ^ secret(key), in.word(own + 8) ^ secret(key + 8));
    return state ^ (in.word(other) + in.word(other + 8));
  };
  const auto mix = [&](int first, int second, int key) {
    low = mix_half(low, first, second, key);
    high = mix_half(high, second, first, key + 16);
  };
  if (n <= 128) {
    for (int i = (n - 1) / 32; i >= 0; --i) mix(16 * i, n - 16 * (i + 1), 32 * i);
  } else {
    for (int at = 0; at < 128; at += 32) mix(at, at + 16, at);
    low = avalanche(low);
    high = avalanche(high);
    for (int at = 128; at + 32 <= n; at += 32) mix(at, at + 16, at - 125);
    mix(n - 16, n - 32, 103);
  }
  return {0 - avalanche(low * kPrime1 + high * kPrime4 + n * kPrime2), avalanche(low + high)};
}

// Eight threads hold the eight accumulators, four times over. The 16 stripes between two scrambles
// only add to them, so each eight takes a quarter of the stripes.
__device__ Digest hash_long(const Input& in) {
  const int i = thread_id() % 8;
  const int quarter = thread_id() / 8;
  uint64_t accumulator = kStarts[i];
  const int last_block = (in.bytes - 1) / 1024;
  for (int block = 0; block <= last_block; ++block) {
    uint64_t products = 0;
    uint64_t words = 0;
    const auto add_stripe = [&](int at, int key) {
      const uint64_t word = in.word(at + 8 * i);
      const uint64_t keyed = word ^ secret(key + 8 * i);
      products += (keyed & 0xFFFFFFFF) * (keyed >> 32);
      words += word;
    };
    const int stripes = least((in.bytes - 1 - 1024 * block) / 64, 16);
    for (int s = quarter; s < stripes; s += 4) add_stripe(1024 * block + 64 * s, 8 * s);
    if (block == last_block && quarter == 0) add_stripe(in.bytes - 64, 121);
    uint64_t sum = products + __shfl_xor_sync(kWholeWarp, words, 1);
    sum += __shfl_xor_sync(kWholeWarp, sum, 8);
    accumulator += sum + __shfl_xor_sync(kWholeWarp, sum, 16);
    if (block == last_block) break;
    accumulator = (accumulator ^ accumulator >> 47 ^ secret(128 + 8 * i)) * kSmallPrime1;
  }
  const auto merged = [&](int key, uint64_t start) {
    const uint64_t keyed = accumulator ^ secret(key + 8 * i);
    uint64_t sum = folded_product(keyed, __shfl_xor_sync(kWholeWarp, keyed, 1));
    sum += __shfl_xor_sync(kWholeWarp, sum, 2);
    return avalanche(start + sum + __shfl_xor_sync(kWholeWarp, sum, 4));
  };
  return {merged(117, ~(in.bytes * kPrime2)), merged(11, in.bytes * kPrime1)};
}

__global__ void digest_kernel(JobTable<std::span<const float>> jobs, Digest* digests) {
  const auto [values, leaf] = jobs.find();
  const Range range = piece(leaf, kLeafSize, std::ssize(values));
  const Input in{values.data() + range.begin, static_cast<int>(4 * range.size())};
  const Digest digest = in.bytes <= 8     ? hash_up_to_8(in)
                        : in.bytes <= 16  ? hash_up_to_16(in)
                        : in.bytes <= 240 ? hash_up_to_240(in)
                                          : hash_long(in);
  if (thread_id() == 0) digests[block_id()] = digest;
}

}  // namespace

std::vector<Digest> CudaDevice::leaf_digests(std::span<const Tensor> tensors) {
  JobList<std::span<const float>> jobs;
  for (const Tensor& tensor : tensors) {
    jobs.add({tensor.data(), static_cast<size_t>(tensor.size())},
             ceil_div(tensor.size(), kLeafSize));
  }
  const Array<Digest> digests(jobs.blocks());
  jobs.launch(digest_kernel, kWarp, 0, digests.data());
  return digests.read();
}

}  // namespace zerodrift::gpu
