"""docs/reference.md against what the nodes declare."""

import re
import runpy

import pytest

pytest.importorskip("rclpy")

from pose_world import HAND, Reaching
from rclpy.parameter import Parameter
from robots import ARM, ROOT
from ros_rig import Rig

from dpa_ros.config.fields import declarations
from dpa_ros.config.settings import NodeSettings
from dpa_ros.ros.tools.pusht_node import PushTNode, SimSettings

PAGE = ROOT / "docs" / "reference.md"
TABLES = {"policy_node": NodeSettings, "pusht_sim": SimSettings}
TYPES = {bool: "bool", int: "int", float: "double", str: "string"}
ROS_OWN = re.compile(r"rosout|parameter|transition|~/get_|~/change_state")


def type_name(value):
    return f"{TYPES[type(value[0] if value else '')]}[]" if isinstance(value, tuple) else TYPES[type(value)]


def shown(value):
    if isinstance(value, tuple):
        return f"[{', '.join(map(shown, value))}]"
    return str(value).lower().replace("inf", ".inf") if value != "" else '""'


def parameter_table(kind):
    rows = [
        f"| `{name}` | {type_name(item.default)} | `{shown(item.default)}` | {item.allowed} | {item.description} |"
        for name, item in declarations(kind).items()
    ]
    return "\n".join(["| Parameter | Type | Default | Allowed | Meaning |", "|---|---|---|---|---|", *rows])


def section(heading):
    return PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def interfaces(node):
    """(name, type) of each topic and service, as the page writes them."""
    found = [(item.topic_name, item.msg_type) for item in (*node.publishers, *node.subscriptions)]
    found += [(node.resolve_service_name(item.srv_name), item.srv_type) for item in node.services]
    rows = set()
    for name, kind in found:
        name = name.replace(node.get_fully_qualified_name(), "~").removeprefix(f"{node.get_namespace()}/")
        name = f"/{name}" if name in ("clock", "diagnostics") else re.sub("(seen|path)/.*", r"\1/<name>", name)
        if not ROS_OWN.search(name):
            rows.add((name, f"{kind.__module__.partition('.')[0]}/{kind.__name__}"))
    return rows


def documented(heading):
    return set(re.findall(r"(?m)^\| `(\S+)` \| `(\w+/\w+)` \|", section(heading)))


@pytest.mark.parametrize("heading", TABLES)
def test_the_parameter_tables_are_the_declarations(heading):
    table = parameter_table(TABLES[heading])
    assert f"\n\n{table}\n\n" in section(heading) + "\n", f"the table should read:\n{table}"


def test_the_policy_nodes_topics_services_and_diagnostics():
    found = set()
    for changes in ({}, {"shadow": True}, {"action_space": "other"}):
        with Rig() as rig:
            assert rig.start(**changes)
            found |= interfaces(rig.node)
            keys = {key.partition(" ")[0] for key in rig.until_status("waiting")} - {"message", "level"}
    with Rig() as rig:
        assert rig.start(Reaching(), ARM | HAND, shadow=True)
        found |= {(name, kind) for name, kind in interfaces(rig.node) if name.startswith("~")}
    assert found == documented("policy_node")
    assert keys <= set(re.findall(r"`(\w+)", section("policy_node").split("### Diagnostics")[1].split("###")[0]))


def test_the_simulators_topics():
    with Rig() as rig:
        node = rig.add(PushTNode(parameter_overrides=[Parameter("mode", value="lockstep")], **rig.options))
        assert interfaces(node) == documented("pusht_sim")


@pytest.mark.parametrize("name", ["policy.launch.py", "pusht_sim.launch.py"])
def test_the_launch_arguments(name):
    pytest.importorskip("launch_ros")
    description = runpy.run_path(ROOT / "launch" / name)["generate_launch_description"]()
    (row,) = [line for line in section("Launch files").splitlines() if line.startswith(f"| `{name}`")]
    assert {item.name for item in description.get_launch_arguments()} == set(re.findall(r"`(\w+)`", row.split("|")[2]))
