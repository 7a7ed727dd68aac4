"""Under `uv run`, Ray is kept from uploading the working folder."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
import ray
from ray._private import worker
from ray._private.runtime_env import uv_runtime_env_hook as uv
from autosched.measure.distributed.cluster import _open_session

uv._get_uv_run_cmdline, uv.hook = lambda: ["uv", "run"], lambda _: {"working_dir": "."}
ray.init = lambda *_, **__: print(bool(worker._maybe_modify_runtime_env(None, False)))
_open_session(ray, "auto")
ray.init()
"""


@pytest.mark.slow
@pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray")
def test_our_session_goes_without_the_hook_and_the_users_own_keeps_it():
    """In a process of its own, since Ray reads its settings once. No session is opened."""
    environment = {x: y for x, y in os.environ.items() if x != "RAY_ENABLE_UV_RUN_RUNTIME_ENV"}
    said = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert said.split() == ["False", "True"]
