"""Every form of a rotation, against SciPy's own spelling of it."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

from dpa_ros.config import rotations
from dpa_ros.config.rotations import ROTATION_FORMS

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")
RANDOM = np.random.default_rng(0)
AXES = np.vstack([np.eye(3), rotations.normalised(RANDOM.normal(size=(5, 3)))])
ANGLES = (0, 1e-12, 1e-6, np.pi / 2, -np.pi / 2, np.pi - 1e-7, np.pi, np.pi + 1e-7, 5)
ORDINARY = Rotation.from_quat(RANDOM.normal(size=(200, 4)))
AWKWARD = Rotation.from_rotvec([axis * angle for axis in AXES for angle in ANGLES])


def by_scipy(name, turns):
    if name.startswith("euler"):
        return turns.as_euler(name[-3:] if "fixed" in name else name[-3:].upper())
    quaternions = turns.as_quat() * np.sign(turns.as_quat()[:, 3:])
    return {
        "rotation_6d": turns.as_matrix()[:, :2].reshape(-1, 6),
        "rotation_vector": turns.as_rotvec(),
        "quaternion_xyzw": quaternions,
        "quaternion_wxyz": quaternions[:, [3, 0, 1, 2]],
    }[name]


def assert_same(quaternions, turns):
    np.testing.assert_allclose(np.linalg.norm(quaternions, axis=-1), 1, atol=1e-12)
    assert (Rotation.from_quat(quaternions) * turns.inv()).magnitude().max() < 1e-6  # SciPy's, at gimbal lock


@pytest.mark.parametrize("name", ROTATION_FORMS)
def test_a_form_is_scipys_whatever_the_quaternions_sign(name):
    form, expected = ROTATION_FORMS[name], by_scipy(name, ORDINARY)
    for sign in (1, -1):
        np.testing.assert_allclose(form.write(sign * ORDINARY.as_quat()), expected, atol=1e-9)
    assert_same(form.read(expected), ORDINARY)


@pytest.mark.parametrize("name", ROTATION_FORMS)
def test_a_form_and_its_aliases_come_back_near_zero_pi_and_gimbal_lock(name):
    form = ROTATION_FORMS[name]
    locked = Rotation.from_euler("xyz", [[0.3, np.pi / 2, -1], [2, -np.pi / 2, 0.5]])
    for turns in (AWKWARD, locked, ORDINARY):
        assert_same(form.read(form.write(turns.as_quat())), turns)
    for alias in form.aliases(form.write(ORDINARY.as_quat())):
        assert_same(form.read(alias), ORDINARY)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ["rotation_6d", "rotation_vector", "quaternion_wxyz", "euler_moving_zyx"])
def test_any_leading_axes_are_taken_and_a_networks_nan_stays_nan(name):
    form = ROTATION_FORMS[name]
    for shape in ((), (0,), (2, 3)):
        quaternions = np.broadcast_to(ORDINARY[0].as_quat(), (*shape, 4))
        assert form.read(form.write(quaternions)).shape == (*shape, 4)
    assert np.isnan(form.write(form.read(np.full((2, form.size), np.nan)))).all()


def test_of_a_networks_rows_the_first_keeps_its_direction():
    quaternion = ROTATION_FORMS["rotation_6d"].read(np.array([0, 2.0, 0, -0.5, 0.3, 0]))
    np.testing.assert_allclose(Rotation.from_quat(quaternion).as_matrix()[:2], [[0, 1, 0], [-1, 0, 0]], atol=1e-12)


@pytest.mark.parametrize(
    ("name", "trained", "expected"),
    [
        ("rotation_vector", [3.1, 0, 0], [3.2, 0, 0]),
        ("rotation_vector", [-3.1, 0, 0], [3.2 - 2 * np.pi, 0, 0]),
        ("euler_fixed_xyz", [3.1, 0, 0], [3.2, 0, 0]),
        ("quaternion_xyzw", [1, 0, 0, 0], [np.sin(1.6), 0, 0, np.cos(1.6)]),
        ("quaternion_xyzw", [-1, 0, 0, 0], [-np.sin(1.6), 0, 0, -np.cos(1.6)]),
    ],
)
def test_a_tool_that_points_down_is_written_as_in_training(name, trained, expected):
    form, trained = ROTATION_FORMS[name], np.array(trained)
    values = form.write(Rotation.from_rotvec([[3.2, 0, 0]]).as_quat())
    np.testing.assert_allclose(form.within(values, trained - 0.2, trained + 0.2), [expected], atol=1e-9)


@pytest.mark.parametrize("name", [name for name in ROTATION_FORMS if name.startswith("euler")])
def test_euler_angles_come_back_as_training_wrote_them_on_either_side_of_gimbal_lock(name):
    form, angles = ROTATION_FORMS[name], np.random.default_rng(0).uniform(-np.pi, np.pi, (200, 3))
    np.testing.assert_allclose(form.within(form.write(form.read(angles)), angles, angles), angles, atol=1e-6)


def test_the_algebra_is_scipys():
    first, second, points = ORDINARY[:100], ORDINARY[100:], np.random.default_rng(1).normal(size=(100, 3))
    a, b = first.as_quat(), second.as_quat()
    assert_same(rotations.multiply(a, b), first * second)
    np.testing.assert_allclose(rotations.rotate(a, points), first.apply(points), atol=1e-12)
    np.testing.assert_allclose(rotations.angle_between(a, b), (first.inv() * second).magnitude(), atol=1e-9)
    for index in range(10):
        between = Slerp([0, 1], Rotation.from_quat([a[index], b[index]]))([0.3])
        assert_same(rotations.slerp(a[[index]], -b[[index]], 0.3), between)
    path = rotations.continuous(a)
    assert_same(path, first)
    assert ((path[1:] * path[:-1]).sum(axis=1) >= 0).all()
