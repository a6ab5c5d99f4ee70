#!/bin/sh
# Checks and times zerodrift on this machine's GPU. It needs only NVIDIA's driver, and also uses
# compute-sanitizer, cuBLAS and PyTorch where they are installed. Each part has a time limit, and
# together they stay under 8 minutes. A part that fails does not stop the rest.
#
#   run.sh [LOG]
kit=$(cd "$(dirname "$0")" && pwd)
log=${1:-zerodrift-gpu.log}
: >"$log" || exit 2
TMPDIR=$(mktemp -d) || exit 2
trap 'rm -rf "$TMPDIR"' EXIT
trap 'exit 130' INT TERM
export TMPDIR PATH="$PATH:/usr/local/cuda/bin"
# Only for our own benchmark, since it would displace the libraries that PyTorch brings.
with_cublas="LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64"
failures=0

say() {
  echo "$*"
  echo "$*" >>"$log"
}

# part NAME SECONDS COMMAND...
part() {
  name=$1 limit=$2 start=$(date +%s)
  shift 2
  printf '\n=== %s\n' "$name" >>"$log"
  timeout -s KILL "$limit" "$@" >>"$log" 2>&1
  status=$?
  # After a time-out, the last line of a shard names the test that hung.
  for shard in "$TMPDIR"/shard-*; do
    if [ -f "$shard" ]; then cat "$shard" >>"$log" && rm "$shard"; fi
  done
  seconds=$(($(date +%s) - start))
  if [ $status -eq 0 ]; then
    say "passed: $name ($seconds s)"
    return
  fi
  failures=$((failures + 1))
  say "FAILED: $name (status $status after $seconds s of at most $limit)"
}

# A faulting kernel spoils every later test of its process, so the tests run as eight.
shards='
for index in 0 1 2 3 4 5 6 7; do
  GTEST_TOTAL_SHARDS=8 GTEST_SHARD_INDEX=$index "$@" >"$TMPDIR/shard-$index" 2>&1 &
  started="$started $!"
done
for process in $started; do wait "$process" || status=1; done
exit "${status:-0}"'
tests=$kit/zerodrift_gpu_tests

say "zerodrift $(cat "$kit/VERSION")"
if command -v nvidia-smi >/dev/null; then
  part "the GPU" 5 nvidia-smi --query-gpu=name,compute_cap,driver_version,memory.total --format=csv
fi
part "pinned digests, on the CPU" 15 "$tests" --gtest_brief=1 --gtest_filter='Pinned.*'
part "the probe of the tensor cores" 15 "$kit/bench_cuda" probe
part "the op table" 70 sh -c "$shards" sh "$tests" --gtest_filter='*CudaKernel*:CudaMemory*'
part "digests beside the CPU's" 40 sh -c "$shards" sh "$tests" --gtest_filter='CudaRun*:*CudaFamily*'
part "matmuls" 30 env "$with_cublas" "$kit/bench_cuda" matmul
part "attention" 30 "$kit/bench_cuda" attention
part "the router" 10 "$kit/bench_cuda" router
part "a step of a 1.4B MoE" 90 "$kit/bench_cuda" step
if timeout -s KILL 5 python3 -c 'from importlib.metadata import version as v; v("torch"), v("transformers")' 2>/dev/null; then
  part "the same step in PyTorch" 90 python3 "$kit/torch_step.py"
else
  say "skipped: the same step in PyTorch, since python3 lacks torch or transformers"
fi
if ! command -v compute-sanitizer >/dev/null; then
  say "skipped: compute-sanitizer, which is not installed"
elif timeout -s KILL 5 compute-sanitizer "$kit/bench_cuda" probe 2>&1 | grep -q 'not supported'; then
  say "skipped: compute-sanitizer, which does not support this machine"
else
  checked='*/decoding*:*/wide_heads*:*/long_sums*:*/grouped_linear*:*/weight_gradient_native'
  sanitized="compute-sanitizer --error-exitcode 1 --tool"
  part "compute-sanitizer's memcheck" 35 sh -c "$shards" sh $sanitized memcheck "$tests" \
    --gtest_filter="$checked:*/large_tiles_native:CudaRun.TrainsSnowballOnTensorCores*"
  part "compute-sanitizer's racecheck" 35 $sanitized racecheck "$tests" --gtest_filter="$checked"
fi

say "$failures parts failed; the details are in $log"
[ $failures -eq 0 ]
