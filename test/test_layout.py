"""The package's layers: a module imports only from the rows above its own."""

import ast
import functools
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import dpa_ros

PACKAGE = Path(dpa_ros.__file__).parent
ROWS = [
    {"errors"},
    {"util"},
    {"spec"},
    {"config", "model"},
    {"observe", "init"},
    {"control", "mock"},
    {"check"},
    {"checkpoint"},
    {"engine"},
    {"policy"},
    {"record"},
    {"pusht"},
    {"replay"},
    {"bench"},
    {"ros"},
    {"cli"},
    {"__init__", "__main__"},
]
ROW_OF = {part: index for index, row in enumerate(ROWS) for part in row}
MODULES = sorted(PACKAGE.rglob("*.py"))


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


@functools.cache
def imports(path):
    """Dotted names that a file imports anywhere, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which hides its layer"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def importers_of(is_wanted):
    return {part_of(path) for path in MODULES if any(is_wanted(name.split(".")[0]) for name in imports(path))}


def test_every_part_has_a_row():
    assert {part_of(path) for path in MODULES} == set(ROW_OF)


def test_modules_import_only_from_rows_above():
    wrong = []
    for path in MODULES:
        own = part_of(path)
        for name in imports(path):
            top, part, *_ = [*name.split("."), ""]
            if top == "dpa_ros" and part in ROW_OF and part != own and ROW_OF[part] >= ROW_OF[own]:
                wrong.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert wrong == []


def test_the_mock_robot_shares_no_code_with_what_it_checks():
    used = [name for path in (PACKAGE / "mock").glob("*.py") for name in imports(path)]
    assert [name for name in used if name.startswith(("dpa_ros.control", "dpa_ros.observe"))] == []


def test_only_ros_imports_ros():
    assert importers_of(lambda name: name == "rclpy" or name.endswith(("_msgs", "_srvs", "_interfaces"))) == {"ros"}


def test_one_file_touches_rclpys_private_parts():
    def pries(node):
        if not isinstance(node, ast.Attribute):
            return False
        is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
        return node.attr == "handle" or (node.attr.startswith("_") and not node.attr.endswith("__") and not is_own)

    files = [path for path in MODULES if part_of(path) == "ros"]
    assert [path.name for path in files if any(map(pries, ast.walk(ast.parse(path.read_text()))))] == ["compat.py"]


def test_the_light_parts_need_no_torch():
    light = {"errors", "util", "spec", "config", "observe", "control", "init", "check", "mock"}
    assert not importers_of(lambda name: name == "torch") & light
    assert not [name for path in (PACKAGE / "pusht/sim").glob("*.py") for name in imports(path) if "torch" in name]


def test_the_production_node_needs_no_tool():
    tools = ("dpa_ros.pusht", "dpa_ros.bench", "dpa_ros.ros.tools", "dpa_ros.ros.mock")
    reached, waiting = set(), ["dpa_ros.ros.policy.node"]
    while waiting:
        reached.add(name := waiting.pop())
        stem = PACKAGE.parent.joinpath(*name.split("."))
        files = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.exists()]
        used = {module for file in files for full in imports(file) for module in (full, full.rpartition(".")[0])}
        waiting += [module for module in used - reached if module.startswith("dpa_ros.")]
    assert "dpa_ros.config.pusht" in reached and [name for name in reached if name.startswith(tools)] == []


@pytest.mark.parametrize("library", ["torchvision", "diffusers", "pygame", "shapely", "cv_bridge", "lerobot", "dill"])
def test_heavy_libraries_are_not_used_at_run_time(library):
    assert importers_of(lambda name: name == library) == set()


@pytest.mark.parametrize("command", ["main", "unet_bench"])
def test_help_loads_neither_torch_nor_ros(command):
    script = (
        f"import sys; from dpa_ros.cli.{command} import main\n"
        "try: main(['--help'])\n"
        "except SystemExit: print('loaded:', sorted({'torch', 'rclpy'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True)
    assert output.splitlines()[-1] == "loaded: []"


def test_the_manifest_has_the_version_and_every_ros_dependency():
    manifest = ElementTree.parse(Path(__file__).parents[1] / "package.xml").getroot()
    assert manifest.findtext("version") == dpa_ros.__version__
    used = {name.split(".")[0] for path in MODULES for name in imports(path)}
    messages = {name for name in used if name.endswith(("_msgs", "_srvs", "_interfaces"))}
    assert messages <= {element.text for element in manifest.iter("exec_depend")}
