"""A URDF as people write it gives its limits, or one clear line."""

import math
import random

import pytest
from robots import make_arm

from dpa_ros.config.urdf import UrdfLimits, read_limits
from dpa_ros.errors import InputError

LIMIT = '<limit lower="-1" upper="2" velocity="3" effort="1"/>'
FREE = UrdfLimits()


def joint(inside=LIMIT, kind="revolute", name="elbow"):
    return f'<joint name="{name}" type="{kind}"><parent link="a"/>{inside}</joint>'


@pytest.fixture
def read(tmp_path):
    def read(body, head='<?xml version="1.0"?>\n', encoding="utf-8", tail="</robot>", **options):
        (tmp_path / "arm.urdf").write_text(f'{head}<robot name="arm">\n{body}\n{tail}', encoding)
        return read_limits(tmp_path / "arm.urdf", ["elbow"], **options)["elbow"]

    return read


@pytest.mark.parametrize(
    "junk",
    [
        '<gazebo><sensor:camera name="a"/><plugin filename="lib.so">a && b &nbsp;</plugin></gazebo>',
        "<!-- ------ the arm -- mind it ------ -->",
        f"<!-- {joint(LIMIT.replace('2', '9'))} -->",
        f"<gazebo><![CDATA[</gazebo>{joint(LIMIT.replace('2', '9'))}]]></gazebo>",
        '<ros2_control><joint name="elbow"><limit lower="${x}"/></joint></ros2_control>',
        '<transmission><joint name="elbow"/>\x0c</transmission><xacro:include filename="$(find a)/b.xacro"/>',
        joint('<limit lower="${-pi}"/>', name="knee") + joint("", name="knee") + "<joint/>",
        joint(),
    ],
)
def test_unused_parts_cannot_block_it(read, junk):
    assert read(junk + joint()) == read(joint() + junk) == (-1, 2, 3, False)


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("UTF-8", "utf-8-sig"), ("UTF-8", "cp1252"), ("UTF-8", "utf-16"), ("UTF-16", "utf-8"), ("GB2312", "gb2312")],
)
def test_encodings_and_a_comment_above_the_declaration(read, declared, encoding):
    head = f'\r\n<!-- ±90° -->\r\n<?xml version="1.0" encoding="{declared}"?>\r\n<!DOCTYPE robot>'
    try:
        assert read(joint(), head, encoding) == (-1, 2, 3, False)
    except InputError as error:  # older builds of libxml2 give up at a byte that is no UTF-8
        assert not encoding.startswith("utf") and "in UTF-8" in str(error)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (joint(LIMIT + '<safety_controller soft_lower_limit="-0.5" soft_upper_limit="5"/>'), (-0.5, 2, 3, False)),
        (joint(LIMIT + '<safety_controller soft_lower_limit="0" soft_upper_limit="0"/>'), (-1, 2, 3, False)),
        (joint(LIMIT + '<safety_controller k_velocity="10"/>'), (-1, 2, 3, False)),
        (joint(LIMIT + '<xacro:insert_block name="origin"/>'), (-1, 2, 3, False)),
        (joint("<limit upper = ' 4e-2 '\n velocity='0'></limit>", "prismatic"), (0, 0.04, math.inf, False)),
        (joint('<limit lower="${-pi}" velocity="3"/>', "continuous"), FREE._replace(speed=3, continuous=True)),
        (joint("", "continuous"), FREE._replace(continuous=True)),
        (joint(LIMIT + '<mimic joint="hip" multiplier="9"/>') + joint(name="hip"), (-1, 2, 3, False)),
        (
            joint('<mimic joint="hip" multiplier="-2" offset="1"/>', "continuous") + joint(name="hip"),
            (-3, 3, 6, False),
        ),
    ],
)
def test_limits(read, body, expected):
    assert read(body) == expected


@pytest.mark.parametrize(
    "body",
    [
        joint('<xacro:joint_limit upper="2"/>'),
        joint('<xacro:insert_block name="range"/>', "continuous"),
        joint(f'<xacro:if value="$(arg limited)">{LIMIT}</xacro:if>'),
        joint(LIMIT + '<xacro:if value="${safe}"><safety_controller soft_upper_limit="1"/></xacro:if>'),
        joint(LIMIT.replace("3", "${speed}")),
        joint(LIMIT.replace("2", "$(arg top)")),
        joint(kind="${kind}"),
        f'<xacro:macro name="arm">{joint()}</xacro:macro>' + joint(name="elbow_mount"),
    ],
)
def test_unexpanded_xacro_is_never_no_limit(read, body):
    with pytest.raises(InputError, match="expand a xacro file"):
        read(body, bounded=["elbow"])


@pytest.mark.parametrize(
    "body",
    [
        joint(""),
        joint('<limit effort="1" velocity="0"/>', "prismatic"),
        joint('<limit lower="0" upper="0" effort="0" velocity="0"/>'),
        joint('<limit lower="1" upper="-1"/>'),
        joint('<limits lower="-1" upper="1"/>'),
        joint('<mimic joint="elbow"/>'),
        joint("", "fixed"),
    ],
)
def test_a_joint_with_no_range_needs_one_from_the_config(read, body):
    with pytest.raises(InputError, match=r"no range .* per_joint\.elbow\.min and max"):
        read(body)
    assert read(body, bounded=["elbow"]) == FREE


@pytest.mark.parametrize(
    ("body", "tail", "reason"),
    [
        (joint(LIMIT.replace("2", "1,57")), "</robot>", "upper='1,57'.* decimal point"),
        (joint(LIMIT.replace("3", "nan")), "</robot>", "velocity='nan'"),
        (joint() + joint(LIMIT.replace("2", "9")), "</robot>", "2 times"),
        (joint(name="j1"), "</robot>", "its joints are 'j1'"),
        (joint()[:-8], "", "cut short"),
        (joint(LIMIT.replace('"3"', "3")), "</robot>", "on line 3"),
        (joint("<origin>" + LIMIT), "</robot>", "mismatch: origin .* on line 3"),
    ],
)
def test_mistakes_are_named(read, body, tail, reason):
    with pytest.raises(InputError, match=reason):
        read(body, tail=tail)


def test_an_entity_is_not_read_from_another_file(read, tmp_path):
    (other := tmp_path / "joint.xml").write_text(joint())
    with pytest.raises(InputError, match="no joint 'elbow'"):
        read("&other;", f'<!DOCTYPE robot [<!ENTITY other SYSTEM "{other}">]>')


def test_a_missing_file_is_named_once(tmp_path):
    with pytest.raises(InputError) as refusal:
        read_limits(tmp_path / "arm.urdf", ["elbow"])
    assert str(refusal.value) == f"cannot read the URDF {tmp_path / 'arm.urdf'}: No such file or directory"


def test_damage_gives_a_range_or_one_line(read):
    noise, outcomes = random.Random(0), set()
    for _ in range(400):
        text = list(f"<!-- a --><gazebo><![CDATA[b]]></gazebo>{joint()}")
        for _ in range(2):
            text[noise.randrange(len(text))] = noise.choice(["", "<", ">", '"', "<![", "&#", "\n", "\0", "<!--"])
        try:
            limits = read("".join(text))
            outcomes.add(-math.inf < limits.low < limits.high < math.inf or "unlimited")
        except InputError as error:
            outcomes.add("\n" in str(error) and "several lines")
    assert outcomes == {True, False}


def test_the_config_bounds_a_joint_and_observed_joints_need_no_limits(tmp_path):
    joints = joint(name="shoulder") + joint() + joint("", name="gripper") + joint("", "continuous", "wheel")
    (urdf := tmp_path / "arm.urdf").write_text(f"<robot>{joints}{joint('', name='lid')}</robot>")
    settings = {"urdf": str(urdf), "inputs.state.joints": ["wheel", "lid", "lamp"], "per_joint.gripper.min": 0}
    with pytest.raises(InputError, match=r"'gripper' .* no range"):
        make_arm(**settings)
    robot = make_arm(**settings, **{"per_joint.gripper.max": 0.04})
    assert robot.limits.high.tolist() == [2, 2, 0.04] and robot.continuous_joints == {"wheel"}
