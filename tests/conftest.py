import os

import pytest
from hypothesis import HealthCheck, settings

from autosched.hardware.nvidia import has_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["AUTOSCHED_CACHE"] = "off"  # For fixtures that outlive a test.
os.environ["AUTOSCHED_CALIBRATION"] = os.devnull  # No file lies under it.


def pytest_collection_modifyitems(items):
    if not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def kernel_cache(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache of its own, which its subprocesses share."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("AUTOSCHED_CACHE", str(folder))
    return folder


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"
