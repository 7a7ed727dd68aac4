"""With the package installed: check the instruction, and compile a pipelined kernel with it."""

from tvm import te

import autosched

print(autosched.check_intrinsic("example.half_wgmma"))

a, b = (te.placeholder((4096, 1024), "float16", name) for name in "AB")
k = te.reduce_axis((0, 1024), "k")
c = te.compute((4096, 4096), lambda i, j: te.sum(a[i, k] * b[j, k], k), "C")
pins = {"copy_a": "tma", "copy_b": "tma", "cluster": 2, "store": "tma"}
func = te.create_prim_func([a, b, c])
(schedule,) = autosched.sample(func, "sm_90", 1, intrinsics="example.half_wgmma", **pins)
source = autosched.compile(schedule, "sm_90").source
assert "f16.f16.f16" in source and "multicast" in source
