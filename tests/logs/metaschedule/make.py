"""Writes databases.tar.xz with the pinned TVM's MetaSchedule. It takes minutes and needs no GPU.

python -m tests.logs.metaschedule.make

`tuned` is a real search on a CPU. The others hold sampled traces with made-up times: 10 µs for a
workload's first, 20 µs for its second, and so on.
"""

import importlib
import tarfile
import tempfile
from pathlib import Path

from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from autosched import workloads


def tune(folder):
    ms.tune_tir(
        workloads.matmul(64, 48, 32, "float32"),
        Target({"kind": "llvm", "num-cores": 2}),
        str(folder),
        max_trials_global=4,
        num_trials_per_iter=4,
        cost_model="random",
        strategy="replay-trace",
        seed=1,
        num_tuning_cores=1,
        builder=ms.builder.LocalBuilder(max_workers=1, timeout_sec=600),
    )


def sample(folder, func, target, count):
    folder.mkdir(exist_ok=True)
    database = ms.database.JSONDatabase(work_dir=str(folder))
    how = {"space_generator": "post-order-apply", "search_strategy": "replay-trace"}
    context = ms.TuneContext(func, target=target, rand_state=1, num_threads=1, **how)
    context.pre_tuning(max_trials=count, num_trials_per_iter=count)
    workload = database.commit_workload(context.mod)
    for number, each in enumerate(context.generate_measure_candidates(), 1):
        fields = each.sch.trace, workload, [1e-5 * number], target, each.args_info
        database.commit_tuning_record(ms.database.TuningRecord(*fields))


def make(root):
    importlib.import_module("tvm.s_tir.tensor_intrin")
    tune(root / "tuned")
    cpu = Target({"kind": "llvm", "num-cores": 2, "mcpu": "znver3"})
    sample(root / "cpu", workloads.conv2d(1, 8, 8, 8, 8, dtype="float32"), cpu, 8)
    sample(root / "cpu", workloads.rms_norm(4, 256, "float32"), cpu, 8)
    packed = workloads.matmul(64, 48, 32, "float32", "nt").with_attr("layout_free_buffers", [1])
    sample(root / "cpu", packed, cpu, 3)
    gpu = Target("nvidia/nvidia-a100")
    sample(root / "cuda", workloads.matmul(64, 48, 32, "float32"), gpu, 6)
    sample(root / "cuda", workloads.softmax(8, 256, "float32"), gpu, 6)
    sample(root / "wmma", workloads.matmul(128, 128, 64, "float16"), gpu, 10)
    sample(root / "wmma", workloads.matmul(100, 72, 60, "float16", "nt"), gpu, 4)
    sample(root / "wmma", workloads.conv2d(1, 8, 8, 16, 16), gpu, 4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(root := Path(scratch))
        with tarfile.open(Path(__file__).with_name("databases.tar.xz"), "w:xz") as archive:
            for path in sorted(root.glob("*/database_*.json")):
                archive.add(path, path.relative_to(root))
