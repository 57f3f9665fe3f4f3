"""The policy that ships with the package."""

from dpa_ros import load_policy
from dpa_ros.checkpoint import BUNDLED
from dpa_ros.pusht.evaluate.play import run_episodes


def test_it_is_small_and_samples_with_ddim_10():
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) <= 15 * 2**20
    spec = load_policy(accelerated=False).spec
    assert [item.name for item in spec.inputs] == ["image", "agent_pos"]
    assert (spec.sampler.kind, spec.sampler.steps) == ("ddim", 10)


def test_it_finishes_what_the_demonstrations_leave_short():
    # Rounding differs between machines and sends an episode astray now and then, so two may fail.
    episodes = run_episodes(load_policy(seed=0), range(2, 10), max_steps=200)
    assert sum(episode.result.success for episode in episodes) >= 6
