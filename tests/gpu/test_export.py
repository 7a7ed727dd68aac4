"""Exported libraries on the device.

Without a C compiler, AUTOSCHED_EXPORTED names a folder that tests/support/exported.py filled.
"""

import os
from pathlib import Path

import pytest

from tests.support import exported

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def call():
    with exported.deployed("cuda") as call:
        yield call


@pytest.mark.parametrize("kind", exported.KINDS)
def test_a_library_runs_with_tvm_ffi_alone(kind, call, tmp_path):
    built = os.environ.get("AUTOSCHED_EXPORTED")
    path = Path(built or tmp_path) / f"{kind}.so"
    if not built:
        exported.kernel_for(kind, "cuda").export(path)
    exported.check(kind, path, call)
