#!/usr/bin/env bash
# Builds build/gpu-kit, a folder that checks and times a GPU on a machine that has only its driver.
set -euo pipefail
cd "$(dirname "$0")/../.."

fail() {
  echo "gpu-kit: $*" >&2
  exit 1
}

command -v nvcc >/dev/null || fail "nvcc is not on the PATH; install the CUDA toolkit"
cmake --preset cuda >/dev/null
cmake --build build/cuda --target zerodrift_gpu_tests bench_cuda

kit=build/gpu-kit
rm -rf $kit
mkdir $kit
cp tools/gpu_kit/run.sh bench/cuda/torch_step.py $kit
git describe --always --dirty >$kit/VERSION 2>/dev/null || echo "(not from a checkout)" >$kit/VERSION
for program in build/cuda/tests/cpp/cuda/zerodrift_gpu_tests build/cuda/bench_cuda; do
  strip --strip-debug -o "$kit/${program##*/}" $program
  if readelf --dynamic $program | grep NEEDED | grep -Ev '\[(lib(c|m|dl|rt|pthread)\.so|ld-linux)'; then
    fail "$program needs a library that is not the C library's"
  fi
done
megabytes=$(du --summarize --block-size=MB $kit | grep -o '^[0-9]*')
((megabytes < 50)) || fail "$kit has $megabytes MB, but must stay under 50"
glibc=$(objdump -T $kit/bench_cuda $kit/zerodrift_gpu_tests | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -1)
echo "gpu-kit: copy $kit ($megabytes MB) to a machine with a GPU and glibc $glibc, and run its run.sh"
