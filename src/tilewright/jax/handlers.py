"""The native functions that XLA calls, one for CPUs and one for GPUs, and their table of programs.

A custom call has one attribute: a program's key, and then its scalars. The handler finds that
program, copies its frame to the stack, writes the scalars and the buffers' addresses there, and
executes the routine. So calls share nothing that changes, and any number may run at once.

The last result is scratch memory, which XLA plans like any other buffer.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import NamedTuple

import jax

from tilewright.errors import DeviceError
from tilewright.jax import interface, threads
from tilewright.jax.interface import GET_DEVICE, GET_STREAM, INTERNAL, NOT_FOUND
from tilewright.targets.cpu import executing, native
from tilewright.targets.cpu.dealing import Team
from tilewright.targets.cpu.threads import yielding_function
from tilewright.targets.routines import ALIGNMENT_BYTES, CONTEXT

TARGET = "tilewright"

_BUCKETS = 4096
_MESSAGE_BYTES = 256
_MESSAGES = {
    "unknown": "this process has not compiled the tilewright kernel of this call, for this device: "
    "an executable or a module that was saved elsewhere does not hold its code",
    "failure": "a tilewright kernel could not be launched: status %d (a CUresult if positive)",
}


class Record(NamedTuple):
    """A program on one device, as the words that a handler reads."""

    key_low: int
    key_high: int
    device: int
    frame: int  # the address of a new frame's words
    frame_words: int
    pointers: int  # that of a list of the words to which the frame's address is to be added
    pointer_count: int
    scratch_alignment_bytes: int
    # A CPU's team. The offsets are into the scratch memory.
    most_threads: int
    progress_offset_bytes: int
    staging_offset_bytes: int
    staging_stride_bytes: int


def _field(name: str) -> str:
    """Loads `%name` from `%program`, whose first word links it to the next in its bucket."""
    return (
        f"%{name}.field = getelementptr i64, ptr %program, i64 {1 + Record._fields.index(name)} "
        f"%{name} = load i64, ptr %{name}.field"
    )


def _source() -> str:
    texts = "\n".join(
        f'@{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"'
        for name, text in _MESSAGES.items()
    )
    team = "\n  ".join(
        f"%team.{name} = getelementptr i64, ptr %team, i64 {n} store i64 %{name}, ptr %team.{name}"
        for n, name in enumerate(Team._fields)
    )
    return f"""{executing.source()}{interface.SOURCE}{threads.SOURCE}{texts}
@buckets = internal global [{_BUCKETS} x ptr] zeroinitializer
declare i32 @snprintf(ptr, i64, ptr, ...)

define internal ptr @bucket(i64 %key) {{
  %number = urem i64 %key, {_BUCKETS}
  %bucket = getelementptr ptr, ptr @buckets, i64 %number
  ret ptr %bucket
}}

; One thread at a time adds, while any others search.
define void @add(ptr %program) {{
  {_field("key_low")}
  %bucket = call ptr @bucket(i64 %key_low)
  %others = load ptr, ptr %bucket
  store ptr %others, ptr %program
  store atomic ptr %program, ptr %bucket release, align 8
  ret void
}}

define internal {{ ptr, i64 }} @attribute(ptr %call) {{
  %field = getelementptr %Call, ptr %call, i64 0, i32 7, i32 5
  %attributes = load ptr, ptr %field
  %first = load ptr, ptr %attributes
  %array = load %Array, ptr %first
  %words = extractvalue %Array %array, 2
  %count = extractvalue %Array %array, 1
  %with_words = insertvalue {{ ptr, i64 }} undef, ptr %words, 0
  %both = insertvalue {{ ptr, i64 }} %with_words, i64 %count, 1
  ret {{ ptr, i64 }} %both
}}

define internal ptr @find(ptr %call, i64 %wanted_device) {{
entry:
  %attribute = call {{ ptr, i64 }} @attribute(ptr %call)
  %words = extractvalue {{ ptr, i64 }} %attribute, 0
  %key = load [2 x i64], ptr %words, align 1
  %low = extractvalue [2 x i64] %key, 0
  %high = extractvalue [2 x i64] %key, 1
  %bucket = call ptr @bucket(i64 %low)
  br label %look
look:
  %link = phi ptr [%bucket, %entry], [%program, %compare]
  %program = load atomic ptr, ptr %link acquire, align 8
  %is_end = icmp eq ptr %program, null
  br i1 %is_end, label %done, label %compare
compare:
  {_field("key_low")}
  {_field("key_high")}
  {_field("device")}
  %same_low = icmp eq i64 %key_low, %low
  %same_high = icmp eq i64 %key_high, %high
  %same_device = icmp eq i64 %device, %wanted_device
  %same_key = and i1 %same_low, %same_high
  %same = and i1 %same_key, %same_device
  br i1 %same, label %done, label %look
done:
  ret ptr %program
}}

define internal i64 @address(ptr %buffers, i64 %number) {{
  %list_field = getelementptr %Buffers, ptr %buffers, i64 0, i32 4
  %list = load ptr, ptr %list_field
  %entry = getelementptr ptr, ptr %list, i64 %number
  %buffer = load ptr, ptr %entry
  %field = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %address = load i64, ptr %field
  ret i64 %address
}}

define internal i64 @count(ptr %buffers) {{
  %field = getelementptr %Buffers, ptr %buffers, i64 0, i32 2
  %count = load i64, ptr %field
  ret i64 %count
}}

; Writes the buffers' addresses from %start on, and gives the word after them.
define internal ptr @write_addresses(ptr %buffers, ptr %start) {{
entry:
  %count = call i64 @count(ptr %buffers)
  br label %look
look:
  %number = phi i64 [0, %entry], [%next, %write]
  %word = getelementptr i64, ptr %start, i64 %number
  %more = icmp slt i64 %number, %count
  br i1 %more, label %write, label %done
write:
  %address = call i64 @address(ptr %buffers, i64 %number)
  store i64 %address, ptr %word
  %next = add i64 %number, 1
  br label %look
done:
  ret ptr %word
}}

define internal i64 @scratch(ptr %call, ptr %program) {{
  {_field("scratch_alignment_bytes")}
  %results = getelementptr %Call, ptr %call, i64 0, i32 6
  %count = call i64 @count(ptr %results)
  %last = sub i64 %count, 1
  %address = call i64 @address(ptr %results, i64 %last)
  %negated = sub i64 0, %address
  %mask = sub i64 %scratch_alignment_bytes, 1
  %gap = and i64 %negated, %mask
  %aligned = add i64 %address, %gap
  ret i64 %aligned
}}

define internal ptr @run(ptr %call, ptr %program, i64 %context) {{
entry:
  %message = alloca [{_MESSAGE_BYTES} x i8]
  {_field("frame")}
  {_field("frame_words")}
  {_field("pointers")}
  {_field("pointer_count")}
  %own = alloca i64, i64 %frame_words, align {ALIGNMENT_BYTES}
  %own_address = ptrtoint ptr %own to i64
  %new = inttoptr i64 %frame to ptr
  %frame_bytes = mul i64 %frame_words, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %own, ptr %new, i64 %frame_bytes, i1 false)
  %list = inttoptr i64 %pointers to ptr
  br label %look
look:
  %number = phi i64 [0, %entry], [%next, %relocate]
  %more = icmp slt i64 %number, %pointer_count
  br i1 %more, label %relocate, label %fill
relocate:
  %item = getelementptr i64, ptr %list, i64 %number
  %position = load i64, ptr %item
  %word = getelementptr i64, ptr %own, i64 %position
  %offset = load i64, ptr %word
  %pointer = add i64 %offset, %own_address
  store i64 %pointer, ptr %word
  %next = add i64 %number, 1
  br label %look
fill:
  %context_word = getelementptr i64, ptr %own, i64 {CONTEXT}
  store i64 %context, ptr %context_word
  %attribute = call {{ ptr, i64 }} @attribute(ptr %call)
  %words = extractvalue {{ ptr, i64 }} %attribute, 0
  %word_count = extractvalue {{ ptr, i64 }} %attribute, 1
  %given = getelementptr i64, ptr %words, i64 2
  %scalar_count = sub i64 %word_count, 2
  %scalar_bytes = mul i64 %scalar_count, 8
  %scalars = getelementptr i64, ptr %context_word, i64 1
  call void @llvm.memcpy.p0.p0.i64(ptr %scalars, ptr %given, i64 %scalar_bytes, i1 false)
  %bases = getelementptr i64, ptr %scalars, i64 %scalar_count
  %arguments = getelementptr %Call, ptr %call, i64 0, i32 5
  %results = getelementptr %Call, ptr %call, i64 0, i32 6
  %middle = call ptr @write_addresses(ptr %arguments, ptr %bases)
  %end = call ptr @write_addresses(ptr %results, ptr %middle)
  %last = getelementptr i64, ptr %end, i64 -1
  %scratch = call i64 @scratch(ptr %call, ptr %program)
  store i64 %scratch, ptr %last
  %status = call i32 @execute(ptr %own)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %failed
failed:
  call i32 (ptr, i64, ptr, ...) @snprintf(
      ptr %message, i64 {_MESSAGE_BYTES}, ptr @failure, i32 %status)
  %error = call ptr @new_error(ptr %call, ptr %message, i64 {INTERNAL})
  ret ptr %error
done:
  ret ptr null
}}

define ptr @on_cpu(ptr %call) {{
entry:
  %team = alloca [{len(Team._fields)} x i64]
  %is_handshake = call i1 @answers_handshake(ptr %call)
  br i1 %is_handshake, label %done, label %find
find:
  %program = call ptr @find(ptr %call, i64 0)
  %is_unknown = icmp eq ptr %program, null
  br i1 %is_unknown, label %refuse, label %gather
gather:
  {_field("most_threads")}
  {_field("progress_offset_bytes")}
  {_field("staging_offset_bytes")}
  {_field("staging_stride_bytes")}
  %threads = call i64 @usable_threads(ptr %call, i64 %most_threads)
  %scratch = call i64 @scratch(ptr %call, ptr %program)
  %progress = add i64 %scratch, %progress_offset_bytes
  %staging = add i64 %scratch, %staging_offset_bytes
  %fork = ptrtoint ptr @fork to i64
  %thread_number = add i64 0, 0
  %pool = ptrtoint ptr %call to i64
  %yield_core = ptrtoint ptr @tilewright_yield_core to i64
  {team}
  %context = ptrtoint ptr %team to i64
  %error = call ptr @run(ptr %call, ptr %program, i64 %context)
  ret ptr %error
refuse:
  %refusal = call ptr @new_error(ptr %call, ptr @unknown, i64 {NOT_FOUND})
  ret ptr %refusal
done:
  ret ptr null
}}

define ptr @on_cuda(ptr %call) {{
entry:
  %is_handshake = call i1 @answers_handshake(ptr %call)
  br i1 %is_handshake, label %done, label %ask_device
ask_device:
  %device = call {{ ptr, i64 }} @ask_context(ptr %call, i64 {GET_DEVICE}, i64 28, i64 0, ptr null)
  %no_device = extractvalue {{ ptr, i64 }} %device, 0
  %has_device = icmp eq ptr %no_device, null
  br i1 %has_device, label %ask_stream, label %done
ask_stream:
  %stream = call {{ ptr, i64 }} @ask_context(ptr %call, i64 {GET_STREAM}, i64 32, i64 0, ptr null)
  %no_stream = extractvalue {{ ptr, i64 }} %stream, 0
  %has_stream = icmp eq ptr %no_stream, null
  br i1 %has_stream, label %find, label %done
find:
  %ordinal = extractvalue {{ ptr, i64 }} %device, 1
  %program = call ptr @find(ptr %call, i64 %ordinal)
  %is_unknown = icmp eq ptr %program, null
  br i1 %is_unknown, label %refuse, label %launch
launch:
  %context = extractvalue {{ ptr, i64 }} %stream, 1
  %failure = call ptr @run(ptr %call, ptr %program, i64 %context)
  br label %done
refuse:
  %refusal = call ptr @new_error(ptr %call, ptr @unknown, i64 {NOT_FOUND})
  br label %done
done:
  %error = phi ptr [null, %entry], [%no_device, %ask_device], [%no_stream, %ask_stream],
      [%failure, %launch], [%refusal, %refuse]
  ret ptr %error
}}
"""


@cache
def _library() -> native.Library:
    return native.resident(_source(), {"tilewright_yield_core": yielding_function()})


def handler_address(platform: str) -> int:
    """For `"cpu"` or `"cuda"`. The callers of this and of those below hold the build lock."""
    return _library().address(f"on_{platform}")


@cache
def register(platform: str) -> None:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler_address(platform)))
    try:
        jax.ffi.register_ffi_target(TARGET, capsule, platform.replace("cuda", "CUDA"))
    except jax.errors.JaxRuntimeError as error:
        version = f"{interface.MAJOR_VERSION}.{interface.MINOR_VERSION}"
        raise DeviceError(
            f"JAX {jax.__version__} has refused a handler for version {version} of XLA's foreign "
            f"function interface: {error}"
        ) from error


def add(record: Record, owner: object) -> None:
    """Keeps it, and the `owner` of all that it points to, for as long as the process.

    Nothing tells us when XLA has finished with an executable, which may run even as Python exits.
    """
    words = (ctypes.c_int64 * (1 + len(record)))(0, *record)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, owner)))
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(_library().address("add"))(words)
