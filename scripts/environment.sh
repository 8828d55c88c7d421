# Sourced by demo and test. `prepare EXTRAS` makes .venv, installs vqcore there with those extras,
# and puts it on the PATH. It does nothing again until the build's inputs change.

fail() {
  echo "vqcore: $*" >&2
  exit 1
}

is_new_enough() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
}

create_environment() {
  local python=${PYTHON:-python3}
  is_new_enough "$python" ||
    fail "Python 3.10 or later is needed, and $python is $("$python" -V 2>&1 | grep '^Python' || echo missing)." \
      "Install one (apt install python3 python3-venv python3-dev), or name it in \$PYTHON."
  "$python" -m venv --clear .venv >&2 ||
    fail "$python cannot make a virtual environment. Install that part: apt install python3-venv."
}

fingerprint() {
  {
    echo "$PWD ${CXX-} ${VQCORE_CUDA-} ${VQCORE_WERROR-} ${TORCH_CUDA_ARCH_LIST-}"
    find pyproject.toml setup.py CMakeLists.txt csrc -type f -exec cksum {} + | sort
  } | cksum
}

prepare() {
  local extras=$1 compiler=${CXX:-c++}
  # setup.py checks this too, but only after torch has been downloaded.
  command -v "${compiler%% *}" >/dev/null ||
    fail "a C++20 compiler is needed (GCC 11 or Clang 14, or later), and $compiler is missing." \
      "Install one: apt install g++, dnf install gcc-c++, or xcode-select --install."
  is_new_enough .venv/bin/python && [ -f .venv/bin/pip ] || create_environment
  export PATH="$PWD/.venv/bin:$PATH"

  # With no GPU to run them, one architecture shows that the CUDA kernels compile.
  command -v nvidia-smi >/dev/null || export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0a}

  local stamp=".venv/installed-$extras"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$(fingerprint)" ] || ! compgen -G 'vqcore/_C.*so' >/dev/null; then
    echo "Installing into .venv and compiling. The first time, this takes a few minutes." >&2
    # Torch comes first, or pip would download a second copy to build against.
    python -m pip install --quiet 'torch>=2.11'
    python -m pip install --quiet --editable ".[$extras]"
    fingerprint >"$stamp"
  fi
}
