; Follows pool.ll inside Python, and ends its workers. The next parallel loop starts new ones.

declare void @free(ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_destroy(ptr)

; For the moment before a fork, so that the process has no threads but those that its user made.
; If the pool is busy, the user has made one anyway.
define void @tcsched_stop_idle_workers() nounwind {
entry:
  %was.busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %was.busy, 0
  br i1 %free, label %stop, label %exit
stop:
  call void @stop_workers()
  store atomic i32 0, ptr @busy release, align 4
  br label %exit
exit:
  ret void
}

; Offers each worker a null task, and waits for it to end. The caller has set @busy.
define internal void @stop_workers() nounwind {
entry:
  %started = load i64, ptr @started
  %slots = load ptr, ptr @slots
  switch i64 %started, label %dismiss [i64 0, label %exit  i64 1, label %release]
dismiss:
  call void @share(ptr %slots, i64 %started, ptr null, ptr null, i64 0)
  call void @offer(ptr %slots, i64 %started)
  br label %wake
wake:
  %parent = phi i64 [0, %dismiss], [%parent.next, %wake]
  call void @wake_children(ptr %slots, i64 %started, i64 %parent)
  %parent.next = add i64 %parent, 1
  %woken = icmp eq i64 %parent.next, %started
  br i1 %woken, label %join, label %wake
join:
  %i = phi i64 [1, %wake], [%i.next, %join]
  %thread.at = getelementptr %Slot, ptr %slots, i64 %i, i32 9
  %mutex = getelementptr %Slot, ptr %slots, i64 %i, i32 10
  %condition = getelementptr %Slot, ptr %slots, i64 %i, i32 11
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr null)
  call i32 @pthread_mutex_destroy(ptr %mutex)
  call i32 @pthread_cond_destroy(ptr %condition)
  %i.next = add i64 %i, 1
  %joined = icmp eq i64 %i.next, %started
  br i1 %joined, label %release, label %join
release:
  call void @free(ptr %slots)
  store i64 0, ptr @started
  br label %exit
exit:
  ret void
}
