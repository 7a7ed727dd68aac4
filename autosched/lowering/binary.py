"""Generating the host's and the device's code for a scheduled function."""

from collections.abc import Mapping
from dataclasses import replace

import tvm
from tvm import tirx
from tvm.tirx.build import split_host_device_mods

from autosched.errors import AutoschedError, ScheduleError, summary
from autosched.hardware import Hardware
from autosched.intrinsics import Intrinsic
from autosched.lowering.amdgcn import compile_amdgcn
from autosched.lowering.cuda.dependent import with_launches_tagged
from autosched.lowering.cuda.nvrtc import compile_cuda, cuda_module
from autosched.lowering.cuda.rereading import may_use_stale_loads, with_loads_named
from autosched.lowering.host.checks import resolve_addresses
from autosched.lowering.host.code import host_code_of
from autosched.lowering.host.entry import lower_entry
from autosched.lowering.host.probes import SWITCH, probes_of
from autosched.lowering.host.signature import Signature, parameters_of
from autosched.lowering.nests import full_target
from autosched.runtime.binary import Binary, Parameter, sized
from autosched.tir import symbolic

ENTRY = "autosched.entry"
"""The attribute by which a function asks for a symbol other than "main"."""


def compile_function(
    func: tirx.PrimFunc,
    hardware: Hardware,
    intrinsics: Mapping[str, Intrinsic],
    parts: Mapping[str, int] | None = None,
    signature: Signature | None = None,
    name: str = "main",
) -> Binary:
    """Needs no device. Given the part of each block, by name, it makes a probed binary."""
    name = str(func.attrs.get(ENTRY, name)) if name == "main" else name
    try:
        with full_target(hardware):
            probes = probes_of(func, parts) if parts else {}
            signature, domain = signature or Signature(parameters_of(func), []), symbolic.active()
            entry, size = lower_entry(func, hardware, intrinsics, probes, signature, False)
            parameters = (*signature.parameters, *([SWITCH] if probes else []))
            return replace(
                generate(entry.with_attr("global_symbol", name), parameters, hardware),
                workspace_bytes=size,
                probes=tuple(probes.values()),
                coverage=domain.coverage() if domain else None,
            )
    except AutoschedError:
        raise
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        raise ScheduleError(f"The schedule does not compile: {summary(error)}") from error


def generate(entry: tirx.PrimFunc, parameters: tuple[Parameter, ...], hardware: Hardware) -> Binary:
    """The code of a lowered entry function."""
    transform, name = tirx.transform, str(entry.attrs["global_symbol"])
    passes = [
        transform.ConvertSSA(),
        *([transform.AnnotateEntryFunc()] if name == "main" else []),
        transform.SplitHostDevice(),
        transform.MakePackedAPI(),
    ]
    module = tvm.transform.Sequential(passes)(tvm.IRModule({name: entry}))
    host, devices = split_host_device_mods(module)
    host = transform.BF16StorageLegalize()(transform.FP8StorageLegalize()(host))
    host[name] = resolve_addresses(host[name])
    host = transform.LowerIntrin()(transform.LowerTVMBuiltin()(host))
    host_module, host_code = host_code_of(host, name, hardware)
    common = parameters, hardware, 0, host_code
    if not devices:
        return Binary(*common, source=host_code, entry=name)

    ((target, device),) = devices.items()
    if hardware.kind == "rocm":
        return Binary(*common, source=compile_amdgcn(device, target), entry=name)
    device = with_launches_tagged(transform.LowerIntrin()(device))
    device_module = cuda_module(device, target)
    if may_use_stale_loads(device_module.inspect_source()):
        device_module = cuda_module(with_loads_named(device), target)
    source = device_module.inspect_source()
    cubin = compile_cuda(source, str(target.attrs["arch"]))
    host_module.import_module(device_module)
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(host_module).numpy().tobytes()
    device_code = sized(b"cubin") + _launch_table(packed, source) + sized(cubin.code)
    return Binary(*common, source, device_code, cubin.registers, entry=name, spilled=cubin.spilled)


def _launch_table(packed: bytes, source: str) -> bytes:
    """TVM serialises a CUDA module as its kind, its size, its format, this table and its code."""
    tag, code = sized(b"cuda"), sized(source.encode())
    start = packed.index(tag) + len(tag) + 8
    if not (packed.startswith(tag, start) and packed.endswith(code)):
        raise ScheduleError("This TVM serialises CUDA modules in a way that is not known.")
    return packed[start + len(tag) : -len(code)]
