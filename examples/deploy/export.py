"""Writes matmul.so, whose `matmul` multiplies m×32 by 32×48, for any m."""

from tvm import te

import autosched

func = autosched.workloads.matmul(te.var("m"), 48, 32, "float32")
autosched.export({"matmul": autosched.build(func, "cpu", shapes={"m": [16]})}, "matmul.so")
