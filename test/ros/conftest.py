import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """For config/example_arm.yaml."""
    from factories import random_model
    from robots import example_spec

    from dpa_ros.checkpoint.native import save_native

    folder = tmp_path_factory.mktemp("arm") / "policy"
    save_native(random_model(example_spec()), folder)
    return folder
