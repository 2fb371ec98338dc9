"""Runs a list of kernels in one parallel region, and shares each one's groups among its threads.

Thread `t` of `n` owns the groups from `groups * t / n` on, so it meets the same data in each kernel
and in each call. It claims them through its *cursor*, fewer each time. If the others are not done
soon after, it helps with their ranges. A tiny kernel is thread 0's alone, and the others pass it.

Groups are numbered on from one kernel to the next, so nothing is reset between kernels. Each thread
shows a *count* of the groups that it has run. With kernels of 10 and 4 groups, the second may start
once the counts add up to 10. That barrier waits for work and not for threads, so it holds up nobody
if a thread comes late or never.

A task may name a later kernel's weights. Each thread then points its `lookahead` at its share.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.targets.cpu.isa import X86
from tilewright.targets.host_program import Launch

ENTRY = "run_kernels"  # takes a team, an array of tasks and their number
SEVERAL = "run_several"  # a kernel whose arguments are tasks, with a group for each
# A thread's cursor and its count have two lines each, because processors fetch them in pairs.
PROGRESS_BYTES = 256

# These are in statements, as a launch's `most_steps` is.
_WORTH_A_TEAM = 20_000  # a few microseconds, which is what starting one takes
_WORTH_SHARING = 4_000  # once the team runs
_WORTH_A_HANDFUL = 500
# A claim is of one part of what is left. Claims are few, since each waits for the thread's stores.
_PARTS = 2
# Looks at the counts before a thread helps, which moves data to its cache, and before it yields.
_PATIENCE, _SPINS = 24, 256
_MOST_AHEAD_BYTES = 2**19  # a thread's first panel or so; a kernel fetches its own later ones


class Team(NamedTuple):
    """The threads that run a call. It has a `pool` of ours, or OpenMP's `thread_number`."""

    threads: int
    fork: int  # the function that starts a task on every thread, and waits for them
    thread_number: int
    pool: int
    yield_core: int  # a function too
    progress: int  # `PROGRESS_BYTES` for each thread
    staging: int
    staging_stride_bytes: int


def steps_per_group(launch: Launch) -> int:
    """A task's fourth word, after its kernel, its arguments and its groups. The last four are for
    its `lookahead`: the address of some weights, the bytes of a panel, and their kernel's
    `weight_sweeps`."""
    return max(1, min(launch["most_steps"], _WORTH_A_TEAM))


def may_need_team(launch: Launch, groups: int | None) -> bool:
    """Whether to have threads ready, for a number of groups that may not be known yet."""
    return groups is None or (groups > 1 and groups * steps_per_group(launch) > _WORTH_A_TEAM)


def pause_source(architecture: str) -> str:
    if architecture == X86:
        declared = called = "void @llvm.x86.sse2.pause()"
    else:
        declared, called = "void @llvm.aarch64.isb(i32)", "void @llvm.aarch64.isb(i32 15)"
    return (
        f"declare {declared}\ndefine internal void @pause() nounwind {{ call {called} ret void }}"
    )


def source(architecture: str) -> str:
    return f"{pause_source(architecture)}\n{_SOURCE}"


SEVERAL_STEPS = _WORTH_A_HANDFUL  # for each task, whose code and data are seldom in a cache
SEVERAL_SOURCE = f"""
define void @{SEVERAL}(ptr %tasks, ptr %staging, i64 %first, i64 %stop, ptr %ahead) nounwind {{
entry:
  br label %run
run:
  %number = phi i64 [%first, %entry], [%next, %run]
  %task = getelementptr %Task, ptr %tasks, i64 %number
  call i64 @run_whole(ptr %task, ptr %staging)
  %next = add i64 %number, 1
  %more = icmp slt i64 %next, %stop
  br i1 %more, label %run, label %done
done:
  ret void
}}
"""

_SOURCE = f"""\
%Team = type {{ i64, ptr, ptr, ptr, ptr, ptr, ptr, i64 }}
%Task = type {{ ptr, ptr, i64, i64, i64, i64, i64, i64 }}
%Lookahead = type {{ i64, i64, i64 }}
%Job = type {{ %Team, ptr, ptr }}
%Progress = type {{ i64, [15 x i64], i64, [15 x i64] }}

define i32 @{ENTRY}(ptr %given, ptr %tasks, i64 %count) nounwind {{
entry:
  %job = alloca %Job
  %team = load %Team, ptr %given
  %threads = extractvalue %Team %team, 0
  %end = getelementptr %Task, ptr %tasks, i64 %count
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %serial, label %search
search:
  %candidate = phi ptr [%tasks, %entry], [%next_candidate, %weigh]
  %none_is_large = icmp eq ptr %candidate, %end
  br i1 %none_is_large, label %serial, label %weigh
weigh:
  %next_candidate = getelementptr %Task, ptr %candidate, i64 1
  %is_large = call i1 @exceeds(ptr %candidate, i64 {_WORTH_A_TEAM})
  br i1 %is_large, label %clear, label %search
serial:
  %task = phi ptr [%tasks, %entry], [%tasks, %search], [%next_task, %run]
  %is_over = icmp eq ptr %task, %end
  br i1 %is_over, label %done, label %run
run:
  %staging = extractvalue %Team %team, 6
  call i64 @run_whole(ptr %task, ptr %staging)
  %next_task = getelementptr %Task, ptr %task, i64 1
  br label %serial
clear:
  %thread = phi i64 [0, %weigh], [%next_thread, %clear]
  %progress = extractvalue %Team %team, 5
  %cursor = getelementptr %Progress, ptr %progress, i64 %thread
  %shown = getelementptr %Progress, ptr %cursor, i64 0, i32 2
  store i64 0, ptr %cursor
  store i64 0, ptr %shown
  %next_thread = add i64 %thread, 1
  %more = icmp ult i64 %next_thread, %threads
  br i1 %more, label %clear, label %start
start:
  %with_team = insertvalue %Job undef, %Team %team, 0
  %with_tasks = insertvalue %Job %with_team, ptr %tasks, 1
  %complete = insertvalue %Job %with_tasks, ptr %end, 2
  store %Job %complete, ptr %job
  %fork = extractvalue %Team %team, 1
  %pool = extractvalue %Team %team, 3
  %asked = trunc i64 %threads to i32
  %is_openmp = icmp eq ptr %pool, null
  %work = select i1 %is_openmp, ptr @work_in_openmp, ptr @work
  ; To GOMP_parallel, the null pool is an empty set of flags.
  call void %fork(ptr %work, ptr %job, i32 %asked, ptr %pool)
  br label %done
done:
  ret i32 0
}}

; Whether a task has several groups, and more steps than that in all.
define internal i1 @exceeds(ptr %task, i64 %limit) nounwind {{
  %fields = load %Task, ptr %task
  %groups = extractvalue %Task %fields, 2
  %steps = extractvalue %Task %fields, 3
  %total = mul i64 %groups, %steps
  %is_long = icmp sgt i64 %total, %limit
  %several = icmp sgt i64 %groups, 1
  %both = and i1 %is_long, %several
  ret i1 %both
}}

define internal i64 @run_whole(ptr %task, ptr %staging) nounwind {{
entry:
  %ahead = alloca %Lookahead
  call void @look_at_nothing(ptr %ahead)
  %fields = load %Task, ptr %task
  %kernel = extractvalue %Task %fields, 0
  %arguments = extractvalue %Task %fields, 1
  %groups = extractvalue %Task %fields, 2
  %any = icmp sgt i64 %groups, 0
  br i1 %any, label %run, label %empty
run:
  call void %kernel(ptr %arguments, ptr %staging, i64 0, i64 %groups, ptr %ahead)
  ret i64 %groups
empty:
  ret i64 0
}}

define internal void @look_at_nothing(ptr %ahead) nounwind {{
  %last = getelementptr %Lookahead, ptr %ahead, i64 0, i32 1
  %source = getelementptr %Lookahead, ptr %ahead, i64 0, i32 2
  store ptr %ahead, ptr %ahead
  store ptr %ahead, ptr %last
  store i64 0, ptr %source
  ret void
}}

; At the panels of the task's later weights that this thread will meet, unless it has begun on them.
define internal void @look_ahead(ptr %ahead, ptr %task, i64 %me, i64 %threads) nounwind {{
entry:
  %fields = load %Task, ptr %task
  %weights = extractvalue %Task %fields, 4
  %panel_bytes = extractvalue %Task %fields, 5
  %sweeps = extractvalue %Task %fields, 6
  %panels = extractvalue %Task %fields, 7
  %old = load %Lookahead, ptr %ahead
  %source = extractvalue %Lookahead %old, 2
  %is_same = icmp eq i64 %source, %weights
  br i1 %is_same, label %done, label %move
move:
  %turns = mul i64 %sweeps, %panels
  %scaled_low = mul i64 %turns, %me
  %scaled_high = add i64 %scaled_low, %turns
  %scaled_last = sub i64 %scaled_high, 1
  %low = udiv i64 %scaled_low, %threads
  %high = udiv i64 %scaled_last, %threads
  %further = sub i64 %high, %low
  %met = add i64 %further, 1
  %meets_all = icmp uge i64 %met, %panels
  %own = urem i64 %low, %panels
  %panel = select i1 %meets_all, i64 0, i64 %own
  %left = sub i64 %panels, %panel
  %count = call i64 @llvm.smin.i64(i64 %met, i64 %left)
  %share = mul i64 %count, %panel_bytes
  %length = call i64 @llvm.smin.i64(i64 %share, i64 {_MOST_AHEAD_BYTES})
  %offset = mul i64 %panel, %panel_bytes
  %first = add i64 %weights, %offset
  %last = add i64 %first, %length
  %with_first = insertvalue %Lookahead undef, i64 %first, 0
  %with_last = insertvalue %Lookahead %with_first, i64 %last, 1
  %new = insertvalue %Lookahead %with_last, i64 %weights, 2
  store %Lookahead %new, ptr %ahead
  br label %done
done:
  ret void
}}

define internal void @work_in_openmp(ptr %job) nounwind {{
  %team = load %Team, ptr %job
  %thread_number = extractvalue %Team %team, 2
  %number = call i32 %thread_number()
  %me = zext i32 %number to i64
  call void @work(ptr %job, i64 %me)
  ret void
}}

; %start numbers the task's first group, and this thread has run %count of those before it.
define internal void @work(ptr %job, i64 %me) nounwind {{
entry:
  %ahead = alloca %Lookahead
  call void @look_at_nothing(ptr %ahead)
  %fields = load %Job, ptr %job
  %threads = extractvalue %Job %fields, 0, 0
  %progress = extractvalue %Job %fields, 0, 5
  %all_staging = extractvalue %Job %fields, 0, 6
  %stride = extractvalue %Job %fields, 0, 7
  %tasks = extractvalue %Job %fields, 1
  %end = extractvalue %Job %fields, 2
  %offset = mul i64 %me, %stride
  %staging = getelementptr i8, ptr %all_staging, i64 %offset
  %shown = getelementptr %Progress, ptr %progress, i64 %me, i32 2
  %is_first = icmp eq i64 %me, 0
  br label %look
look:
  %task = phi ptr [%tasks, %entry], [%next_task, %advance]
  %start = phi i64 [0, %entry], [%stop, %advance]
  %count = phi i64 [0, %entry], [%new_count, %advance]
  %awaited = phi i64 [0, %entry], [%new_awaited, %advance]
  %next_task = getelementptr %Task, ptr %task, i64 1
  %is_last = icmp eq ptr %next_task, %end
  %groups_field = getelementptr %Task, ptr %task, i64 0, i32 2
  %signed_groups = load i64, ptr %groups_field
  %groups = call i64 @llvm.smax.i64(i64 %signed_groups, i64 0)
  %stop = add i64 %start, %groups
  %is_shared = call i1 @exceeds(ptr %task, i64 {_WORTH_SHARING})
  br i1 %is_shared, label %shared, label %tiny
tiny:
  br i1 %is_first, label %run_tiny, label %advance
run_tiny:
  call i64 @run_whole(ptr %task, ptr %staging)
  %with_tiny = add i64 %count, %groups
  br label %advance
shared:
  %follows_tiny = icmp ne i64 %awaited, %start
  br i1 %follows_tiny, label %await_tiny, label %own
await_tiny:
  store atomic i64 %count, ptr %shown release, align 8
  call void @await(ptr %job, i64 %start)
  br label %own
own:
  call void @look_ahead(ptr %ahead, ptr %task, i64 %me, i64 %threads)
  %owned = call i64 @take(ptr %job, ptr %task, i64 %start, i64 %me, ptr %staging, ptr %ahead)
  %with_own = add i64 %count, %owned
  br i1 %is_last, label %move_on, label %linger
linger:
  store atomic i64 %with_own, ptr %shown release, align 8
  %next_arguments_field = getelementptr %Task, ptr %next_task, i64 0, i32 1
  %next_arguments = load ptr, ptr %next_arguments_field
  call void @llvm.prefetch.p0(ptr %next_arguments, i32 0, i32 3, i32 1)
  %is_done = call i1 @watch(ptr %job, i64 %stop, i64 {_PATIENCE})
  br i1 %is_done, label %advance, label %move_on
move_on:
  %owner = phi i64 [%me, %own], [%me, %linger], [%next_owner, %help]
  %so_far = phi i64 [%with_own, %own], [%with_own, %linger], [%with_stolen, %help]
  %neighbour = add i64 %owner, 1
  %wraps = icmp eq i64 %neighbour, %threads
  %next_owner = select i1 %wraps, i64 0, i64 %neighbour
  %went_round = icmp eq i64 %next_owner, %me
  br i1 %went_round, label %helped, label %help
help:
  %stolen = call i64 @take(
      ptr %job, ptr %task, i64 %start, i64 %next_owner, ptr %staging, ptr %ahead)
  %with_stolen = add i64 %so_far, %stolen
  br label %move_on
helped:
  ; The join is the last kernel's barrier.
  br i1 %is_last, label %done, label %barrier
barrier:
  store atomic i64 %so_far, ptr %shown release, align 8
  call void @await(ptr %job, i64 %stop)
  br label %advance
advance:
  %new_count = phi i64
      [%count, %tiny], [%with_tiny, %run_tiny], [%with_own, %linger], [%so_far, %barrier]
  %new_awaited = phi i64
      [%awaited, %tiny], [%awaited, %run_tiny], [%stop, %linger], [%stop, %barrier]
  br i1 %is_last, label %done, label %look
done:
  ret void
}}

; Runs what is left of one thread's range, and says how many groups that was.
define internal i64 @take(ptr %job, ptr %task, i64 %start, i64 %owner, ptr %staging, ptr %ahead)
    nounwind {{
entry:
  %team = load %Team, ptr %job
  %threads = extractvalue %Team %team, 0
  %progress = extractvalue %Team %team, 5
  %cursor = getelementptr %Progress, ptr %progress, i64 %owner
  %fields = load %Task, ptr %task
  %kernel = extractvalue %Task %fields, 0
  %arguments = extractvalue %Task %fields, 1
  %groups = extractvalue %Task %fields, 2
  %steps = extractvalue %Task %fields, 3
  %round_up = sub i64 %threads, 1
  %before = mul i64 %groups, %owner
  %scaled_low = add i64 %before, %round_up
  %scaled_high = add i64 %scaled_low, %groups
  %low = udiv i64 %scaled_low, %threads
  %high = udiv i64 %scaled_high, %threads
  %cheap = udiv i64 {_WORTH_A_HANDFUL}, %steps
  br label %look
look:
  %taken = phi i64 [0, %entry], [%taken, %claim], [%more_taken, %run]
  %seen = load atomic i64, ptr %cursor monotonic, align 8
  %within = sub i64 %seen, %start
  %first = call i64 @llvm.smax.i64(i64 %within, i64 %low)
  %has_work = icmp slt i64 %first, %high
  br i1 %has_work, label %claim, label %done
claim:
  %left = sub i64 %high, %first
  %part = udiv i64 %left, {_PARTS}
  %spare = call i64 @llvm.smax.i64(i64 %part, i64 %cheap)
  %handful = add i64 %spare, 1
  %wanted = add i64 %first, %handful
  %stop = call i64 @llvm.smin.i64(i64 %wanted, i64 %high)
  %moved = add i64 %start, %stop
  %swap = cmpxchg ptr %cursor, i64 %seen, i64 %moved monotonic monotonic
  %is_mine = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %is_mine, label %run, label %look
run:
  call void %kernel(ptr %arguments, ptr %staging, i64 %first, i64 %stop, ptr %ahead)
  %length = sub i64 %stop, %first
  %more_taken = add i64 %taken, %length
  br label %look
done:
  ret i64 %taken
}}

; Whether the counts reach %total within that many looks.
define internal i1 @watch(ptr %job, i64 %total, i64 %looks) nounwind {{
entry:
  %team = load %Team, ptr %job
  %threads = extractvalue %Team %team, 0
  %progress = extractvalue %Team %team, 5
  br label %look
look:
  %left = phi i64 [%looks, %entry], [%fewer, %rest]
  br label %add
add:
  %thread = phi i64 [0, %look], [%next_thread, %add]
  %partial = phi i64 [0, %look], [%sum, %add]
  %shown = getelementptr %Progress, ptr %progress, i64 %thread, i32 2
  %count = load atomic i64, ptr %shown acquire, align 8
  %sum = add i64 %partial, %count
  %next_thread = add i64 %thread, 1
  %more = icmp ult i64 %next_thread, %threads
  br i1 %more, label %add, label %judge
judge:
  %reached = icmp sge i64 %sum, %total
  br i1 %reached, label %done, label %rest
rest:
  call void @pause()
  %fewer = sub i64 %left, 1
  %patient = icmp sgt i64 %fewer, 0
  br i1 %patient, label %look, label %done
done:
  ret i1 %reached
}}

; The thread whose work is missing may be waiting for this one's core.
define internal void @await(ptr %job, i64 %total) nounwind {{
entry:
  br label %look
look:
  %looks = phi i64 [{_SPINS}, %entry], [{_PATIENCE}, %give_way]
  %reached = call i1 @watch(ptr %job, i64 %total, i64 %looks)
  br i1 %reached, label %done, label %give_way
give_way:
  %team = load %Team, ptr %job
  %yield_core = extractvalue %Team %team, 4
  call void %yield_core()
  br label %look
done:
  ret void
}}
"""
