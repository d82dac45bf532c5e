; For Linux. With OMP_PROC_BIND or OMP_PLACES, GNU OpenMP pins the thread that loads it to the first
; of its places. Together they are the CPUs that the program is meant to use, and they lie within
; the mask that it began with. hardware/host.py reads them in the same way.

; The n-th copy of the library that is wanted, and then its path.
%Search = type { i64, ptr }

@workers.mask = internal global [128 x i64] zeroinitializer
@gomp = private constant [8 x i8] c"libgomp\00"
@open.name = private constant [7 x i8] c"dlopen\00"
@close.name = private constant [8 x i8] c"dlclose\00"
@kmp.name = private constant [17 x i8] c"__kmpc_fork_call\00"
@places.name = private constant [19 x i8] c"omp_get_num_places\00"
@size.name = private constant [24 x i8] c"omp_get_place_num_procs\00"
@cpus.name = private constant [23 x i8] c"omp_get_place_proc_ids\00"

declare i32 @dl_iterate_phdr(ptr, ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare ptr @strstr(ptr, ptr)

; For the workers that start from now on. They would inherit the mask of a caller that is pinned.
define internal void @place_workers_on(ptr %mask) nounwind {
  call void @llvm.memcpy.p0.p0.i64(ptr @workers.mask, ptr %mask, i64 1024, i1 false)
  store ptr @place_worker, ptr @tcsched_place_worker
  ret void
}

define internal void @place_worker(i64 %thread) nounwind {
  call i32 @pthread_setaffinity_np(i64 %thread, i64 1024, ptr @workers.mask)
  ret void
}

; Widens a mask of 1024 bytes, if OpenMP has narrowed it, and says whether it did. Each wheel may
; bring a copy of the library, and one that comes late sees only the first place.
define internal i1 @unpin(ptr %mask) nounwind {
entry:
  %pinned = alloca [128 x i64]
  %search = alloca %Search
  %path.at = getelementptr %Search, ptr %search, i64 0, i32 1
  call void @llvm.memcpy.p0.p0.i64(ptr %pinned, ptr %mask, i64 1024, i1 false)
  %can.look = icmp ne ptr @dlsym, null
  br i1 %can.look, label %fetch, label %exit
fetch:
  %dlopen = call ptr @dlsym(ptr null, ptr @open.name)
  %dlclose = call ptr @dlsym(ptr null, ptr @close.name)
  %can.open = icmp ne ptr %dlopen, null
  br i1 %can.open, label %find, label %exit
find:
  %n = phi i64 [0, %fetch], [%n.next, %open], [%n.next, %ask]
  %n.next = add i64 %n, 1
  store i64 %n, ptr %search
  %outcome = call i32 @dl_iterate_phdr(ptr @find_gomp, ptr %search)
  %found = icmp ne i32 %outcome, 0
  br i1 %found, label %open, label %exit
open:
  %path = load ptr, ptr %path.at
  %library = call ptr %dlopen(ptr %path, i32 5)  ; RTLD_LAZY | RTLD_NOLOAD
  %opened = icmp ne ptr %library, null
  br i1 %opened, label %ask, label %find
ask:
  call void @add_places(ptr %library, ptr %pinned, ptr %mask)
  call i32 %dlclose(ptr %library)
  br label %find
exit:
  %order = call i32 @memcmp(ptr %mask, ptr %pinned, i64 1024)
  %wider = icmp ne i32 %order, 0
  ret i1 %wider
}

; A library's path is the second word of its `struct dl_phdr_info`.
define internal i32 @find_gomp(ptr %info, i64 %size, ptr %search) nounwind {
entry:
  %name.at = getelementptr ptr, ptr %info, i64 1
  %name = load ptr, ptr %name.at
  %part = call ptr @strstr(ptr %name, ptr @gomp)
  %is.gomp = icmp ne ptr %part, null
  br i1 %is.gomp, label %count, label %pass
count:
  %left = load i64, ptr %search
  %fewer = sub i64 %left, 1
  %counted = insertvalue %Search poison, i64 %fewer, 0
  %named = insertvalue %Search %counted, ptr %name, 1
  store %Search %named, ptr %search
  %is.wanted = icmp eq i64 %left, 0
  %stop = zext i1 %is.wanted to i32
  ret i32 %stop
pass:
  ret i32 0
}

; LLVM's OpenMP can go by the same name. A question would start it up, and so is not asked.
define internal void @add_places(ptr %library, ptr %pinned, ptr %mask) nounwind {
entry:
  %first = alloca [128 x i64]
  %kmp = call ptr @dlsym(ptr %library, ptr @kmp.name)
  %get.places = call ptr @dlsym(ptr %library, ptr @places.name)
  %is.gnu = icmp eq ptr %kmp, null
  %has.places = icmp ne ptr %get.places, null
  %answers = and i1 %is.gnu, %has.places
  br i1 %answers, label %compare, label %exit
compare:
  %places = call i32 %get.places()
  call void @llvm.memset.p0.i64(ptr %first, i8 0, i64 1024, i1 false)
  call void @add_place(ptr %library, i32 0, ptr %first)
  %order = call i32 @memcmp(ptr %first, ptr %pinned, i64 1024)
  %is.its.doing = icmp eq i32 %order, 0
  br i1 %is.its.doing, label %loop, label %exit
loop:
  %place = phi i32 [0, %compare], [%place.next, %loop]
  call void @add_place(ptr %library, i32 %place, ptr %mask)
  %place.next = add i32 %place, 1
  %more = icmp slt i32 %place.next, %places
  br i1 %more, label %loop, label %exit
exit:
  ret void
}

; A place that does not exist has no CPUs.
define internal void @add_place(ptr %library, i32 %place, ptr %mask) nounwind {
entry:
  %get.size = call ptr @dlsym(ptr %library, ptr @size.name)
  %get.cpus = call ptr @dlsym(ptr %library, ptr @cpus.name)
  %size = call i32 %get.size(i32 %place)
  %cpus = alloca i32, i32 %size
  call void %get.cpus(i32 %place, ptr %cpus)
  br label %loop
loop:
  %i = phi i32 [0, %entry], [%i.next, %add]
  %more = icmp slt i32 %i, %size
  br i1 %more, label %add, label %exit
add:  ; the mask holds every CPU, or sched_getaffinity would have refused it
  %cpu.at = getelementptr i32, ptr %cpus, i32 %i
  %cpu = load i32, ptr %cpu.at
  %byte.number = lshr i32 %cpu, 3
  %bit.number = and i32 %cpu, 7
  %wide.bit = shl i32 1, %bit.number
  %bit = trunc i32 %wide.bit to i8
  %byte.at = getelementptr i8, ptr %mask, i32 %byte.number
  %byte = load i8, ptr %byte.at
  %with.it = or i8 %byte, %bit
  store i8 %with.it, ptr %byte.at
  %i.next = add i32 %i, 1
  br label %loop
exit:
  ret void
}
