; The thread pool of codegen/llvm/abi.py. pool.py fills in the names that start with a dollar,
; and appends @relax and @reset_float_mode for the processor.
;
; Thread i has slot i, and the caller is thread 0. The caller gives each slot a share of the range
; and offers the task to each worker. A worker accepts by moving its state from offered to running;
; an offer that is still open when the caller has run out of work is withdrawn, not waited for.

; The first 64 bytes are all that a call touches while the workers are awake.
%Slot = type {
  i32,         ;  0 state: 0 idle, 1 offered, 2 running
  i32,         ;  1 asleep
  ptr,         ;  2 task, or null to end the worker
  ptr,         ;  3 context
  i64,         ;  4 threads in this call
  i64,         ;  5 next iteration of the share
  i64,         ;  6 end of the share
  i64,         ;  7 least chunk
  i64,         ;  8 index
  [24 x i64],  ;  9 pthread_t, and padding
  [16 x i64],  ; 10 pthread_mutex_t
  [16 x i64]   ; 11 pthread_cond_t
}
; A task's handle: what abi.py says, and then the slots, their number, the one to claim from, how
; many are left to try, and the step from one to the next.
%Worker = type { $worker, ptr, i64, i64, i64, i64 }

@tcsched_threads = global i64 1
; If it is set, a function that gives each new worker's pthread_t its CPUs.
@tcsched_place_worker = global ptr null
@slots = internal global ptr null
@started = internal global i64 0
@busy = internal global i32 0, align 128

declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sched_yield()
declare i32 @sigfillset(ptr)

; For the child of a fork, which has none of the workers and may have their locks held.
define void @tcsched_forget_workers() nounwind {
  store i64 0, ptr @started
  store i32 0, ptr @busy
  ret void
}

define void @tcsched_parallel(ptr %task, ptr %context, i64 %count) nounwind {
entry:
  %own = alloca %Slot
  %wanted = load i64, ptr @tcsched_threads
  %most = call i64 @llvm.smin.i64(i64 %wanted, i64 %count)
  %shareable = icmp sgt i64 %most, 1
  br i1 %shareable, label %acquire, label %alone
acquire:
  %was.busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %was.busy, 0
  br i1 %free, label %check, label %alone
check:
  %before = load i64, ptr @started
  %first = icmp eq i64 %before, 0
  br i1 %first, label %start, label %ready
start:
  call void @start_workers(i64 %wanted)
  br label %ready
ready:
  %started = load i64, ptr @started
  %threads = call i64 @llvm.smin.i64(i64 %started, i64 %most)
  %helped = icmp sgt i64 %threads, 1
  br i1 %helped, label %together, label %unhelped
together:
  %slots = load ptr, ptr @slots
  call void @share(ptr %slots, i64 %threads, ptr %task, ptr %context, i64 %count)
  call void @offer(ptr %slots, i64 %threads)
  call void @wake_children(ptr %slots, i64 %threads, i64 0)
  %report = call ptr @run(ptr %slots, i64 %threads, i64 0, ptr %task, ptr %context)
  call void @join(ptr %slots, i64 %threads, ptr %report)
  store atomic i32 0, ptr @busy release, align 4
  ret void
unhelped:
  store atomic i32 0, ptr @busy release, align 4
  br label %alone
alone:
  %next.at = getelementptr %Slot, ptr %own, i64 0, i32 5
  %end.at = getelementptr %Slot, ptr %own, i64 0, i32 6
  %least.at = getelementptr %Slot, ptr %own, i64 0, i32 7
  store i64 0, ptr %next.at
  store i64 %count, ptr %end.at
  store i64 %count, ptr %least.at
  call ptr @run(ptr %own, i64 1, i64 0, ptr %task, ptr %context)
  ret void
}

; Takes a third of what is left of a share: the thread's own first, then others'.
define i1 @tcsched_claim(ptr %worker, ptr %range) nounwind {
entry:
  %threads.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %victim.at = getelementptr %Worker, ptr %worker, i64 0, i32 3
  %untried.at = getelementptr %Worker, ptr %worker, i64 0, i32 4
  %slots.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %slots = load ptr, ptr %slots.at
  %threads = load i64, ptr %threads.at
  br label %pick
pick:
  %untried = load i64, ptr %untried.at
  %drained = icmp eq i64 %untried, 0
  br i1 %drained, label %none, label %look
look:
  %victim = load i64, ptr %victim.at
  %next.at = getelementptr %Slot, ptr %slots, i64 %victim, i32 5
  %end.at = getelementptr %Slot, ptr %slots, i64 %victim, i32 6
  %least.at = getelementptr %Slot, ptr %slots, i64 %victim, i32 7
  %begin = load atomic i64, ptr %next.at monotonic, align 8
  %end = load i64, ptr %end.at
  %some = icmp slt i64 %begin, %end
  br i1 %some, label %take, label %move
take:
  %left = sub i64 %end, %begin
  %third = udiv i64 %left, 3
  %least = load i64, ptr %least.at
  %wish = call i64 @llvm.smax.i64(i64 %third, i64 %least)
  %size = call i64 @llvm.smin.i64(i64 %wish, i64 %left)
  %stop = add i64 %begin, %size
  %outcome = cmpxchg weak ptr %next.at, i64 %begin, i64 %stop monotonic monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %claimed, label %look
claimed:
  %stop.at = getelementptr i64, ptr %range, i64 1
  store i64 %begin, ptr %range
  store i64 %stop, ptr %stop.at
  ret i1 true
move:
  %step.at = getelementptr %Worker, ptr %worker, i64 0, i32 5
  %step = load i64, ptr %step.at
  %after = add i64 %victim, %step
  %wrapped = sub i64 %after, %threads
  %following = call i64 @llvm.umin.i64(i64 %after, i64 %wrapped)
  %fewer = sub i64 %untried, 1
  store i64 %following, ptr %victim.at
  store i64 %fewer, ptr %untried.at
  br label %pick
none:
  ret i1 false
}

; The caller tries every share, so none is left undone. A worker tries 16, evenly spaced, since
; all trying all would end each call with a cache miss for every pair of threads.
; Returns the report that the task has left, or null.
define internal ptr @run(ptr %slots, i64 %threads, i64 %index, ptr %task, ptr %context) nounwind {
  %worker = alloca %Worker
  %threads.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %victim.at = getelementptr %Worker, ptr %worker, i64 0, i32 3
  %untried.at = getelementptr %Worker, ptr %worker, i64 0, i32 4
  %step.at = getelementptr %Worker, ptr %worker, i64 0, i32 5
  %is.caller = icmp eq i64 %index, 0
  %few = call i64 @llvm.smin.i64(i64 %threads, i64 16)
  %sixteenth = lshr i64 %threads, 4
  %spacing = call i64 @llvm.smax.i64(i64 %sixteenth, i64 1)
  %tries = select i1 %is.caller, i64 %threads, i64 %few
  %step = select i1 %is.caller, i64 1, i64 %spacing
  %slots.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %report.at = getelementptr $worker, ptr %worker, i64 0, i32 1
  store i64 %index, ptr %worker
  store ptr null, ptr %report.at
  store ptr %slots, ptr %slots.at
  store i64 %threads, ptr %threads.at
  store i64 %index, ptr %victim.at
  store i64 %tries, ptr %untried.at
  store i64 %step, ptr %step.at
  call void %task(ptr %context, ptr %worker)
  %report = load ptr, ptr %report.at
  ret ptr %report
}

define internal void @share(ptr %slots, i64 %threads, ptr %task, ptr %context, i64 %count) nounwind {
entry:
  %each = udiv i64 %count, %threads
  %spare = urem i64 %count, %threads
  %fraction = lshr i64 %each, 5
  %least = call i64 @llvm.smax.i64(i64 %fraction, i64 1)
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%i.next, %loop]
  %begin = phi i64 [0, %entry], [%end, %loop]
  %longer = icmp slt i64 %i, %spare
  %extra = zext i1 %longer to i64
  %size = add i64 %each, %extra
  %end = add i64 %begin, %size
  %task.at = getelementptr %Slot, ptr %slots, i64 %i, i32 2
  %context.at = getelementptr %Slot, ptr %slots, i64 %i, i32 3
  %threads.at = getelementptr %Slot, ptr %slots, i64 %i, i32 4
  %next.at = getelementptr %Slot, ptr %slots, i64 %i, i32 5
  %end.at = getelementptr %Slot, ptr %slots, i64 %i, i32 6
  %least.at = getelementptr %Slot, ptr %slots, i64 %i, i32 7
  store ptr %task, ptr %task.at
  store ptr %context, ptr %context.at
  store i64 %threads, ptr %threads.at
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  store i64 %least, ptr %least.at
  %i.next = add i64 %i, 1
  %done = icmp eq i64 %i.next, %threads
  br i1 %done, label %exit, label %loop
exit:
  ret void
}

; Goes downwards, so that a worker that sees its offer finds its children's too.
define internal void @offer(ptr %slots, i64 %threads) nounwind {
entry:
  br label %loop
loop:
  %above = phi i64 [%threads, %entry], [%i, %loop]
  %i = sub i64 %above, 1
  %slot = getelementptr %Slot, ptr %slots, i64 %i
  store atomic i32 1, ptr %slot release, align 4
  %done = icmp eq i64 %i, 1
  br i1 %done, label %exit, label %loop
exit:
  fence seq_cst  ; either a worker on its way to sleep sees the offer, or its waker sees it asleep
  ret void
}

; Thread i wakes 4i+1 to 4i+4, so that no thread makes more than four system calls. If thread i
; gets no core, its children sleep on, as they would get none either.
define internal void @wake_children(ptr %slots, i64 %threads, i64 %index) nounwind {
entry:
  %base = shl i64 %index, 2
  %first = add i64 %base, 1
  %past = add i64 %base, 5
  %stop = call i64 @llvm.smin.i64(i64 %past, i64 %threads)
  br label %loop
loop:
  %i = phi i64 [%first, %entry], [%i.next, %look], [%i.next, %wake]
  %more = icmp slt i64 %i, %stop
  br i1 %more, label %look, label %exit
look:
  %i.next = add i64 %i, 1
  %asleep.at = getelementptr %Slot, ptr %slots, i64 %i, i32 1
  %asleep = load atomic i32, ptr %asleep.at seq_cst, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %loop, label %wake
wake:
  %mutex = getelementptr %Slot, ptr %slots, i64 %i, i32 10
  %condition = getelementptr %Slot, ptr %slots, i64 %i, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 0, ptr %asleep.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %loop
exit:
  ret void
}

define internal void @join(ptr %slots, i64 %threads, ptr %report) nounwind {
entry:
  br label %loop
loop:
  %i = phi i64 [1, %entry], [%i.next, %latch]
  %slot = getelementptr %Slot, ptr %slots, i64 %i
  br label %look
look:
  %state = load atomic i32, ptr %slot acquire, align 4
  switch i32 %state, label %latch [i32 1, label %withdraw  i32 2, label %wait]
withdraw:
  cmpxchg ptr %slot, i32 1, i32 0 monotonic monotonic
  br label %look
wait:
  %finished = call i1 @spin(ptr %slot, i32 0, i64 $yield_ns)
  br i1 %finished, label %latch, label %yield
yield:
  call i32 @sched_yield()  ; the worker may be waiting for this very core
  %polls = icmp ne ptr %report, null
  br i1 %polls, label %poll, label %wait
poll:  ; a signal reaches the workers only through this thread
  %poll.at = getelementptr $report, ptr %report, i64 0, i32 3
  %function = load ptr, ptr %poll.at
  call i1 %function(ptr %report)
  br label %wait
latch:
  %i.next = add i64 %i, 1
  %done = icmp eq i64 %i.next, %threads
  br i1 %done, label %exit, label %loop
exit:
  ret void
}

; Whether the slot reaches the state in time. The clock is read on every 32nd look.
define internal i1 @spin(ptr %slot, i32 %wanted, i64 %patience) nounwind {
entry:
  %since = call i64 @nanoseconds()
  br label %look
look:
  %looks = phi i32 [0, %entry], [%looks.next, %pause], [0, %clock]
  %state = load atomic i32, ptr %slot acquire, align 4
  %reached = icmp eq i32 %state, %wanted
  br i1 %reached, label %exit, label %pause
pause:
  call void @relax()
  %looks.next = add i32 %looks, 1
  %due = icmp eq i32 %looks.next, 32
  br i1 %due, label %clock, label %look
clock:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %late = icmp sgt i64 %waited, %patience
  br i1 %late, label %exit, label %look
exit:
  ret i1 %reached
}

define internal ptr @work(ptr %slot) nounwind {
entry:
  call void @reset_float_mode()
  %asleep.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %task.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %context.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %threads.at = getelementptr %Slot, ptr %slot, i64 0, i32 4
  %index.at = getelementptr %Slot, ptr %slot, i64 0, i32 8
  %mutex = getelementptr %Slot, ptr %slot, i64 0, i32 10
  %condition = getelementptr %Slot, ptr %slot, i64 0, i32 11
  %index = load i64, ptr %index.at
  %slots = load ptr, ptr @slots
  br label %idle
idle:
  %offered = call i1 @spin(ptr %slot, i32 1, i64 $spin_ns)
  br i1 %offered, label %accept, label %doze
accept:
  %outcome = cmpxchg ptr %slot, i32 1, i32 2 seq_cst monotonic
  %accepted = extractvalue { i32, i1 } %outcome, 1
  br i1 %accepted, label %serve, label %idle
serve:
  %task = load ptr, ptr %task.at
  %dismissed = icmp eq ptr %task, null
  br i1 %dismissed, label %exit, label %perform
exit:
  ret ptr null
perform:
  %context = load ptr, ptr %context.at
  %threads = load i64, ptr %threads.at
  call void @wake_children(ptr %slots, i64 %threads, i64 %index)
  call ptr @run(ptr %slots, i64 %threads, i64 %index, ptr %task, ptr %context)
  store atomic i32 0, ptr %slot release, align 4
  br label %idle
doze:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %asleep.at seq_cst, align 4
  %state = load atomic i32, ptr %slot seq_cst, align 4
  %needed = icmp eq i32 %state, 1
  br i1 %needed, label %rise, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  %asleep = load atomic i32, ptr %asleep.at monotonic, align 4
  %woken = icmp eq i32 %asleep, 0
  br i1 %woken, label %rise, label %sleep
rise:
  store atomic i32 0, ptr %asleep.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %idle
}

; Sets @started to the number of threads, the caller included, that the system would give.
define internal void @start_workers(i64 %wanted) nounwind {
entry:
  %attributes = alloca [16 x i64]
  %all.signals = alloca [16 x i64]
  %old.signals = alloca [16 x i64]
  %past = getelementptr %Slot, ptr null, i64 %wanted
  %bytes = ptrtoint ptr %past to i64
  %error = call i32 @posix_memalign(ptr @slots, i64 128, i64 %bytes)
  %allocated = icmp eq i32 %error, 0
  br i1 %allocated, label %prepare, label %exit
prepare:
  %slots = load ptr, ptr @slots
  call void @llvm.memset.p0.i64(ptr %slots, i8 0, i64 %bytes, i1 false)
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 $stack_bytes)
  ; A new thread inherits the mask, so that signals go to Python's threads.
  call i32 @sigfillset(ptr %all.signals)
  call i32 @pthread_sigmask(i32 $set_mask, ptr %all.signals, ptr %old.signals)
  br label %loop
loop:
  %i = phi i64 [1, %prepare], [%i.next, %started], [%i.next, %place]
  %more = icmp slt i64 %i, %wanted
  br i1 %more, label %create, label %finish
create:
  %slot = getelementptr %Slot, ptr %slots, i64 %i
  %index.at = getelementptr %Slot, ptr %slot, i64 0, i32 8
  %thread = getelementptr %Slot, ptr %slot, i64 0, i32 9
  %mutex = getelementptr %Slot, ptr %slot, i64 0, i32 10
  %condition = getelementptr %Slot, ptr %slot, i64 0, i32 11
  store i64 %i, ptr %index.at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %refusal = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @work, ptr %slot)
  %created = icmp eq i32 %refusal, 0
  %i.next = add i64 %i, 1
  br i1 %created, label %started, label %finish
started:
  %function = load ptr, ptr @tcsched_place_worker
  %is.set = icmp ne ptr %function, null
  br i1 %is.set, label %place, label %loop
place:
  %handle = load i64, ptr %thread
  call void %function(i64 %handle)
  br label %loop
finish:
  store i64 %i, ptr @started
  call i32 @pthread_sigmask(i32 $set_mask, ptr %old.signals, ptr null)
  call i32 @pthread_attr_destroy(ptr %attributes)
  br label %exit
exit:
  ret void
}
