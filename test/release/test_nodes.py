"""Started with the configs of each release, each node has the parameters, topics and services that it had."""

import pytest

pytest.importorskip("rclpy")

from release.nodes import NODES, started
from release.surface import lacking, recorded

# CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {
    "/seam was 'string guide', and is 'string hold'",
    "/max_tracking_error was 'double inf', and is 'double 0.3'",
    "/poses.hand.max_tracking_error was 'double inf', and is 'double 0.1'",
    "/poses.hand.max_angular_tracking_error was 'double inf', and is 'double 0.5'",
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_its_parameters_with_their_types_and_values_and_its_topics_and_services(name):
    released = recorded("nodes.json")[name]
    with started(NODES[name]) as probe:
        assert set(lacking(released.pop("parameters"), probe.parameters())) <= CHANGED_DEFAULTS
        probe.wait(lambda: not lacking(released, probe.graph()))  # for discovery
        assert lacking(released, probe.graph()) == []


def test_the_benchmark_takes_its_parameters_and_publishes_its_rows():
    parameters = "-p accelerated:=false -p mode:=latency-eval -p evals:=3 -p checkpoint:=converted -p device:=cpu"
    with started(f"unet_bench --ros-args {parameters}") as probe:
        row = probe.first_status()
    assert row.keys() >= recorded("latency-eval.json")["rows"][0].keys()
    assert (row["model"], row["engine"], row["evals"]) == ("converted", "eager", "3")
