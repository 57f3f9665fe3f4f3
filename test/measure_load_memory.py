"""Measures the peak memory of loading a full-sized Stanford checkpoint: `python test/measure_load_memory.py`.

It writes a 4.4 GB file to the temporary folder, half of it optimizer state, and loads it in fresh processes.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from checkpoint_writers import network, stanford_policy, stanford_weights, write_stanford

from dpa_ros.spec import EncoderSpec, UnetSpec

# VmHWM starts afresh in a new program, whereas getrusage would report this process's peak.
_LOAD = """
import json, re, sys, time
from dpa_ros import load_policy
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
imported, start = peak(), time.perf_counter()
policy = load_policy(sys.argv[1], accelerated=sys.argv[2] == "True")
print(json.dumps([policy.engine_name, imported, peak(), time.perf_counter() - start]))
"""


def write_workspace(path):
    """Writes a two-camera hybrid policy of the shipped widths, and returns the bytes of the weights in use."""
    inputs = {"front": (64, 64, 0), "wrist": (64, 64, 1), "pose": 9}
    model = network(inputs, 10, [EncoderSpec(keypoints=32)] * 2, UnetSpec((512, 1024, 2048), time_size=128))
    moments = [{"exp_avg": weight.clone(), "exp_avg_sq": weight.square()} for weight in model.parameters()]
    weights = {name: stanford_weights(model) for name in ("model", "ema_model")}
    write_stanford(path, stanford_policy(model.spec), True, **weights, optimizer={"state": dict(enumerate(moments))})
    return sum(weight.nbytes for weight in model.parameters())


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "latest.ckpt"
        used = write_workspace(path)
        print(f"file {path.stat().st_size / 1e9:.2f} GB, weights in use {used / 1e9:.2f} GB")
        ratios = []
        for accelerated in (False, True):
            output = subprocess.check_output([sys.executable, "-c", _LOAD, path, str(accelerated)])
            engine, imported, peak, seconds = json.loads(output)
            ratios.append(peak / used)
            print(
                f"{engine}: peak resident memory {peak / 1e9:.2f} GB, {ratios[-1]:.2f} times the weights "
                f"({imported / 1e9:.2f} GB of it is imports), in {seconds:.1f} s"
            )
    return int(max(ratios) >= 2)


if __name__ == "__main__":
    sys.exit(main())
