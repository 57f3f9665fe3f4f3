"""Finding a config's topics in a bag, whose names are absolute."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from dpa_ros.errors import InputError
from dpa_ros.observe.feeds import COMPRESSED_IMAGE, IMAGE, Feed
from dpa_ros.util.text import printable

logger = logging.getLogger(__name__)

_LISTED_TOPICS = 20


class BagTopics:
    def __init__(self, types: Mapping[str, str], feeds: Sequence[Feed]) -> None:
        """`types` has each topic with a message. The node's namespace is taken to be the one that has the inputs."""
        self._types = types
        spaces = {"/".join(topic.split("/")[:depth]) for topic in types for depth in range(1, topic.count("/") + 1)}
        found = {space: {self._input(feed, space) for feed in feeds} - {None} for space in sorted(spaces | {""})}
        best = [space for space, topics in found.items() if len(topics) == max(map(len, found.values()))]
        self._namespace = best[0]
        if self._namespace and len(best) > 1:
            raise InputError(
                printable(f"the bag has the config's topics under both {best[0]} and {best[1]}; ")
                + "write them in full in the config, starting with /"
            )

    def of_input(self, feed: Feed) -> str:
        if (topic := self._input(feed, self._namespace)) is None:
            wanted = _resolved(feed.topic, self._namespace)
            if wanted in self._types:
                raise InputError(
                    printable(f"{wanted} in the bag is a {self._types[wanted]}, and must be a {feed.type}")
                )
            kinds = (IMAGE, COMPRESSED_IMAGE) if feed.type in (IMAGE, COMPRESSED_IMAGE) else (feed.type,)
            alike = ", ".join([name for name, kind in self._types.items() if kind in kinds][:_LISTED_TOPICS])
            cure = (
                f"in the config, name one of {alike}" if alike else f"it has no {feed.type} at all, so record it again"
            )
            raise InputError(printable(f"the bag has no message on {wanted}; {cure}"))
        if topic != _resolved(feed.topic, self._namespace):
            logger.warning("The bag has no %s, so %s is read in its place", feed.topic, printable(topic))
        return topic

    def of_type(self, topic: str, kind: str) -> str | None:
        topic = _resolved(topic, self._namespace)
        return topic if self._types.get(topic) == kind else None

    def _input(self, feed: Feed, namespace: str) -> str | None:
        """People often record only the compressed twin of a camera's topic."""
        topic = _resolved(feed.topic, namespace)
        choices = [(topic, feed.type)] + [(f"{topic}/compressed", COMPRESSED_IMAGE)] * (feed.type == IMAGE)
        return next((name for name, kind in choices if self._types.get(name) == kind), None)


def _resolved(topic: str, namespace: str) -> str:
    if topic.startswith("/"):
        return topic
    return f"{namespace}/policy_node{topic[1:]}" if topic.startswith("~") else f"{namespace}/{topic}"
