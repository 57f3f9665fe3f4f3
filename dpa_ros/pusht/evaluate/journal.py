"""The episodes that an unfinished evaluation has played, a line each, so that the same command can go on."""

from __future__ import annotations

import base64
import json
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from dpa_ros.pusht.evaluate.experiment import Played, Variant
from dpa_ros.pusht.sim.score import EpisodeResult
from dpa_ros.util.files import cache_folder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Journal:
    """`key` names the evaluation: it must change with anything that could change a result."""

    def __init__(self, key: str) -> None:
        self.path = cache_folder() / "eval" / f"{key}.v{FORMAT_VERSION}.jsonl"
        self._writable = True

    def read(self) -> dict[Variant, dict[int, Played]]:
        found: dict[Variant, dict[int, Played]] = defaultdict(dict)
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # a line cut short is an episode to play again
                entry = json.loads(line)
                chunks = np.frombuffer(base64.b64decode(entry["chunks"]), "<f4").reshape(entry["shape"])
                result = EpisodeResult(**entry["result"])
                found[Variant(**entry["variant"])][result.seed] = Played(result, chunks)
        return found

    def add(self, variant: Variant, played: Played) -> None:
        if not self._writable:
            return
        entry = {
            "variant": asdict(variant),
            "result": asdict(played.result),
            "shape": played.chunks.shape,
            "chunks": base64.b64encode(played.chunks.astype("<f4").tobytes()).decode(),
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"\n{json.dumps(entry)}")  # the break comes first, to close a line that was cut short
        except OSError as error:
            self._writable = False
            logger.warning("This run cannot be resumed (%s); set DPA_CACHE to a folder that can be written", error)

    def remove(self) -> None:
        if self.path.exists():
            self.path.unlink(missing_ok=True)
