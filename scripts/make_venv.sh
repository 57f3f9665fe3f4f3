#!/usr/bin/env bash
# Makes the Makefile's environment. Usage: make_venv.sh PYTHON FOLDER ROS, where ROS is a distribution or "wheels".
set -euo pipefail
python=$1 venv=$2 ros=$3
pip=$venv/bin/pip
torch_version=2.13.0

fail() {
    echo "error: $*" >&2
    exit 1
}

"$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" ||
    fail "$python is not Python 3.10 or later; name another, as in: make demo PYTHON=python3.12"
if compgen -G "$venv/ready-*" >/dev/null && [[ ! -e $venv/ready-$ros ]]; then
    fail "$venv was made for another ROS than this shell's ($ros), and two would mix their libraries; run: make clean"
fi

# A sourced ROS leans on the system's Python packages.
options=()
if [[ $ros != wheels ]]; then
    "$python" -c "import rclpy" ||
        fail "$python cannot import the sourced ROS; name the Python it was built for: make demo PYTHON=/usr/bin/python3"
    options=(--system-site-packages)
fi
"$python" -m venv "${options[@]}" "$venv" || fail "cannot make $venv; on Debian and Ubuntu, install python3-venv"

if [[ $ros == wheels ]]; then
    package=".[ros]"
else
    package=.
    # ROS's messages are compiled against the system's numpy, so no later install may change its major version.
    "$python" -c "import numpy; print(f'numpy=={numpy.__version__[0]}.*')" >"$venv/constraints.txt"
    "$pip" config --site set install.constraint "$(realpath "$venv/constraints.txt")"
fi

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

# pip's builds of torch do not suit a Jetson, whose JetPack also brings its own nvcc.
if [[ -e /etc/nv_tegra_release ]]; then
    has_gpu() { false; }
    "$venv/bin/python" -c "import torch" 2>/dev/null ||
        fail "on a Jetson, first install NVIDIA's build of torch for your JetPack with $pip, and run this again"
fi

# The default torch brings gigabytes of CUDA libraries. Without a GPU take the CPU build: from pip's own
# sources if they have it, or else from PyTorch's.
if ! "$venv/bin/python" -c "import torch" 2>/dev/null && ! has_gpu; then
    "$pip" install "torch==$torch_version+cpu" 2>/dev/null ||
        "$pip" install --retries 1 --timeout 20 --index-url https://download.pytorch.org/whl/cpu "torch==$torch_version" ||
        echo "There is no CPU build of torch to be had, so the default build is installed." >&2
fi
"$pip" install --editable "$package"
if has_gpu; then
    "$pip" install --editable ".[cuda]"
fi
