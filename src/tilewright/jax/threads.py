"""A CPU team made of XLA's own threads. A second pool would spin on the cores that those need.

The caller posts a task for each helper and starts to work. The pool may be busy, even with other
calls of ours, so the caller waits only for the helpers that have begun. One that begins later finds
the *crew* closed. That record is on the heap, and whoever is last to leave frees it.
"""

from __future__ import annotations

from tilewright.jax.interface import COUNT_THREADS, SCHEDULE

_CLOSED = 1 << 32

SOURCE = f"""\
; How many hold it, how many are at work (plus CLOSED), how many have a number; the work, its job.
%Crew = type {{ i64, i64, i64, ptr, ptr }}
declare ptr @malloc(i64)
declare void @free(ptr)
declare void @tilewright_yield_core()

define internal i64 @usable_threads(ptr %call, i64 %most) {{
  %count = alloca i64
  store i64 1, ptr %count
  %address = ptrtoint ptr %count to i64
  %both = call {{ ptr, i64 }} @ask_context(
      ptr %call, i64 {COUNT_THREADS}, i64 32, i64 %address, ptr null)
  call i1 @has_failed(ptr %call, {{ ptr, i64 }} %both)
  %found = load i64, ptr %count
  %some = call i64 @llvm.smax.i64(i64 %found, i64 1)
  %threads = call i64 @llvm.smin.i64(i64 %some, i64 %most)
  ret i64 %threads
}}

define internal void @leave(ptr %crew) {{
entry:
  %holders = atomicrmw sub ptr %crew, i64 1 acq_rel
  %is_last = icmp eq i64 %holders, 1
  br i1 %is_last, label %free, label %done
free:
  call void @free(ptr %crew)
  br label %done
done:
  ret void
}}

; Numbers go by arrival: the others wait for thread 0, and a full pool runs a task as it is posted.
define internal void @take_part(ptr %crew) {{
  %numbered = getelementptr %Crew, ptr %crew, i64 0, i32 2
  %work_field = getelementptr %Crew, ptr %crew, i64 0, i32 3
  %job_field = getelementptr %Crew, ptr %crew, i64 0, i32 4
  %number = atomicrmw add ptr %numbered, i64 1 monotonic
  %work = load ptr, ptr %work_field
  %job = load ptr, ptr %job_field
  call void %work(ptr %job, i64 %number)
  ret void
}}

define internal void @help(ptr %crew) {{
entry:
  %working = getelementptr %Crew, ptr %crew, i64 0, i32 1
  %before = atomicrmw add ptr %working, i64 1 acquire
  %is_open = icmp ult i64 %before, {_CLOSED}
  br i1 %is_open, label %work, label %done
work:
  call void @take_part(ptr %crew)
  br label %done
done:
  atomicrmw sub ptr %working, i64 1 release
  call void @leave(ptr %crew)
  ret void
}}

; A team's `fork`, for two threads or more. Its `pool` is XLA's call.
define internal void @fork(ptr %work, ptr %job, i32 %asked, ptr %call) {{
entry:
  %threads = zext i32 %asked to i64
  %crew = call ptr @malloc(i64 40)
  %is_missing = icmp eq ptr %crew, null
  br i1 %is_missing, label %alone, label %open
alone:
  call void %work(ptr %job, i64 0)
  ret void
open:
  %with_holders = insertvalue %Crew zeroinitializer, i64 %threads, 0
  %with_work = insertvalue %Crew %with_holders, ptr %work, 3
  %with_job = insertvalue %Crew %with_work, ptr %job, 4
  store %Crew %with_job, ptr %crew
  %help = ptrtoint ptr @help to i64
  br label %post
post:
  %posted = phi i64 [1, %open], [%next, %advance]
  %both = call {{ ptr, i64 }} @ask_context(ptr %call, i64 {SCHEDULE}, i64 40, i64 %help, ptr %crew)
  %failed = call i1 @has_failed(ptr %call, {{ ptr, i64 }} %both)
  br i1 %failed, label %stand_in, label %advance
stand_in:
  call void @leave(ptr %crew)
  br label %advance
advance:
  %next = add i64 %posted, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %post, label %own
own:
  call void @take_part(ptr %crew)
  %working = getelementptr %Crew, ptr %crew, i64 0, i32 1
  atomicrmw add ptr %working, i64 {_CLOSED} acq_rel
  br label %join
join:
  %state = load atomic i64, ptr %working acquire, align 8
  %is_over = icmp eq i64 %state, {_CLOSED}
  br i1 %is_over, label %done, label %give_way
give_way:
  call void @tilewright_yield_core()
  br label %join
done:
  call void @leave(ptr %crew)
  ret void
}}
"""
