"""Starts a node as a user does, in a process of its own, and asks the ROS graph what it offers."""

import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from rcl_interfaces.srv import GetParameters, ListParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter, parameter_value_to_python

import dpa_ros

_POLICY = "policy_node --ros-args -p accelerated:=false"
# Run in the folder of the release's files.
NODES = {
    "init_pusht": f"{_POLICY} -p config:=init_pusht.yaml",
    "init_arm_in_shadow": f"{_POLICY} -p config:=init_arm.yaml -p shadow:=true",
    "init_arm_with_raw_actions": f"{_POLICY} -p config:=init_arm.yaml -p action_space:=other",
    "example_arm": f"{_POLICY} -p config:=example_arm.yaml",
    "init_hand": f"{_POLICY} -p config:=0.2.0/init_hand.yaml",
    "two_skills": f"{_POLICY} -p config:=0.2.0/two_skills.yaml",
    "pusht_parameter_file": "policy_node --ros-args --params-file pusht.yaml -p accelerated:=false",
    "pusht_sim": "pusht_sim --ros-args --params-file pusht.yaml",
}
# These come and go with the ROS distribution.
_ROS_OWN = re.compile(r"rosout|parameter_events|type_description|get_transition_graph|_logger_levels|qos_overrides")
_WAITING_BENCH = Path(__file__).parents[1] / "waiting_bench.py"
_PATIENCE = 120  # seconds; only a failing test waits this long


class Probe:
    def __init__(self, stack):
        self._process = None
        stack.callback(self._end)  # after the probe, since Fast DDS can deadlock when it sees a publisher go
        context = rclpy.Context()
        rclpy.init(args=[], context=context)
        stack.callback(context.try_shutdown)
        self.namespace = f"/release_{uuid.uuid4().hex[:8]}"
        self.node = rclpy.create_node("probe", context=context, namespace=self.namespace)
        stack.callback(self.node.destroy_node)
        self._executor = SingleThreadedExecutor(context=context)
        self._executor.add_node(self.node)
        stack.callback(self._executor.shutdown)

    def start(self, command_line):
        self.name, *arguments = command_line.split()
        remaps = [f"__ns:={self.namespace}", "/clock:=global/clock", "/diagnostics:=global/diagnostics"]
        paths = [str(Path(dpa_ros.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        program = [_WAITING_BENCH] if self.name == "unet_bench" else ["-m", f"dpa_ros.cli.{self.name}"]
        self._process = subprocess.Popen(
            [sys.executable, *program, *arguments, *(w for r in remaps for w in ("-r", r))],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"},
        )

    def _end(self):
        if self._process is None:
            return
        self._process.terminate()  # a kill would leave its shared memory for the next node to stumble on
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        self._process.kill()
        self._process.wait()

    def wait(self, is_done, seconds=_PATIENCE):
        end = time.monotonic() + seconds
        while not is_done() and time.monotonic() < end:
            assert not self._process.poll(), f"{self.name} failed"
            self._executor.spin_once(timeout_sec=0.05)
        return is_done()

    def call(self, kind, service, **request):
        client = self.node.create_client(kind, f"{self.name}/{service}")
        assert self.wait(client.service_is_ready), f"{self.name} has no service {service}"
        for _ in range(_PATIENCE // 3):  # a reply is lost if the server has not yet discovered its client
            future = client.call_async(kind.Request(**request))
            if self.wait(future.done, 3):
                return future.result()
        raise TimeoutError(f"{self.name}/{service} does not answer")

    def parameters(self):
        """Each one's type and value, as text."""
        names = [
            name for name in self.call(ListParameters, "list_parameters").result.names if not _ROS_OWN.search(name)
        ]
        values = self.call(GetParameters, "get_parameters", names=names).values
        return {
            name: f"{Parameter.Type(value.type).name.lower()} {parameter_value_to_python(value)}".replace(
                f"{Path.cwd()}/", ""
            )
            for name, value in sorted(zip(names, values, strict=True))
        }

    def graph(self):
        # A node's services can answer before the graph has its name, and until then these queries raise.
        assert self.wait(lambda: (self.name, self.namespace) in self.node.get_node_names_and_namespaces())
        queries = {
            "publishes": self.node.get_publisher_names_and_types_by_node,
            "hears": self.node.get_subscriber_names_and_types_by_node,
            "serves": self.node.get_service_names_and_types_by_node,
        }
        return {
            role: {
                name.removeprefix(f"{self.namespace}/").removeprefix("global"): types
                for name, types in query(self.name, self.namespace)
                if not _ROS_OWN.search(name)
            }
            for role, query in queries.items()
        }

    def first_status(self):
        received = []
        self.node.create_subscription(DiagnosticArray, "global/diagnostics", received.append, 10)
        assert self.wait(lambda: received), f"{self.name} publishes no diagnostics"
        return {pair.key: pair.value for pair in received[0].status[0].values}


@contextmanager
def started(command_line):
    with ExitStack() as stack:
        probe = Probe(stack)
        probe.start(command_line)
        if probe.name == "policy_node":
            assert probe.call(GetState, "get_state").current_state.id == State.PRIMARY_STATE_ACTIVE
        yield probe
