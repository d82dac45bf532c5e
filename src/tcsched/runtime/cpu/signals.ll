; Comes before entry.ll, and lets Python handle signals while the main thread is in a long kernel.
; If a handler raises, the kernel stops. entry.py appends @is_main_thread for the system.

%Call = type {
  $report,  ; 0 what the kernel sees
  ptr,      ; 1 the caller's PyThreadState
  i64,      ; 2 the caller's pthread_t
  i64       ; 3 when to look for signals next, or 0 before the first poll
}

declare i32 @PyErr_CheckSignals()
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare i64 @pthread_self()

define internal void @watch(ptr %call, ptr %state) nounwind {
  %caller = call i64 @pthread_self()
  %blank = insertvalue %Call zeroinitializer, ptr @poll, 0, 3
  %stated = insertvalue %Call %blank, ptr %state, 1
  %whole = insertvalue %Call %stated, i64 %caller, 2
  store %Call %whole, ptr %call
  ret void
}

; Whether the kernel must stop. That is also so once another of its threads has failed.
define internal i1 @poll(ptr %call) nounwind {
entry:
  %float.mode = alloca [8 x i64]
  %state.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %caller.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %due.at = getelementptr %Call, ptr %call, i64 0, i32 3
  %status = load atomic i32, ptr %call monotonic, align 4
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %stop, label %identify
identify:
  %caller = load i64, ptr %caller.at
  %self = call i64 @pthread_self()
  %is.caller = icmp eq i64 %self, %caller
  br i1 %is.caller, label %begin, label %go.on
begin:
  %due = load i64, ptr %due.at
  %is.first = icmp eq i64 %due, 0
  br i1 %is.first, label %postpone, label %time
time:
  %now = call i64 @nanoseconds()
  %late = icmp sge i64 %now, %due
  br i1 %late, label %qualify, label %go.on
qualify:  ; no other thread runs handlers, and one that asked for the GIL at exit would be ended
  %is.main = call i1 @is_main_thread()
  br i1 %is.main, label %handle, label %postpone
handle:
  %state = load ptr, ptr %state.at
  call i32 @fegetenv(ptr %float.mode)  ; with the flags, from which a loop may learn of a NaN
  call void @PyEval_RestoreThread(ptr %state)
  %outcome = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  call i32 @fesetenv(ptr %float.mode)
  %raised = icmp ne i32 %outcome, 0
  br i1 %raised, label %interrupt, label %postpone
postpone:
  %then = call i64 @nanoseconds()
  %next = add i64 %then, $patience_ns
  store i64 %next, ptr %due.at
  br label %go.on
interrupt:
  store atomic i32 $interrupted, ptr %call monotonic, align 4
  br label %stop
stop:
  ret i1 true
go.on:
  ret i1 false
}

