; Follows stop.ll on Linux, and keeps the workers on the CPUs of the process's main thread.
; sched_setaffinity moves one thread, so a program that narrows its mask does not move them itself.
; openmp.ll comes next.

; The pool has a thread for each CPU of the mask, from this number up to @tcsched_threads.
@tcsched_least_threads = global i64 1
@mask = internal global [128 x i64] zeroinitializer
@checked = internal global i64 0

declare extern_weak ptr @dlsym(ptr, ptr)
declare i32 @getpid()
declare i32 @sched_getaffinity(i32, i64, ptr)

; What kernels call in place of @tcsched_parallel.
define void @tcsched_parallel_within_mask(ptr %task, ptr %context, i64 %count) nounwind {
entry:
  %shareable = icmp sgt i64 %count, 1
  br i1 %shareable, label %acquire, label %run
acquire:
  %was.busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %was.busy, 0
  br i1 %free, label %check, label %run
check:
  call void @follow_mask()
  store atomic i32 0, ptr @busy release, align 4
  br label %run
run:
  call void @tcsched_parallel(ptr %task, ptr %context, i64 %count)
  ret void
}

; Starts the workers anew if the mask has changed. Loops in quick succession share one look at it.
define internal void @follow_mask() nounwind {
entry:
  %mask = alloca [128 x i64]
  %started = load i64, ptr @started
  %stopped = icmp eq i64 %started, 0
  %now = call i64 @nanoseconds()
  %checked = load i64, ptr @checked
  %since = sub i64 %now, %checked
  %late = icmp sgt i64 %since, $spin_ns
  %due = or i1 %stopped, %late
  br i1 %due, label %look, label %exit
look:
  store i64 %now, ptr @checked
  %process = call i32 @getpid()
  %error = call i32 @sched_getaffinity(i32 %process, i64 1024, ptr %mask)
  %known = icmp eq i32 %error, 0
  br i1 %known, label %compare, label %exit
compare:
  %order = call i32 @memcmp(ptr %mask, ptr @mask, i64 1024)
  %changed = icmp ne i32 %order, 0
  %stale = or i1 %stopped, %changed
  br i1 %stale, label %note, label %exit
note:
  call void @llvm.memcpy.p0.p0.i64(ptr @mask, ptr %mask, i64 1024, i1 false)
  call i1 @unpin(ptr %mask)
  call void @place_workers_on(ptr %mask)
  br label %count
count:
  %word.number = phi i64 [0, %note], [%word.next, %count]
  %counted = phi i64 [0, %note], [%cpus, %count]
  %word.at = getelementptr i64, ptr %mask, i64 %word.number
  %word = load i64, ptr %word.at
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %cpus = add i64 %counted, %bits
  %word.next = add i64 %word.number, 1
  %all = icmp eq i64 %word.next, 128
  br i1 %all, label %restart, label %count
restart:
  %most = load i64, ptr @tcsched_threads
  %least = load i64, ptr @tcsched_least_threads
  %fitting = call i64 @llvm.smin.i64(i64 %cpus, i64 %most)
  %wanted = call i64 @llvm.smax.i64(i64 %fitting, i64 %least)
  call void @stop_workers()
  call void @start_workers(i64 %wanted)
  br label %exit
exit:
  ret void
}
