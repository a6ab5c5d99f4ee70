#!/usr/bin/env bash
# Installs the release build, builds examples/cpp against that alone, and sees it learn.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Moving the package shows that it holds no path to where it was installed.
cmake --install build/release --prefix "$work/installed" >/dev/null
mv "$work/installed" "$work/prefix"
cmake -S examples/cpp -B "$work/build" -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
cmake --build "$work/build"

.venv/bin/python - <<PYTHON
import pathlib, zerodrift.toy
zerodrift.toy.write_model(pathlib.Path("$work/model"))
PYTHON
"$work/build/train" "$work/model" "$work/run" | tee "$work/output"
grep -Eq '^after: (9[0-9]|100)%$' "$work/output" || {
  echo "The example did not reach 90%." >&2
  exit 1
}
