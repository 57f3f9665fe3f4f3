"""Joints of one name on several arms: `left/waist` is the joint `waist` of the topics in the namespace `left`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dpa_ros.config.settings import ControllerSettings


def spellings(joint: str, topic: str | None = None) -> Iterator[str]:
    """The full name, then what is left of it without each namespace: all of them, or those that hold `topic`."""
    yield joint
    words = joint.strip("/").split("/")
    for split in range(1, len(words)):
        if topic is None or f"/{'/'.join(words[:split])}/" in f"/{topic}":
            yield "/".join(words[split:])


class JointNames:
    """A name with a slash may also be the driver's own, so commands spell a joint as its readings did."""

    def __init__(self, joints: Sequence[str]) -> None:
        self._spelt_as: dict[str, set[str]] = {joint: set() for joint in joints}
        self._by_topic: dict[str, dict[str, str]] = {}

    def read(self, topic: str, name: str) -> str | None:
        """The config's joint that a JointState on `topic` calls `name`, if there is one."""
        if topic not in self._by_topic:
            # On left/joint_states, `waist` is `left/waist` even if the config has a plain `waist` too.
            joints = sorted(self._spelt_as, key=len)
            self._by_topic[topic] = {spelt: joint for joint in joints for spelt in spellings(joint, topic)}
        if (joint := self._by_topic[topic].get(name)) is not None:
            self._spelt_as[joint].add(name)
        return joint

    def at(self, controller: ControllerSettings) -> tuple[str, ...]:
        """The names under which a controller knows its joints. Ask anew for each command: readings settle them."""
        names = []
        for joint in controller.joints:
            *_, local = spellings(joint, controller.topic)
            spelt_as = self._spelt_as[joint]
            names.append(local if local in spelt_as or not spelt_as else max(spelt_as, key=len))
        # One topic for both arms, such as the shadow chunk's, must tell them apart.
        return tuple(names) if len(set(names)) == len(names) else controller.joints
