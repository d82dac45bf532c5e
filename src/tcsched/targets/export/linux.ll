; The end of threads.ll for Linux, where affinity and a container's quota narrow the CPUs.
; openmp.ll comes next.

@tcsched_place_worker = external global ptr
@v2.limit = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@v1.quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@v1.period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"
@mode = private constant [3 x i8] c"re\00"
@format = private constant [8 x i8] c"%ld %ld\00"

declare i32 @fclose(ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @sched_getaffinity(i32, i64, ptr)

define internal i64 @narrowed(i64 %online) nounwind {
entry:
  %quota.at = alloca i64
  %period.at = alloca i64
  %cpus = call i64 @affinity(i64 %online)
  store i64 0, ptr %quota.at
  store i64 0, ptr %period.at
  call void @read_numbers(ptr @v2.limit, ptr %quota.at, ptr %period.at)
  call void @read_numbers(ptr @v1.quota, ptr %quota.at, ptr %quota.at)
  call void @read_numbers(ptr @v1.period, ptr %period.at, ptr %period.at)
  %quota = load i64, ptr %quota.at
  %period = load i64, ptr %period.at
  %lesser = call i64 @llvm.smin.i64(i64 %quota, i64 %period)
  %limited = icmp sgt i64 %lesser, 0
  br i1 %limited, label %limit, label %free
limit:
  %short = sub i64 %quota, 1
  %whole = udiv i64 %short, %period
  %worth = add i64 %whole, 1
  %least = call i64 @llvm.smin.i64(i64 %cpus, i64 %worth)
  ret i64 %least
free:
  ret i64 %cpus
}

; Leaves alone whichever number the file does not have.
define internal void @read_numbers(ptr %path, ptr %first, ptr %second) nounwind {
entry:
  %file = call ptr @fopen(ptr %path, ptr @mode)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %exit, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @format, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %exit
exit:
  ret void
}

; The CPUs of the calling thread, which the workers inherit unless OpenMP has pinned it.
define internal i64 @affinity(i64 %online) nounwind {
entry:
  %mask = alloca [128 x i64]
  %error = call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  %known = icmp eq i32 %error, 0
  br i1 %known, label %widen, label %exit
widen:
  %was.pinned = call i1 @unpin(ptr %mask)
  br i1 %was.pinned, label %place, label %loop
place:
  call void @place_workers_on(ptr %mask)
  br label %loop
loop:
  %i = phi i64 [0, %widen], [0, %place], [%i.next, %loop]
  %sum = phi i64 [0, %widen], [0, %place], [%sum.next, %loop]
  %word.at = getelementptr i64, ptr %mask, i64 %i
  %word = load i64, ptr %word.at
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %sum.next = add i64 %sum, %bits
  %i.next = add i64 %i, 1
  %done = icmp eq i64 %i.next, 128
  br i1 %done, label %exit, label %loop
exit:
  %cpus = phi i64 [%online, %entry], [%sum.next, %loop]
  ret i64 %cpus
}
