"""The Python API, commands and launch files of the releases."""

from pathlib import Path

import pytest
from release import program, surface
from release.surface import as_json, lacking, recorded


def test_a_program_sees_what_it_saw():
    today = as_json(program.main("pretrained_model", surface.observation))
    assert lacking(recorded("program.json"), today, 5e-3) == []


def test_every_command_takes_its_arguments_with_the_same_defaults_and_needs_no_others():
    released, today = recorded("commands.json"), surface.commands()
    # On purpose: it is still 0.005 in fp16, and int8 has its own.
    assert lacking(released, today) == ["/dpa verify/--tolerance/default is gone"]
    for command, arguments in released.items():
        assert {name for name, usage in today[command].items() if "required" in usage} == {
            name for name, usage in arguments.items() if "required" in usage
        }


def test_every_launch_argument_is_there_with_the_same_default():
    pytest.importorskip("launch_ros")
    assert lacking(recorded("launch.json"), surface.launch_arguments(Path(__file__).parents[2] / "launch")) == []


def test_the_comparison_allows_additions_only():
    released = {"kept": [1.0, {"a": 1}], "gone": 1, "changed": 1.0, "retyped": 1, "shorter": [1, 2]}
    today = {"kept": [1.001, {"a": 1, "new": 2}], "changed": 1.1, "retyped": True, "shorter": [1]}
    assert [fault.split()[0] for fault in lacking(released, today, 0.01)] == [
        "/gone",
        "/changed",
        "/retyped",
        "/shorter",
    ]
