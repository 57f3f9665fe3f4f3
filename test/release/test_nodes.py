"""Started with the configs of each release, each node has the parameters, topics and services that it had."""

import pytest

pytest.importorskip("rclpy")

from release.nodes import NODES, started
from release.surface import lacking, recorded


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_its_parameters_with_their_types_and_values_and_its_topics_and_services(name):
    released = recorded("nodes.json")[name]
    with started(NODES[name]) as probe:
        assert lacking(released.pop("parameters"), probe.parameters()) == []
        probe.wait(lambda: not lacking(released, probe.graph()))  # for discovery
        assert lacking(released, probe.graph()) == []


def test_the_benchmark_takes_its_parameters_and_publishes_its_rows():
    parameters = "-p accelerated:=false -p mode:=latency-eval -p evals:=3 -p checkpoint:=converted -p device:=cpu"
    with started(f"unet_bench --ros-args {parameters}") as probe:
        row = probe.first_status()
    assert row.keys() >= recorded("latency-eval.json")["rows"][0].keys()
    assert (row["model"], row["engine"], row["evals"]) == ("converted", "eager", "3")
