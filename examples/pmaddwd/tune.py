import numpy as np

import autosched

print(autosched.check_intrinsic("example.pmaddwd"))

func = autosched.workloads.matmul(128, 128, 128, "int16", "nt")
result = autosched.tune(func, "cpu", trials=4, intrinsics=["example.pmaddwd"])
print(f"{result.latency * 1e6:.0f} microseconds")

kernel = autosched.build(func, "cpu")
a, b = np.random.default_rng(0).integers(-1000, 1000, (2, 128, 128), "int16")
c = np.empty((128, 128), "int32")
kernel(a, b, c)
assert (c == a.astype("int32") @ b.T).all()
