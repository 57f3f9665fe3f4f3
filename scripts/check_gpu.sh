#!/usr/bin/env bash
# Runs what CI cannot, since it has no GPU, and keeps each check's output in LOGS/NAME.log.
#
#     bash scripts/check_gpu.sh LOGS [NAME ...]
#
# With no names it runs every check. A failure does not stop the later ones.
set -uo pipefail

checks=(build tests sanitizer small_tests small_sanitizer verify demo episodes steps latency arm small_arm umi transformer kernels scores)
engines=(cuda-graph cuda-persistent) # those with our kernels; torch-graph runs on any GPU, and is always checked
read -ra engines <<<"${ENGINES:-${engines[*]}}"
read -ra small <<<"${MULTIPROCESSORS:-16 24 48}" # the checks called small_ play cards with so many; the tests, the first
timed=(--engines "${engines[@]}" torch-graph eager --precision fp16 int8 --baseline-seconds 2)

dpa() { python3 -m dpa_ros "$@"; }
unet_bench() { python3 -m dpa_ros.cli.unet_bench "$@"; }

check_build() { dpa build; }
check_tests() {
    python3 -m pytest -q -k "not sanitizer and not emulator" test/engine/{cuda,test_backends.py,test_umi_encoders.py} \
        test/test_policy.py test/checkpoint/test_{golden,mapped,still_joint}.py test/bench test/cli/test_checkpoint_commands.py \
        test/pusht/test_{train,improve}.py test/replay/test_recording.py::test_a_gpus_engine_repeats_its_recording
}
check_sanitizer() { python3 -m pytest -q -k sanitizer test/engine/cuda; }
check_small_tests() { DPA_TEST_MULTIPROCESSORS=${small[0]} check_tests; }
check_small_sanitizer() { DPA_TEST_MULTIPROCESSORS=${small[0]} check_sanitizer; }
check_verify() { dpa verify pusht && dpa verify pusht --precision int8; }
check_demo() {
    for engine in torch-graph "${engines[@]}"; do
        dpa demo --engine "$engine" --episodes 5 && dpa demo --engine "$engine" --episodes 1 --mode realtime || return
    done
}
check_episodes() { unet_bench --mode policy-eval --engines torch-graph "${engines[@]}" --precision fp16 int8; }
check_steps() { unet_bench --model reference wide long --peers "${timed[@]}"; }
check_latency() { unet_bench --mode latency-eval --evals 1000 "${timed[@]}"; }
check_arm() { unet_bench --mode latency-eval --evals 1000 --model arm --sampler ddim --steps 10 --peers "${timed[@]}" "$@"; }
check_small_arm() {
    for count in "${small[@]}"; do check_arm --evals 200 --multiprocessors "$count" || return; done
}
check_umi() { unet_bench --mode latency-eval --evals 1000 --model umi "${timed[@]}"; }
check_transformer() {
    for part in "" "--multiprocessors 24"; do
        # shellcheck disable=SC2086
        unet_bench --mode latency-eval --model transformer dit --peers --baseline-seconds 2 $part || return
    done
}
check_kernels() { dpa bench kernels; }
check_scores() {
    dpa eval --episodes 500 --engines eager "${engines[-1]}" &&
        dpa eval --episodes 500 --engines "${engines[-1]}" --precision fp16 int8
}

usage() {
    echo "usage: [ENGINES=cuda-graph] [MULTIPROCESSORS=16] bash $0 LOGS [NAME ...], with names from: ${checks[*]}" >&2
    exit 2
}

[[ $# -gt 0 && $1 != -* ]] || usage
logs=$(realpath -m "$1")
shift
for name; do declare -F "check_$name" >/dev/null || usage; done
[[ $# -gt 0 ]] || set -- "${checks[@]}"

# With no GPU, the tests would skip and the commands fall back, which would look like a pass.
if ! python3 -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    echo "python3 has no torch that sees a GPU; activate the project's environment, and check nvidia-smi" >&2
    exit 2
fi

mkdir -p "$logs" && cd "$(dirname "$0")/.." || exit
export PYTHONUNBUFFERED=1 ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST
[[ ${ROS_DISTRO:-} != humble ]] || export ROS_LOCALHOST_ONLY=1
status=0
for name; do
    SECONDS=0 result=passed
    "check_$name" >"$logs/$name.log" 2>&1 || result=FAILED status=1
    echo "$name: $result in $SECONDS s"
done
exit $status
