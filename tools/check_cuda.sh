#!/usr/bin/env bash
# Builds the CUDA kernels for every architecture, with no GPU. It fails on a register spill, on an
# instruction that the arithmetic contract forbids, and on a tensor-core kernel that uses none. It
# also holds the test executor's fragments to CuTe's, and runs the kit as far as it goes.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v nvcc >/dev/null; then
  echo "check_cuda: skipped, since nvcc is not on the PATH"
  exit
fi

fail() {
  echo "check_cuda: $*" >&2
  exit 1
}

# Uncompressed, the PTX that ships can be read straight from each object file.
flags=(--no-compress -Xptxas=--warn-on-spills,--warning-as-error)

declare -A forbidden=(
  ["a floating-point atomic"]='\b(atom|red)\.[a-z0-9.:]*\.b?f(16|32|64)'
  ["an approximation"]='\.approx\b'
  ["a division that is not correctly rounded"]='\bdiv\.full\b'
  ["a flush of denormals"]='\.ftz\b'
  ["an add, sub, mul or mad that may be fused"]='\b(add|sub|mul|mad)(\.(ftz|sat|r[zmp]))*\.f(32|64)\b'
)

# Each check must first catch a kernel that breaks it.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cat >"$scratch/bad.cu" <<'CUDA'
__global__ void bad(float* x, double* y) {
  atomicAdd(x, __expf(x[1]) / x[2]);
  y[0] += y[1];
  asm volatile("div.full.f32 %0, %0, %0;" : "+f"(x[3]));
}
__global__ void spills(float* x) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  __syncthreads();
  for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
CUDA
bad=(nvcc -arch=sm_80 -fatbin --use_fast_math "${flags[@]}" "$scratch/bad.cu" -o "$scratch/bad")
"${bad[@]}"
for what in "${!forbidden[@]}"; do
  grep -aEq "${forbidden[$what]}" "$scratch/bad" || fail "the check misses $what"
done
if "${bad[@]}" --maxrregcount=32 2>"$scratch/log" || ! grep -q spilled "$scratch/log"; then
  fail "the check misses a register spill"
fi

cmake --preset cuda -DCMAKE_CUDA_FLAGS="${flags[*]}" >/dev/null
tools/gpu_kit/make.sh

kernels=0
for source in src/kernels/cuda/*.cu; do
  object=build/cuda/CMakeFiles/zerodrift.dir/$source.o
  entries=$(grep -ac '\.entry' "$object" || true)
  if grep -q __global__ "$source" && ((entries == 0)); then fail "$object holds no readable PTX"; fi
  kernels=$((kernels + entries))
  for what in "${!forbidden[@]}"; do
    if grep -aE -m3 "${forbidden[$what]}" "$object"; then fail "$source has $what"; fi
  done
done

nvidia=${XDG_CACHE_HOME:-$HOME/.cache}/zerodrift/nvidia
if ! cmp -s tools/cuda-requirements.txt "$nvidia/installed.txt"; then
  .venv/bin/python -m pip install --quiet --no-deps --no-compile --upgrade --target "$nvidia" \
    --requirement tools/cuda-requirements.txt
  cp tools/cuda-requirements.txt "$nvidia/installed.txt"
fi

# A kernel has HMMA if, and only if, its name says so.
for object in build/cuda/CMakeFiles/zerodrift.dir/src/kernels/cuda/{mma_*,decode_*,fma_linear}.cu.o; do
  PATH=$nvidia/nvidia/cu13/bin:$PATH cuobjdump --dump-sass "$object"
done | awk '
  function judge() {
    if (name != "" && (count > 0) != (name ~ /mma_.*kernel|MmaEngine/)) { print name; wrong = 1 }
    with_hmma += count > 0
  }
  /Function :/ { judge(); name = $3; count = 0 }
  /HMMA\.16816\.F32\.BF16/ { ++count }
  END {
    judge()
    print "check_cuda: HMMA is in " with_hmma " compiled kernels"
    exit wrong || with_hmma == 0
  }' || fail "HMMA is not where it should be"

nvcc -std=c++20 -w -Itests/cpp -isystem "$nvidia/cutlass_library/source/include" \
  tests/cpp/cuda/cute_layouts.cc -o "$scratch/cute_layouts"
"$scratch/cute_layouts"

if ! command -v nvidia-smi >/dev/null; then
  env -i PATH=/usr/bin:/bin build/gpu-kit/run.sh "$scratch/log" >/dev/null && fail "the kit passed without a GPU"
  grep -q '^passed: pinned digests' "$scratch/log" || fail "the kit's CPU part failed: $(cat "$scratch/log")"
  grep -A1 '^=== a step' "$scratch/log" | grep -q "^device is 'cuda', but " ||
    fail "without a GPU the kit did not go on and say why: $(cat "$scratch/log")"
fi
echo "check_cuda: $kernels kernels for sm_80, sm_89 and sm_90, with no spill and no forbidden instruction"
