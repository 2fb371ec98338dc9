"""Shares a kernel's groups among a team of threads, with work stealing.

Thread `t` of `n` owns the groups from `groups * t / n` on, so it meets the same data in every call.
It takes them a few at a time through its cursor, and then helps with the other threads' ranges. So
all the work is done even if fewer threads come than were asked for. This LLVM code is part of every
module.
"""

CURSOR_BYTES = 128  # two lines, because processors fetch them in pairs
_HANDFULS_PER_THREAD = 32

SOURCE = f"""\
%Team = type {{ i64, ptr, ptr, ptr, ptr, ptr, i64 }}
%Job = type {{ ptr, ptr, i64 }}
%Cursor = type {{ i64, i64, [{CURSOR_BYTES - 16} x i8] }}

define internal void @deal(ptr %kernel, ptr %arguments, i64 %groups) nounwind {{
entry:
  %job = alloca %Job
  %team = load %Team, ptr %arguments, align 1
  %threads = extractvalue %Team %team, 0
  %fork = extractvalue %Team %team, 1
  %pool = extractvalue %Team %team, 3
  %cursors = extractvalue %Team %team, 4
  %staging = extractvalue %Team %team, 5
  %any = icmp sgt i64 %groups, 0
  br i1 %any, label %decide, label %done
decide:
  %one_group = icmp eq i64 %groups, 1
  %one_thread = icmp eq i64 %threads, 1
  %is_serial = or i1 %one_group, %one_thread
  br i1 %is_serial, label %serial, label %divide
serial:
  call void %kernel(ptr %arguments, ptr %staging, i64 0, i64 %groups)
  br label %done
divide:
  %thread = phi i64 [0, %decide], [%next_thread, %divide]
  %first = phi i64 [0, %decide], [%end, %divide]
  %next_thread = add i64 %thread, 1
  %scaled = mul i64 %groups, %next_thread
  %below = sub i64 %scaled, 1
  %last = udiv i64 %below, %threads
  %end = add i64 %last, 1
  %cursor = getelementptr %Cursor, ptr %cursors, i64 %thread
  %limit = getelementptr %Cursor, ptr %cursor, i64 0, i32 1
  store i64 %first, ptr %cursor
  store i64 %end, ptr %limit
  %more = icmp ult i64 %next_thread, %threads
  br i1 %more, label %divide, label %start
start:
  %handfuls = mul i64 %threads, {_HANDFULS_PER_THREAD}
  %spare = udiv i64 %groups, %handfuls
  %handful = add i64 %spare, 1
  %with_kernel = insertvalue %Job undef, ptr %kernel, 0
  %with_arguments = insertvalue %Job %with_kernel, ptr %arguments, 1
  %complete = insertvalue %Job %with_arguments, i64 %handful, 2
  store %Job %complete, ptr %job
  %count = trunc i64 %threads to i32
  %is_openmp = icmp eq ptr %pool, null
  %task = select i1 %is_openmp, ptr @work_in_openmp, ptr @work
  ; To GOMP_parallel, the null pool is an empty set of flags.
  call void %fork(ptr %task, ptr %job, i32 %count, ptr %pool)
  br label %done
done:
  ret void
}}

define internal void @work_in_openmp(ptr %job) nounwind {{
  %fields = load %Job, ptr %job
  %arguments = extractvalue %Job %fields, 1
  %team = load %Team, ptr %arguments, align 1
  %thread_number = extractvalue %Team %team, 2
  %number = call i32 %thread_number()
  %me = zext i32 %number to i64
  call void @work(ptr %job, i64 %me)
  ret void
}}

define internal void @work(ptr %job, i64 %me) nounwind {{
entry:
  %fields = load %Job, ptr %job
  %kernel = extractvalue %Job %fields, 0
  %arguments = extractvalue %Job %fields, 1
  %handful = extractvalue %Job %fields, 2
  %team = load %Team, ptr %arguments, align 1
  %threads = extractvalue %Team %team, 0
  %cursors = extractvalue %Team %team, 4
  %all_staging = extractvalue %Team %team, 5
  %stride = extractvalue %Team %team, 6
  %offset = mul i64 %me, %stride
  %staging = getelementptr i8, ptr %all_staging, i64 %offset
  br label %look
look:
  %owner = phi i64 [%me, %entry], [%owner, %run], [%next_owner, %move_on]
  %cursor = getelementptr %Cursor, ptr %cursors, i64 %owner
  %limit = getelementptr %Cursor, ptr %cursor, i64 0, i32 1
  %end = load i64, ptr %limit
  %seen = load atomic i64, ptr %cursor monotonic, align 8
  %has_work = icmp slt i64 %seen, %end
  br i1 %has_work, label %take, label %move_on
take:
  %first = atomicrmw add ptr %cursor, i64 %handful monotonic
  %got_some = icmp slt i64 %first, %end
  br i1 %got_some, label %run, label %move_on
run:
  %wanted = add i64 %first, %handful
  %fits = icmp slt i64 %wanted, %end
  %stop = select i1 %fits, i64 %wanted, i64 %end
  call void %kernel(ptr %arguments, ptr %staging, i64 %first, i64 %stop)
  br label %look
move_on:
  %neighbour = add i64 %owner, 1
  %wraps = icmp eq i64 %neighbour, %threads
  %next_owner = select i1 %wraps, i64 0, i64 %neighbour
  %went_round = icmp eq i64 %next_owner, %me
  br i1 %went_round, label %done, label %look
done:
  ret void
}}"""
