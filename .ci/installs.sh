#!/usr/bin/env bash
# Installs with colcon (both ways) and from a wheel, and runs each install outside the checkout.
# Usage: installs.sh SCRATCH_FOLDER, once .venv is made. The dependencies are .venv's.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
cd "$1"
export PATH=$root/.venv/bin:$PATH

# colcon holds setuptools to an older release, so it is kept apart. It runs on .venv's Python, as docs/install.md has it.
pip install --quiet --target tools build colcon-core colcon-bash colcon-python-setup-py colcon-ros colcon-recursive-crawl
tool() {
    PYTHONPATH=$PWD/tools${PYTHONPATH:+:$PYTHONPATH} python3 -m "$@" >tool.log 2>&1 || { cat tool.log && false; }
}

# Usage: check PREFIX FOLDER_OF_COMMANDS
check() {
    python3 "$root/.ci/check_install.py" "$PWD" "$1"
    for command in dpa policy_node pusht_sim unet_bench; do
        test -x "$2/$command"
    done
    "$2/unet_bench" --checkpoint pusht --evals 2
    "$2/dpa" demo --episodes 1
}

mkdir -p src/dpa_ros
git -C "$root" ls-files -z | tar -C "$root" --null --files-from - -c | tar -C src/dpa_ros -x

for kind in copy symlink; do
    echo "== colcon, $kind"
    options=(--base-paths src --build-base "$kind/build" --install-base "$kind/install")
    [[ $kind == copy ]] || options+=(--symlink-install)
    tool colcon build "${options[@]}"
    (
        set +u
        source "$kind/install/setup.bash"
        check "$kind/install/dpa_ros" "$kind/install/dpa_ros/lib/dpa_ros"
    )
done

echo "== a wheel, built from the source archive"
tool build --outdir dist src/dpa_ros
pip install --quiet --no-deps --ignore-installed --no-warn-script-location --prefix wheel dist/*.whl
PYTHONPATH=$(realpath wheel/lib/python*/site-packages)${PYTHONPATH:+:$PYTHONPATH} check wheel wheel/bin
