# Sourced by the scripts beside it, from the repository's root.

# activate: enter .venv, making it first if need be. PYTHON chooses the interpreter.
activate() {
    if [ ! -x .venv/bin/pip ]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "tilewright needs Python 3.11 or later; set PYTHON to one." >&2
            exit 2
        }
        echo "Making .venv" >&2
        "${PYTHON:-python3}" -m venv .venv
    fi
    PATH="$PWD/.venv/bin:$PATH"
    export PATH
}

# install_once NAME ARGUMENT...: pip install, unless that was done since pyproject.toml changed.
install_once() {
    stamp=".venv/installed-$1"
    shift
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing $*" >&2
        python -m pip install --quiet --disable-pip-version-check "$@"
        cp pyproject.toml "$stamp"
    fi
}

# install_torch: a PyTorch that is already in .venv is kept.
install_torch() {
    python -m pip show --quiet torch 2>/dev/null || install_once torch torch==2.13.0
}
