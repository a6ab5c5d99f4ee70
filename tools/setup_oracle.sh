#!/usr/bin/env bash
# Makes the environment that holds PyTorch, transformers and TRL, for tests/oracle and the
# benchmark. It is large, so every checkout shares one, outside them all.
set -euo pipefail
cd "$(dirname "$0")/.."

oracle=${XDG_CACHE_HOME:-$HOME/.cache}/zerodrift/oracle
requirements=tools/oracle-requirements.txt

minor_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; }

mkdir -p "$(dirname "$oracle")"
exec 9>"$oracle.lock"
flock 9

# It imports the extension that was built for .venv, so the two need the same Python.
python=$(minor_version .venv/bin/python)
if [[ ! -x $oracle/bin/pip || $(minor_version "$oracle/bin/python") != "$python" ]]; then
  echo "Creating $oracle"
  rm -rf "$oracle"
  if command -v micromamba >/dev/null; then
    # conda-forge has a CPU-only PyTorch; PyPI's brings several gigabytes of CUDA libraries.
    micromamba create --yes --quiet --prefix "$oracle" --channel conda-forge \
      "python=$python" "pytorch-cpu=$(sed -n 's/^torch==//p' "$requirements")" pip
  else
    .venv/bin/python -m venv "$oracle"
  fi
fi

if ! cmp -s "$requirements" "$oracle/requirements.txt"; then
  echo "Installing $requirements in $oracle"
  "$oracle/bin/python" -m pip install --quiet --requirement "$requirements"
  cp "$requirements" "$oracle/requirements.txt"
fi
