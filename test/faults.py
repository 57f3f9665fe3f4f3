"""Faults for a simulated world, and a random schedule of them."""

import numpy as np

from dpa_ros.control.stops import Cause
from dpa_ros.util.clock import SECOND


def switch(world, name, on):
    setattr(world, name, on)


# What goes wrong outside the controller: each has a beginning and an end.
FAULTS = {
    "camera": lambda world, on: switch(world, "camera_on", not on),
    "joints": lambda world, on: switch(world, "joints_on", not on),
    "nan": lambda world, on: on and world.joints(world.now + world.skew, positions=[np.nan] * 3),
    "bad reading": lambda world, on: on and world.joints(world.now + world.skew, positions=[45.0] * 3),
    "slow inference": lambda world, on: switch(world, "delay", on * 2 * SECOND),
    "nan actions": lambda world, on: switch(world.policy, "tamper", lambda rows: rows * (np.nan if on else 1)),
    "wild actions": lambda world, on: switch(world.policy, "tamper", lambda rows: rows + on * 3 * np.sin(1e4 * rows)),
    "deactivate": lambda world, on: world.loop.deactivate() if on else world.loop.activate(),
    "reset": lambda world, on: on and world.loop.reset(),
}
# What takes the controller's reports to get past exactly.
NETWORK_FAULTS = {
    "commands cut": lambda world, on: switch(world.down, "is_cut", on),
    "reports cut": lambda world, on: switch(world.report_wire, "is_cut", on),
    "link cut": lambda world, on: [switch(wire, "is_cut", on) for wire in (world.down, world.up, world.report_wire)],
}


def operations(random, limits, teleoperate):
    """What an operator does. `limits()` draws some new ones, and `teleoperate(world)` moves the arm."""

    def take_over(world, on):
        if on:
            world.loop.pause()
            teleoperate(world.run(random.choice([0, 0.02, 0.1, 1])))  # mostly with no wait for the brake

    return {
        "pause": lambda world, on: on and world.loop.pause(),
        "take over": take_over,
        "episode": lambda world, on: world.loop.end() if on else world.loop.start(),
        "start": lambda world, on: on and world.loop.start(),
        "limits": lambda world, on: world.change(**limits()),
        "shadow": lambda world, on: world.change(shadow=on),
        "skill": lambda world, on: world.change(skill=str(random.choice(["default", *world.skills]))),
    }


def play(world, random, faults, rounds=4, longest=1):
    for name in random.choice(list(faults), rounds):
        world.run(random.uniform(0.05, longest))
        faults[name](world, True)
        world.run(random.choice([0.02, 0.15, 0.7]))
        faults[name](world, False)
        assert world.loop.stop is None or (world.cause and world.loop.stop.cause is not Cause.GATE), world.cause
        world.run(random.uniform(0, 0.5), world.loop.resume)
    world.loop.deactivate()
    return world.run(2.5)
