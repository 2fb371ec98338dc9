"""Threads of our own, for a process that has no OpenMP runtime to share.

A worker is a native thread that watches its mailbox: it spins for a moment, then sleeps on a
lock. Threads and locks are CPython's, which are portable and do not need the GIL.

    IDLE -> POSTED -> RUNNING -> IDLE        IDLE -> ASLEEP -> POSTED
    POSTED -> IDLE: the caller did the work first        RUNNING -> AWAITED: the caller sleeps
"""

from __future__ import annotations

import ctypes
from ctypes import c_ulong, c_void_p

from tilewright.errors import DeviceError
from tilewright.targets.cpu import host, native
from tilewright.targets.cpu.dealing import pause_source
from tilewright.targets.locks import new_held_lock, python_address

MAX_THREADS = 1024

_IDLE, _POSTED, _RUNNING, _ASLEEP, _AWAITED = range(5)
_SPINS = 4096  # some 100 microseconds: enough to bridge the Python between two calls
_NO_THREAD = c_ulong(-1).value


class _Mailbox(ctypes.Structure):
    """Where a caller posts a task for one worker.

    The state of mailbox 0 says whether a caller has the pool.
    """

    _fields_ = (
        *((name, c_void_p) for name in ("state", "task", "job", "number", "wake", "finished")),
        ("padding", c_void_p * 10),
    )


def _source(architecture: str) -> str:
    return f"""\
%Mailbox = type {{ i64, ptr, ptr, i64, ptr, ptr, [10 x i64] }}
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
{pause_source(architecture)}

; Returns once the state is not %from, or has been changed to %to and the lock was released.
define internal void @wait(ptr %box, i64 %from, i64 %to, ptr %lock_field) nounwind {{
entry:
  br label %look
look:
  %spins = phi i32 [0, %entry], [%more_spins, %spin]
  %state = load atomic i64, ptr %box acquire, align 8
  %same = icmp eq i64 %state, %from
  br i1 %same, label %spin, label %done
spin:
  call void @pause()
  %more_spins = add i32 %spins, 1
  %patient = icmp ult i32 %more_spins, {_SPINS}
  br i1 %patient, label %look, label %announce
announce:
  %swap = cmpxchg ptr %box, i64 %from, i64 %to acq_rel acquire
  %announced = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %announced, label %sleep, label %done
sleep:
  %lock = load ptr, ptr %lock_field
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done
done:
  ret void
}}

; Sets the state, and wakes the other side if the old one says that it sleeps.
define internal void @signal(ptr %box, i64 %new, i64 %sleeping, ptr %lock_field) nounwind {{
entry:
  %old = atomicrmw xchg ptr %box, i64 %new acq_rel
  %sleeps = icmp eq i64 %old, %sleeping
  br i1 %sleeps, label %wake, label %done
wake:
  %lock = load ptr, ptr %lock_field
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}}

define void @serve(ptr %box) nounwind {{
entry:
  %task_field = getelementptr %Mailbox, ptr %box, i64 0, i32 1
  %job_field = getelementptr %Mailbox, ptr %box, i64 0, i32 2
  %number_field = getelementptr %Mailbox, ptr %box, i64 0, i32 3
  %wake = getelementptr %Mailbox, ptr %box, i64 0, i32 4
  %finished = getelementptr %Mailbox, ptr %box, i64 0, i32 5
  %number = load i64, ptr %number_field
  br label %idle
idle:
  call void @wait(ptr %box, i64 {_IDLE}, i64 {_ASLEEP}, ptr %wake)
  %swap = cmpxchg ptr %box, i64 {_POSTED}, i64 {_RUNNING} acq_rel acquire
  %claimed = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %claimed, label %run, label %idle
run:
  %task = load ptr, ptr %task_field
  %job = load ptr, ptr %job_field
  call void %task(ptr %job, i64 %number)
  call void @signal(ptr %box, i64 {_IDLE}, i64 {_AWAITED}, ptr %finished)
  br label %idle
}}

; There are at least two threads. A caller that finds the pool taken works alone.
define void @fork_and_join(ptr %task, ptr %job, i32 %threads, ptr %pool) nounwind {{
entry:
  %taken = atomicrmw xchg ptr %pool, i64 1 acquire
  %is_free = icmp eq i64 %taken, 0
  br i1 %is_free, label %post, label %alone
alone:
  call void %task(ptr %job, i64 0)
  ret void
post:
  %i = phi i32 [1, %entry], [%next_i, %post]
  %box = getelementptr %Mailbox, ptr %pool, i32 %i
  %task_field = getelementptr %Mailbox, ptr %box, i64 0, i32 1
  %job_field = getelementptr %Mailbox, ptr %box, i64 0, i32 2
  %wake = getelementptr %Mailbox, ptr %box, i64 0, i32 4
  store ptr %task, ptr %task_field
  store ptr %job, ptr %job_field
  call void @signal(ptr %box, i64 {_POSTED}, i64 {_ASLEEP}, ptr %wake)
  %next_i = add i32 %i, 1
  %more_to_post = icmp ult i32 %next_i, %threads
  br i1 %more_to_post, label %post, label %work
work:
  call void %task(ptr %job, i64 0)
  br label %join
join:
  %j = phi i32 [1, %work], [%next_j, %join]
  %joined = getelementptr %Mailbox, ptr %pool, i32 %j
  %finished = getelementptr %Mailbox, ptr %joined, i64 0, i32 5
  cmpxchg ptr %joined, i64 {_POSTED}, i64 {_IDLE} acq_rel acquire
  call void @wait(ptr %joined, i64 {_RUNNING}, i64 {_AWAITED}, ptr %finished)
  %next_j = add i32 %j, 1
  %more_to_join = icmp ult i32 %next_j, %threads
  br i1 %more_to_join, label %join, label %done
done:
  store atomic i64 0, ptr %pool release, align 8
  ret void
}}
"""


class Pool:
    """Lives as long as the process, since its workers never stop."""

    def __init__(self) -> None:
        names = ("PyThread_acquire_lock", "PyThread_release_lock")
        imports = {name: python_address(name) for name in names}
        self._library = native.resident(_source(host.architecture()), imports)
        self._mailboxes = (_Mailbox * MAX_THREADS)()
        self.threads = 1
        self.address = ctypes.addressof(self._mailboxes)
        self.fork = self._library.address("fork_and_join")
        # Not even the interpreter's exit may free the mailbox of a spinning worker.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def grow(self, threads: int) -> None:
        """Until it has that many, the caller's included. The caller holds the build lock."""
        prototype = ctypes.PYFUNCTYPE(c_ulong, c_void_p, c_void_p)
        start = prototype(python_address("PyThread_start_new_thread"))
        while self.threads < threads:
            box = self._mailboxes[self.threads]
            box.number, box.wake, box.finished = self.threads, new_held_lock(), new_held_lock()
            if start(self._library.address("serve"), ctypes.addressof(box)) == _NO_THREAD:
                raise DeviceError(f"the system refused to start {threads} threads")
            self.threads += 1
