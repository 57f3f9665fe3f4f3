import os

import pytest


@pytest.fixture(params=["emulator", "gpu"])
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """racecheck slows a block that works far more than one that polls, which would give up on it."""
    if os.environ.get("DPA_TEST_SANITIZER"):
        monkeypatch.setattr("dpa_ros.engine.cuda.pipeline.SPIN_LIMIT", 1 << 27)
