"""A data set's `meta/info.json`: its rate, its features and where its files are. Reading it needs no extra."""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dpa_ros.checkpoint.config import Config
from dpa_ros.checkpoint.importers.lerobot_run import INFO
from dpa_ros.errors import InputError
from dpa_ros.spec import ImageInput, PolicySpec, VectorInput
from dpa_ros.util.text import printable

ACTION = "action"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"  # where info.json names none
_PLACEHOLDER = re.compile(r"\{(\w+)(:0?\d?d)?\}")
# What Stanford's code and the bundled policy call LeRobot's features.
_ALIASES = {"agent_pos": "observation.state"}


@dataclass(frozen=True)
class DatasetFeature:
    key: str
    dtype: str
    size: int
    names: tuple[str, ...]  # one for each value of a vector, or empty

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")


@dataclass(frozen=True)
class DatasetInfo:
    root: Path
    version: str
    rate: float
    features: Mapping[str, DatasetFeature]
    episodes_a_chunk: int
    video_path: str
    robot_type: str

    def video_file(self, **values: int | str) -> Path:
        def filled(match: re.Match[str]) -> str:
            return format(values[match[1]], (match[2] or "")[1:])

        try:
            path = _PLACEHOLDER.sub(filled, self.video_path)
        except (KeyError, ValueError, TypeError):
            raise InputError(
                f"{INFO} has the path {self.video_path!r}, which does not fit {self.version}; mend it"
            ) from None
        return self.file(path)

    def file(self, path: str) -> Path:
        # Links are followed, since the hub's cache is made of them.
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise InputError(f"it names the file {path!r}, which is not inside the data set's folder; mend that")
        return self.root / path

    def action_for(self, spec: PolicySpec) -> DatasetFeature:
        return self._sized(self._named(ACTION, [ACTION], is_camera=False), spec.action_dim)

    def feature_for(self, item: ImageInput | VectorInput) -> DatasetFeature:
        keys = [item.name, f"observation.{item.name}", f"observation.images.{item.name}", _ALIASES.get(item.name, "")]
        feature = self._named(item.name, keys, is_camera=isinstance(item, ImageInput))
        return feature if isinstance(item, ImageInput) else self._sized(feature, item.size)

    def _named(self, name: str, keys: list[str], *, is_camera: bool) -> DatasetFeature:
        fitting = {key: feature for key, feature in self.features.items() if feature.is_camera == is_camera}
        if found := [fitting[key] for key in keys if key in fitting]:
            return found[0]
        others = [key for key in fitting if is_camera or key.startswith(("observation", ACTION))]
        raise InputError(
            f"the checkpoint needs the {'camera' if is_camera else 'vector'} {name!r}, and it has only {others[:20]}; "
            "give a data set with the features that the policy was trained on"
        )

    def _sized(self, feature: DatasetFeature, size: int) -> DatasetFeature:
        if feature.size != size:
            raise InputError(
                f"its {feature.key!r} has {feature.size} values, and the checkpoint's has {size}; "
                "give a data set of the robot that the policy was trained for"
            )
        return feature


def root_of(path: Path) -> Path | None:
    """The data set that `path` is, or whose `meta` or `meta/info.json` it is."""
    path = path.absolute()
    places = (path, *(root for root in path.parents[:2] if path in (root / "meta", root / INFO)))
    return next((place for place in places if (place / INFO).is_file()), None)


def read_info(root: Path) -> DatasetInfo:
    info = Config.read(root / INFO)
    if not (version := info.text("codebase_version")).startswith(("v2.", "v3.")):
        raise InputError(f"its format is {version!r}, and dpa_ros reads v2 and v3; convert it with LeRobot")
    if not 0 < (rate := info.number("fps")) <= 1000:
        raise InputError(f"{info.full_name('fps')} must be above 0 and at most 1000, not {rate:g}")
    table = info.table("features")
    features = {key: _feature(key, table.table(key)) for key in table.names()}
    video_path, robot_type = info.text("video_path", None) or _VIDEO_PATH, str(info.value("robot_type", None) or "")
    return DatasetInfo(root, version, rate, features, max(info.integer("chunks_size", 1000), 1), video_path, robot_type)


def _feature(key: str, entry: Config) -> DatasetFeature:
    shape = entry.value("shape")
    size = math.prod(shape) if isinstance(shape, list) and all(type(side) is int for side in shape) else 0
    names = entry.value("names", None)
    # Older data sets group them, as {"motors": [...]} or [[...]], and some map each name to its column.
    if isinstance(names, dict):
        is_index = all(type(column) is int for column in names.values())
        names = sorted(names, key=names.__getitem__) if is_index else list(names.values())
    groups = names if isinstance(names, list) else []
    flat = tuple(name for group in groups for name in (group if isinstance(group, list) else [group]))
    is_named = len(flat) == size and all(isinstance(name, str) and name for name in flat)
    return DatasetFeature(key, entry.text("dtype"), size, flat if is_named else ())


@contextmanager
def reading(root: Path) -> Iterator[None]:
    """Names the data set in each error of the block."""
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(printable(f"cannot use the data set {root}: {error}")) from None


def need_readers(*modules: str) -> None:
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise InputError(f"reading its episodes needs the `dataset` extra; pip install {' '.join(missing)}")
