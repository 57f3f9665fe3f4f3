"""`unet_bench` as a node: parameters in, results out on /diagnostics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile

from dpa_ros.bench.report import Report, row_name
from dpa_ros.bench.settings import DEFAULT_EVALS, MAX_EVALS, BenchSettings
from dpa_ros.config.fields import parse, setting
from dpa_ros.ros.parameters import Parameters
from dpa_ros.ros.process import ros_session
from dpa_ros.ros.topics import DIAGNOSTICS
from dpa_ros.spec import PRECISIONS
from dpa_ros.util.text import format_seconds


@dataclass(frozen=True)
class BenchParameters:
    """Each overrides the option of the same name, if it is given."""

    accelerated: bool = setting(BenchSettings.accelerated, "If false, time eager alone.")
    mode: str = setting(BenchSettings.mode, "What to measure.", choices=DEFAULT_EVALS)
    evals: int = setting(DEFAULT_EVALS[BenchSettings.mode], "Chunks to time, or episodes to play.", (1, MAX_EVALS))
    checkpoint: str = setting("", "A name, a path or a hub id, in place of the reference model.")
    device: str = setting(BenchSettings.device, "`auto`, `cpu`, `cuda` or `cuda:N`.")
    precision: str = setting("fp16", "How our engines store the UNet's large layers.", choices=PRECISIONS)
    multiprocessors: int = setting(0, "Play a small card with so many of the GPU's; 0 takes it whole.", (0, 1024))


class BenchNode(Node):
    """It never spins, so that nothing competes with what is timed, and hence offers no parameter services."""

    def __init__(self, settings: BenchSettings) -> None:
        super().__init__(
            "unet_bench", automatically_declare_parameters_from_overrides=True, start_parameter_services=False
        )
        given = Parameters(self, BenchParameters).given
        given.pop("use_sim_time", None)  # what is timed is real
        checked = asdict(parse(BenchParameters, given))
        changes = {name: checked[name] for name in given}
        if "precision" in changes:
            changes["precisions"] = (changes.pop("precision"),)
        if changes.get("multiprocessors") == 0:
            changes["multiprocessors"] = None
        self.settings = replace(settings, **changes)
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._diagnostics = self.create_publisher(DiagnosticArray, DIAGNOSTICS, latched)

    def publish(self, report: Report) -> None:
        """Sends a status for each row and each failure, and gives listeners a moment to take them."""
        name, statuses = self.get_fully_qualified_name(), []
        for row in report.rows:
            status = DiagnosticStatus(name=f"{name}: {row_name(row)}", hardware_id=report.hardware)
            status.message = f"{report.benchmark}: {format_seconds(row['median_seconds'])}"
            status.values = [KeyValue(key=key, value=str(value)) for key, value in row.items()]
            statuses.append(status)
        statuses += [DiagnosticStatus(level=DiagnosticStatus.ERROR, name=name, message=why) for why in report.failures]
        message = DiagnosticArray(status=statuses)
        message.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(message)
        self._diagnostics.wait_for_all_acked(Duration(seconds=2))


@contextmanager
def bench_node(settings: BenchSettings, arguments: Sequence[str]) -> Iterator[BenchNode]:
    with ros_session(arguments):
        node = BenchNode(settings)
        try:
            yield node
        finally:
            node.destroy_node()
