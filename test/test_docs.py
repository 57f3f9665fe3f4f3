"""The links, anchors, repository paths and parameters that the docs name all exist."""

import re
from pathlib import Path

import pytest

from dpa_ros.config.config_file import read_config
from dpa_ros.config.fields import parse
from dpa_ros.config.settings import NodeSettings
from dpa_ros.control.status import Cause

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# A path starts with a folder of one of these: `test/...`, `engine/...`, `cuda/...`.
BASES = [ROOT, ROOT / "dpa_ros", ROOT / "csrc", ROOT / "dpa_ros" / "engine"]
FOLDERS = {".ci", "config", "csrc", "docs", "dpa_ros", "launch", "scripts", "test"}
FOLDERS |= {path.name for base in BASES[1:] for path in base.iterdir() if path.is_dir()}
PATH = re.compile(rf"(?<![\w/.~$-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@each_page
def test_relative_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_named_paths_exist(page):
    paths = {path.rstrip("./") for path in PATH.findall(page.read_text())}
    assert [path for path in sorted(paths) if not any(any(base.glob(path)) for base in BASES)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("name", ["robot.md", "poses.md", "operating.md"])
def test_the_example_configs_have_only_real_parameters(name, tmp_path):
    blocks = re.findall(r"(?s)```yaml\n(?!controller_manager)(.*?)```", (ROOT / "docs" / name).read_text())
    assert blocks
    for block in blocks:
        (tmp_path / "robot.yaml").write_text(block)
        assert parse(NodeSettings, read_config(tmp_path / "robot.yaml")) != NodeSettings()


def test_troubleshooting_has_every_cause():
    rows = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs" / "troubleshooting.md").read_text())
    assert set(rows) - {"cause"} == {cause.value for cause in Cause}
