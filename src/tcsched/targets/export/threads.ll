; Sets up the thread pool of an exported kernel, as pool.py does inside Python.
; cpu.py fills in the names that start with a dollar, and appends @narrowed for the system.

@tcsched_threads = external global i64
@is_set_up = internal global i32 0
@variable = private constant [20 x i8] c"TCSCHED_NUM_THREADS\00"
@openmp.variable = private constant [16 x i8] c"OMP_NUM_THREADS\00"
@opener = private constant [7 x i8] c"dlopen\00"

declare void @tcsched_parallel(ptr, ptr, i64)
declare void @tcsched_forget_workers()
declare ptr @getenv(ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i64 @strtol(ptr, ptr, i32)
declare i64 @sysconf(i32)
; Weak, since they are in libdl before glibc 2.34, and only a program that has them can unload us.
; dlopen is looked up, as a reference to it makes a static link print a warning.
declare extern_weak i32 @dladdr(ptr, ptr)
declare extern_weak ptr @dlsym(ptr, ptr)

; The linker keeps one of these for all objects, and with it one object's pool. There is no lock:
; a call that arrives during the set-up finds a pool of one thread.
define weak void @$name(ptr %task, ptr %context, i64 %count) nounwind {
entry:
  %seen = load atomic i32, ptr @is_set_up monotonic, align 4
  %late = icmp ne i32 %seen, 0
  br i1 %late, label %run, label %race
race:
  %before = atomicrmw xchg ptr @is_set_up, i32 1 monotonic
  %first = icmp eq i32 %before, 0
  br i1 %first, label %set.up, label %run
set.up:
  call void @stay_loaded()
  %error = call i32 @pthread_atfork(ptr null, ptr null, ptr @tcsched_forget_workers)
  %registered = icmp eq i32 %error, 0
  br i1 %registered, label %widen, label %run
widen:
  %threads = call i64 @thread_count()
  store atomic i64 %threads, ptr @tcsched_threads release, align 8
  br label %run
run:
  call void @tcsched_parallel(ptr %task, ptr %context, i64 %count)
  ret void
}

; The workers never end, so a library that holds their code must outlast dlclose.
define internal void @stay_loaded() nounwind {
entry:
  %info = alloca [4 x ptr]
  %can.look = icmp ne ptr @dladdr, null
  %can.open = icmp ne ptr @dlsym, null
  %can = and i1 %can.look, %can.open
  br i1 %can, label %look, label %exit
look:
  %outcome = call i32 @dladdr(ptr @is_set_up, ptr %info)
  %found = icmp ne i32 %outcome, 0
  br i1 %found, label %fetch, label %exit
fetch:
  %dlopen = call ptr @dlsym(ptr inttoptr (i64 $anywhere to ptr), ptr @opener)
  %missing = icmp eq ptr %dlopen, null
  br i1 %missing, label %exit, label %hold
hold:
  %file = load ptr, ptr %info
  call ptr %dlopen(ptr %file, i32 $no_load)
  br label %exit
exit:
  ret void
}

define internal i64 @thread_count() nounwind {
  %online = call i64 @sysconf(i32 $online)
  %allowed = call i64 @narrowed(i64 %online)
  %most = call i64 @setting(ptr @openmp.variable, i1 true, i64 $max_threads)
  %capped = call i64 @llvm.smin.i64(i64 %allowed, i64 %most)
  %default = call i64 @llvm.smax.i64(i64 %capped, i64 1)
  %threads = call i64 @setting(ptr @variable, i1 false, i64 %default)
  ret i64 %threads
}

; The count in a variable of the environment, or the first of a list, if that is a sane one.
define internal i64 @setting(ptr %name, i1 %is.list, i64 %otherwise) nounwind {
entry:
  %end.at = alloca ptr
  %text = call ptr @getenv(ptr %name)
  %unset = icmp eq ptr %text, null
  br i1 %unset, label %ignore, label %parse
parse:
  %asked = call i64 @strtol(ptr %text, ptr %end.at, i32 10)
  %end = load ptr, ptr %end.at
  %rest = load i8, ptr %end
  %is.blank = icmp ule i8 %rest, 32
  %is.comma = icmp eq i8 %rest, 44
  %goes.on = and i1 %is.list, %is.comma
  %whole = or i1 %is.blank, %goes.on
  %others = sub i64 %asked, 1
  %sane = icmp ult i64 %others, $max_threads
  %valid = and i1 %whole, %sane
  br i1 %valid, label %obey, label %ignore
obey:
  ret i64 %asked
ignore:
  ret i64 %otherwise
}
