# Sourced by the scripts beside it. Enters the repository and its .venv, which it makes on first use.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# ensure_installed REQUIREMENT: installs areno in place, as "." or ".[dev]", unless that is done and still current.
ensure_installed() {
    local stamp=".venv/installed-${1//[^a-z]/}"
    if [[ ! -x .venv/bin/pip ]]; then
        local python=${PYTHON:-python3}
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
            echo "areno needs Python 3.10 or later. Name one with PYTHON=/path/to/python." >&2
            exit 2
        fi
        echo "Creating .venv" >&2
        "$python" -m venv .venv
    fi
    export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
    if [[ ! $stamp -nt pyproject.toml ]]; then
        if ! pip show --quiet torch 2>/dev/null && ! nvidia-smi -L &>/dev/null; then
            install_cpu_torch
        fi
        echo "Installing areno and what it needs" >&2
        pip install --quiet --editable "$1"
        touch "$stamp"
    fi
}

# On Linux the default torch brings several gigabytes of CUDA libraries, which are of no use without a GPU.
install_cpu_torch() {
    local torch=torch==2.13.0 index=${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}
    echo "No NVIDIA GPU found: installing PyTorch for the CPU" >&2
    pip install --quiet --retries 1 --index-url "$index" "$torch" 2>/dev/null || pip install --quiet "$torch"
    # A CPU build asks for no Triton of its own, and the tests run the kernels in this one's interpreter.
    if [[ $(uname) == Linux ]] && ! pip show --quiet triton 2>/dev/null; then
        pip install --quiet triton==3.6.0
    fi
}
