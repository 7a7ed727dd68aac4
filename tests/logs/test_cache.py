import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from tvm import te, tirx

import autosched
from autosched.hardware import describe
from autosched.intrinsics.catalog import SHIPPED
from autosched.lowering import cache
from autosched.lowering.cache import cached, intrinsics_in
from autosched.lowering.digest import digest
from tests.logs.test_replay import FORMAT_1, product
from tests.support import programs

SECOND_PROCESS = f"""
import hashlib, autosched.lowering.binary
from autosched.intrinsics.catalog import SHIPPED
from autosched.lowering.digest import digest
from tests.support import programs
autosched.lowering.binary.lower_entry = autosched.lowering.binary.compile_cuda = None
log = {str(FORMAT_1 / "hopper.jsonl")!r}
kernel = autosched.build(programs.EXAMPLES["primes"].func, "nvidia/nvidia-h100", log=log)
print(digest([kernel._binary.device_code, SHIPPED]))
"""


def is_remembered(*key):
    made = []
    assert cached(key, lambda: made.append(1) or "kernel") == "kernel"
    return not made


def test_a_second_process_compiles_nothing():
    func = programs.EXAMPLES["primes"].func
    kernel = autosched.build(func, "nvidia/nvidia-h100", log=FORMAT_1 / "hopper.jsonl")
    printed = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS], text=True)
    assert printed.strip() == digest([kernel._binary.device_code, SHIPPED])


def test_a_kernel_from_the_cache_is_right(log, kernel_cache):
    example = programs.EXAMPLES["softmax"]
    for _ in range(2):
        with pytest.warns(autosched.AutoschedWarning):
            example.check(autosched.build(example.func, "cpu", log=log))
    assert len(os.listdir(kernel_cache)) == 1


def _scaled(by):
    x = te.placeholder((4,), "float64")
    return te.create_prim_func([x, te.compute((4,), lambda i: x[i] * tirx.const(by, "float64"))])


def test_whatever_changes_the_code_changes_the_key(monkeypatch):
    cpu = describe("cpu")
    keys = [(product(), cpu), (product("XYZ"), cpu), (product(index="int64"), cpu)]
    keys += [(product(), replace(cpu, cores=99)), (product(), cpu, [["unroll", 1]])]
    keys += [(_scaled(0.1),), (_scaled(0.1 + 2e-17),)]
    assert not any(is_remembered(*key) for key in keys)
    assert is_remembered(product(), describe("cpu"))
    monkeypatch.setattr(cache, "_SOURCE", "edited")
    assert not is_remembered(*keys[0])


def test_a_plug_in_that_changes_under_its_name_is_compiled_again():
    def key(text, helper="return TEXT"):
        source = f"TEXT = {text!r}\ndef helper(): {helper}\ndef emit(c, a, b): return helper()"
        exec(source, module := {"__name__": "plug_in"})
        mine = replace(SHIPPED["nvidia.mma.float16"], name="mine", emit=module["emit"])
        return intrinsics_in([["annotate", "0", {"key": "mine"}]], SHIPPED | {"mine": mine})

    assert [each.name for each in key("a")] == ["mine"]
    keys = [key("a"), key("b"), key("a", "return TEXT * 2"), key("a")]
    assert [is_remembered(each) for each in keys] == [False, False, False, True]
    unknowable = key("a", "return open(TEXT).read()")
    assert not is_remembered(unknowable) and not is_remembered(unknowable)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x.replace(b"kernel", b"kennel")])
def test_a_corrupt_entry_is_replaced(kernel_cache, damage):
    is_remembered(1)
    (entry,) = kernel_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_remembered(1), is_remembered(1)] == [False, True]


def test_a_cache_that_is_off_unwritable_or_full_costs_a_compile(kernel_cache, monkeypatch):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    try:
        outcomes = [is_remembered(1), is_remembered(1)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcomes == [False, False] and not os.listdir(kernel_cache)
    (kernel_cache / "file").touch()
    for setting in ("off", kernel_cache / "file" / "folder"):
        monkeypatch.setenv(cache.VARIABLE, str(setting))
        assert not is_remembered(1) and not is_remembered(1)


def test_it_lives_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv(cache.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    is_remembered(1)
    assert len(os.listdir(tmp_path / "autosched")) == 1


def test_the_least_recently_used_make_room(kernel_cache, monkeypatch):
    (kernel_cache / "notes.txt").write_text("x" * 1000)
    for key in (1, 2):
        is_remembered(key)
    entries = list(kernel_cache.glob("*.kernel"))
    for entry in entries:
        os.utime(entry, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * entries[0].stat().st_size)
    assert [is_remembered(key) for key in (1, 3, 1, 3, 2)] == [True, False, True, True, False]
    assert len(os.listdir(kernel_cache)) == 3


def test_writers_at_once_never_see_half_an_entry(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 300_000)

    def get(n):
        return cached([n % 5], lambda: bytes([n % 5]) * 100_000) == bytes([n % 5]) * 100_000

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(get, range(100)))
