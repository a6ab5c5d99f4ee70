#!/usr/bin/env bash
# Installs what a make target lacks, and does nothing when all is in place.
#
#   tools/setup.sh build|test|lint|oracle|bench|aarch64
set -euo pipefail
cd "$(dirname "$0")/.."

debian_packages() {
  # Elsewhere, the user provides the compiler and CMake fetches the libraries.
  command -v apt-get >/dev/null || return 0
  local missing=() sudo=() package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# The package in place, with one of pyproject.toml's extras. pip builds no extension here: make
# does that, incrementally, and puts it in python/zerodrift.
python_packages() {
  local stamp=.venv/installed-$1.toml
  cmp -s pyproject.toml "$stamp" && return
  echo "Installing zerodrift[$1] in .venv"
  [[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
  SKBUILD_WHEEL_CMAKE=false SKBUILD_EDITABLE_MODE=inplace \
    .venv/bin/python -m pip install --quiet --no-compile --editable ".[$1]"
  cp pyproject.toml "$stamp"
}

# For the benchmark's peer. conda-forge's build knows newer CPUs than Debian's.
openblas() {
  local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/zerodrift/blas
  [[ ! -e $prefix/lib/libopenblas.so.0 ]] || return 0
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge 'libopenblas=*=openmp*'
  else
    debian_packages libopenblas0-openmp
    mkdir -p "$prefix/lib"
    ln -sf /usr/lib/*/openblas-openmp/libopenblas.so.0 "$prefix/lib"
  fi
}

debian_packages ca-certificates ccache cmake g++ git ninja-build python3-dev python3-venv \
  libboost-dev libfmt-dev libgmock-dev libgtest-dev libhwy-dev libopenmpi-dev librandom123-dev \
  libxxhash-dev nlohmann-json3-dev openmpi-bin
python_packages build

case ${1:-} in
  build) ;;
  test) python_packages test ;;
  lint)
    python_packages test # mypy reads the optional packages' types.
    python_packages lint
    ;;
  oracle) tools/setup_oracle.sh ;;
  bench)
    tools/setup_oracle.sh
    openblas
    ;;
  aarch64) debian_packages g++-aarch64-linux-gnu googletest qemu-user ;;
  *) echo "usage: $0 build|test|lint|oracle|bench|aarch64" >&2 && exit 2 ;;
esac
