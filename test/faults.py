"""Faults for a simulated world, and a random schedule of them."""

import numpy as np

from dpa_ros.control.status import Cause, State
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
    "blocked": lambda world, on: switch(world.arm, "blocked", on),
    "speed": lambda world, on: world.change(speed=0.2 if on else 1.0),
    "deactivate": lambda world, on: world.supervisor.deactivate() if on else world.supervisor.activate(),
    "reset": lambda world, on: on and world.supervisor.reset(),
}
# What takes the controller's has_state to get past exactly.
NETWORK_FAULTS = {
    "commands cut": lambda world, on: switch(world.down, "is_cut", on),
    "has_state cut": lambda world, on: switch(world.state_wire, "is_cut", on),
    "network cut": lambda world, on: [switch(wire, "is_cut", on) for wire in (world.down, world.up, world.state_wire)],
}


def operations(random, limits, teleoperate):
    """What an operator does. `limits()` draws some new ones, and `teleoperate(world)` moves the arm."""

    def take_over(world, on):
        if on:
            world.supervisor.pause()
            teleoperate(world.run(random.choice([0, 0.02, 0.1, 1])))  # mostly with no wait for the brake

    return {
        "pause": lambda world, on: on and world.supervisor.pause(),
        "take over": take_over,
        "episode": lambda world, on: world.supervisor.end() if on else world.supervisor.start(),
        "start": lambda world, on: on and world.supervisor.start(),
        "limits": lambda world, on: world.change(**limits()),
        "shadow": lambda world, on: world.change(shadow=on),
        "skill": lambda world, on: world.change(skill=str(random.choice(["default", *world.skills]))),
    }


def assert_goes_on(world):
    """With at most a resume, the policy runs and the command moves."""
    supervisor, command = world.supervisor, world.commands[-1]

    def moves():
        nonlocal command
        if supervisor.resume() or supervisor.state is not State.RUNNING:
            command = world.commands[-1]
        return np.abs(world.commands[-1] - command).max() > 0.02

    world.until(moves, 30)


def play(world, random, faults, rounds=4, longest=1):
    for name in random.choice(list(faults), rounds):
        world.run(random.uniform(0.05, longest))
        faults[name](world, True)
        world.run(random.choice([0.02, 0.15, 0.7]))
        faults[name](world, False)
        assert world.supervisor.status.stop is None or (
            world.cause and world.supervisor.status.stop.cause is not Cause.VALIDATOR
        ), world.cause
        world.run(random.uniform(0, 0.5), world.supervisor.resume)
        assert_goes_on(world)
    world.supervisor.deactivate()
    return world.run(2.5)
