#!/usr/bin/env bash
# On a machine with a GPU: holds every CUDA kernel to the reference's bits and whole runs to the
# CPU's digest, and then times the matmuls beside cuBLAS, the router and a training step.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v nvcc >/dev/null; then
  echo "gpu_check: nvcc is not on the PATH; install the CUDA toolkit" >&2
  exit 1
fi
if ! nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv 2>/dev/null; then
  echo "gpu_check: nvidia-smi finds no GPU" >&2
  exit 1
fi

cmake --preset cuda >/dev/null
cmake --build build/cuda --target zerodrift_gpu_tests bench_cuda
build/cuda/tests/cpp/cuda/zerodrift_gpu_tests --gtest_brief=1
build/cuda/bench_cuda
