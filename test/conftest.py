import gc
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# A background job inherits an ignored SIGINT, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # likewise under nohup

# Tests keep ROS traffic on loopback, and have rclpy check the type of every message field.
os.environ.update(ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_PYTHON_CHECK_FIELDS="1")
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"

# Parallel workers share the cores, and keep out of each other's ROS graphs.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["ROS_DOMAIN_ID"] = str((int(os.environ.get("ROS_DOMAIN_ID", 40)) + int(worker.removeprefix("gw"))) % 100)

# Where test/interfaces/build.py puts control_msgs. It comes last, so that a real ROS's own wins.
INTERFACES = str(Path(sys.prefix, "test_interfaces"))
sys.path.append(INTERFACES)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), INTERFACES]))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Spreads the files of test/ros, which mostly wait, among those that compute. So workers keep the cores busy."""
    folder, place = Path(__file__).parent / "ros", {}
    for is_ros in (True, False):
        paths = [item.path for item in items if (item.path.parent == folder) == is_ros]
        for index, path in enumerate(paths):
            place.setdefault(path, index / len(paths))
    items.sort(key=lambda item: (place[item.path], item.path))


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each rig, benchmark and round of training collects garbage, and need not walk all of torch and pytest."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def brief_latency(monkeypatch):
    """`dpa eval` samples each variant's latency for a fixed time, which this clock makes short."""
    clock = SimpleNamespace(perf_counter=lambda: 1000 * time.perf_counter())
    monkeypatch.setattr("dpa_ros.pusht.evaluate.evaluation.time", clock)


@pytest.fixture(autouse=True)
def seeded_torch():
    """torch seeds itself by chance, so a test's `randn` would differ from run to run."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session", autouse=bool(os.environ.get("DPA_TEST_MULTIPROCESSORS")))
def small_gpu():
    """With DPA_TEST_MULTIPROCESSORS set, the tests see the GPU as `unet_bench --multiprocessors` does."""
    from dpa_ros.engine.cuda.small_gpu import confined
    from dpa_ros.engine.select import resolve_device

    with confined(resolve_device("cuda"), int(os.environ["DPA_TEST_MULTIPROCESSORS"])):
        yield


@pytest.fixture
def without_control_msgs(monkeypatch, tmp_path_factory):
    """From here on its import fails, as with the wheels alone, in this process and in those that it starts."""
    for name in ("control_msgs", "control_msgs.action", "control_msgs.msg"):
        monkeypatch.setitem(sys.modules, name, None)
    folder = tmp_path_factory.mktemp("hidden")
    (folder / "control_msgs.py").write_text("raise ModuleNotFoundError('hidden by a test', name='control_msgs')")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(scope="session")
def shared():
    """Recorded data and golden checkpoints, which are not part of the repository."""
    folder = Path(os.environ.get("DPA_TEST_DATA", SHARED))
    if not folder.is_dir():
        pytest.skip(f"no reference data at {folder}; set DPA_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cpu_kernels():
    """Skips where the cpu engine has no compiler or processor. A build that fails is a failure."""
    from machine import need_engine

    from dpa_ros.engine.cpu.library import find_compiler, native_instruction_set

    need_engine("cpu")
    return native_instruction_set(), find_compiler()


@pytest.fixture
def rig():
    from ros_rig import Rig  # here, since it imports rclpy

    with Rig() as rig:
        yield rig
