"""The links, anchors and repository paths that the docs name all exist."""

import re
from pathlib import Path

import pytest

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
