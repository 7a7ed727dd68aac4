"""Workspace on an NVIDIA GPU, as two native packed functions that a kernel's host code calls.

Memory comes from a stream-ordered pool, or from the graph while its stream is being captured. A
small call would spend as long on that as on a launch, so a stream keeps a slot of memory between
calls: what one call queues is over before what the next one queues begins. A slot is busy while a
call is queueing, since two threads may share a stream.
"""

TAKE, GIVE_BACK = "autosched_take_workspace", "autosched_give_back_workspace"
"""take(device, bytes) gives a pointer; give_back(device, pointer) follows the last launch."""
SLOTS, SLOT_BYTES = 16, 8 << 20

_DRIVER = (
    "cuCtxGetCurrent", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuStreamIsCapturing",
    "cuStreamGetId", "cuMemPoolCreate", "cuMemPoolSetAttribute", "cuMemAllocFromPoolAsync",
    "cuMemAllocAsync", "cuMemFreeAsync",
)  # fmt: skip
_OUT_OF_MEMORY = 2


def workspace_code(host_code: str, driver: str = "libcuda.so.1") -> str:
    """LLVM IR for the machine that the host code is for. It links to no CUDA library."""
    texts = {
        "driver": driver,
        "memory_error": "MemoryError",
        "no_memory": "The GPU has no room for the kernel's workspace.",
        "runtime_error": "RuntimeError",
        "refused": "The CUDA driver gave no workspace. It must be version 12 or later.",
        **{f"{name}.name": name for name in _DRIVER},
    }
    lines = [line for line in host_code.splitlines()[:8] if line.startswith("target ")]
    lines += (f'@{n} = private constant [{len(x) + 1} x i8] c"{x}\\00"' for n, x in texts.items())
    lines += (f"@{name}.address = internal global ptr null" for name in _DRIVER)
    return "\n".join([*lines, _CODE])


def _call(result: str, name: str, arguments: str) -> str:
    return (
        f"%{result}.function = load ptr, ptr @{name}.address\n"
        f"  %{result} = call i32 %{result}.function({arguments})"
    )


_LOOK_UP = "\n  ".join(
    f"%found.{n + 1} = call i1 @look_up(i1 %found.{n}, ptr %library, ptr @{x}.name, "
    f"ptr @{x}.address)"
    for n, x in enumerate(_DRIVER)
)

_CODE = f"""
%Any = type {{ i32, i32, i64 }}
%Slot = type {{ ptr, i64, i32, i32 }} ; memory, its stream's unique number, device, busy

@mutex = internal global [16 x i64] zeroinitializer
@loaded = internal global i1 false
@slots = internal global [{SLOTS} x %Slot] zeroinitializer
@pools = internal global [256 x ptr] zeroinitializer

declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare ptr @TVMFFIEnvGetStream(i32, i32)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

define i32 @__tvm_ffi_{TAKE}(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
  %first = getelementptr %Any, ptr %arguments, i32 0, i32 2
  %second = getelementptr %Any, ptr %arguments, i32 1, i32 2
  %wide = load i64, ptr %first
  %device = trunc i64 %wide to i32
  %bytes = load i64, ptr %second
  %memory = getelementptr %Any, ptr %result, i32 0, i32 2
  call i32 @pthread_mutex_lock(ptr @mutex)
  %status = call i32 @take(i32 %device, i64 %bytes, ptr %memory)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  %ok = icmp eq i32 %status, 0
  br i1 %ok, label %taken, label %failed
taken:
  store i32 4, ptr %result ; an opaque pointer
  ret i32 0
failed:
  %full = icmp eq i32 %status, {_OUT_OF_MEMORY}
  %kind = select i1 %full, ptr @memory_error, ptr @runtime_error
  %message = select i1 %full, ptr @no_memory, ptr @refused
  call void @TVMFFIErrorSetRaisedFromCStr(ptr %kind, ptr %message)
  ret i32 -1
}}

define i32 @__tvm_ffi_{GIVE_BACK}(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
start:
  %first = getelementptr %Any, ptr %arguments, i32 0, i32 2
  %second = getelementptr %Any, ptr %arguments, i32 1, i32 2
  %wide = load i64, ptr %first
  %device = trunc i64 %wide to i32
  %memory = load ptr, ptr %second
  call i32 @pthread_mutex_lock(ptr @mutex)
  br label %look
look:
  %n = phi i32 [0, %start], [%following, %next]
  %slot = getelementptr %Slot, ptr @slots, i32 %n
  %held = load ptr, ptr %slot
  %same = icmp eq ptr %held, %memory
  br i1 %same, label %keep, label %next
next:
  %following = add i32 %n, 1
  %more = icmp ult i32 %following, {SLOTS}
  br i1 %more, label %look, label %free
keep:
  %busy = getelementptr %Slot, ptr %slot, i32 0, i32 3
  store i32 0, ptr %busy
  br label %done
free:
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  {_call("freed", "cuMemFreeAsync", "ptr %memory, ptr %stream")}
  br label %done
done:
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret i32 0
}}

define internal i32 @take(i32 %device, i64 %bytes, ptr %memory) {{
start:
  %capture = alloca i32
  %number = alloca i64
  %ready = call i1 @prepare(i32 %device)
  br i1 %ready, label %ask, label %refuse
refuse:
  ret i32 -1
ask:
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  store i32 1, ptr %capture
  {_call("asked", "cuStreamIsCapturing", "ptr %stream, ptr %capture")}
  %state = load i32, ptr %capture
  %either = or i32 %state, %asked
  %capturing = icmp ne i32 %either, 0
  br i1 %capturing, label %from_graph, label %measure
from_graph:
  {_call("in_graph", "cuMemAllocAsync", "ptr %memory, i64 %bytes, ptr %stream")}
  ret i32 %in_graph
measure:
  %small = icmp ule i64 %bytes, {SLOT_BYTES}
  br i1 %small, label %identify, label %unkept
identify:
  {_call("identified", "cuStreamGetId", "ptr %stream, ptr %number")}
  %own = load i64, ptr %number
  %known = icmp eq i32 %identified, 0
  br i1 %known, label %look, label %unkept
look:
  %n = phi i32 [0, %identify], [%following, %next]
  %slot = getelementptr %Slot, ptr @slots, i32 %n
  %its_stream = getelementptr %Slot, ptr %slot, i32 0, i32 1
  %its_device = getelementptr %Slot, ptr %slot, i32 0, i32 2
  %its_state = getelementptr %Slot, ptr %slot, i32 0, i32 3
  %held = load ptr, ptr %slot
  %unused = icmp eq ptr %held, null
  br i1 %unused, label %fill, label %compare
compare:
  %owner = load i64, ptr %its_stream
  %place = load i32, ptr %its_device
  %busy = load i32, ptr %its_state
  %same_stream = icmp eq i64 %owner, %own
  %same_device = icmp eq i32 %place, %device
  %idle = icmp eq i32 %busy, 0
  %ours = and i1 %same_stream, %same_device
  %usable = and i1 %ours, %idle
  br i1 %usable, label %claim, label %next
next:
  %following = add i32 %n, 1
  %more = icmp ult i32 %following, {SLOTS}
  br i1 %more, label %look, label %unkept
fill:
  %filled = call i32 @from_pool(i32 %device, i64 {SLOT_BYTES}, ptr %stream, ptr %memory)
  %fresh = load ptr, ptr %memory
  %got = icmp eq i32 %filled, 0
  br i1 %got, label %claim, label %unkept
claim:
  %claimed = phi ptr [%held, %compare], [%fresh, %fill]
  store ptr %claimed, ptr %slot
  store i64 %own, ptr %its_stream
  store i32 %device, ptr %its_device
  store i32 1, ptr %its_state
  store ptr %claimed, ptr %memory
  ret i32 0
unkept:
  %status = call i32 @from_pool(i32 %device, i64 %bytes, ptr %stream, ptr %memory)
  ret i32 %status
}}

define internal i32 @from_pool(i32 %device, i64 %bytes, ptr %stream, ptr %memory) {{
start:
  %properties = alloca {{ [4 x i32], [9 x i64] }}
  %made = alloca ptr
  %threshold = alloca i64
  %place = getelementptr ptr, ptr @pools, i32 %device
  %before = load ptr, ptr %place
  %missing = icmp eq ptr %before, null
  br i1 %missing, label %create, label %allocate
create:
  ; Pinned memory, with no handles, on this device.
  store {{ [4 x i32], [9 x i64] }} {{ [4 x i32] [i32 1, i32 0, i32 1, i32 0], \
[9 x i64] zeroinitializer }}, ptr %properties
  %location = getelementptr i32, ptr %properties, i32 3
  store i32 %device, ptr %location
  {_call("created", "cuMemPoolCreate", "ptr %made, ptr %properties")}
  %exists = icmp eq i32 %created, 0
  br i1 %exists, label %retain, label %refuse
refuse:
  ret i32 %created
retain:
  ; By default a pool hands its memory back at every synchronisation.
  %new = load ptr, ptr %made
  store ptr %new, ptr %place
  store i64 -1, ptr %threshold
  {_call("set", "cuMemPoolSetAttribute", "ptr %new, i32 4, ptr %threshold")}
  br label %allocate
allocate:
  %pool = load ptr, ptr %place
  {_call("status", "cuMemAllocFromPoolAsync", "ptr %memory, i64 %bytes, ptr %pool, ptr %stream")}
  ret i32 %status
}}

; Finds the driver's functions, and gives a thread that has no context the device's own.
define internal i1 @prepare(i32 %device) {{
start:
  %context = alloca ptr
  %is_loaded = load i1, ptr @loaded
  br i1 %is_loaded, label %ask, label %open
open:
  %library = call ptr @dlopen(ptr @driver, i32 2)
  %found.0 = icmp ne ptr %library, null
  {_LOOK_UP}
  store i1 %found.{len(_DRIVER)}, ptr @loaded
  br i1 %found.{len(_DRIVER)}, label %ask, label %refuse
refuse:
  ret i1 false
ask:
  store ptr null, ptr %context
  {_call("asked", "cuCtxGetCurrent", "ptr %context")}
  %current = load ptr, ptr %context
  %has_one = icmp ne ptr %current, null
  br i1 %has_one, label %done, label %adopt
adopt:
  {_call("retained", "cuDevicePrimaryCtxRetain", "ptr %context, i32 %device")}
  %primary = load ptr, ptr %context
  {_call("adopted", "cuCtxSetCurrent", "ptr %primary")}
  br label %done
done:
  ret i1 true
}}

define internal i1 @look_up(i1 %so_far, ptr %library, ptr %name, ptr %address) {{
  %function = call ptr @dlsym(ptr %library, ptr %name)
  store ptr %function, ptr %address
  %found = icmp ne ptr %function, null
  %all = and i1 %so_far, %found
  ret i1 %all
}}
"""
