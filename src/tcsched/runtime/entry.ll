; The builtin `enter(words, inputs, outputs) -> status`, through which Python calls every kernel.
; `words` is a bytes object of 64-bit integers: the kernel's address, then its variables. The other
; two are tuples of NumPy arrays. entry.py fills in the name that starts with a dollar.

@name = private constant [6 x i8] c"enter\00"
; A PyMethodDef. 128 is METH_FASTCALL.
@tcsched_method = global { ptr, ptr, i32, ptr } { ptr @name, ptr @enter, i32 128, ptr null }

declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyLong_FromLong(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)

define internal ptr @enter(ptr %self, ptr %objects, i64 %three) {
  %inputs.at = getelementptr ptr, ptr %objects, i64 1
  %outputs.at = getelementptr ptr, ptr %objects, i64 2
  %bytes = load ptr, ptr %objects
  %inputs = load ptr, ptr %inputs.at
  %outputs = load ptr, ptr %outputs.at
  %words = call ptr @PyBytes_AsString(ptr %bytes)
  %length = call i64 @PyBytes_Size(ptr %bytes)
  %input.count = call i64 @PyTuple_Size(ptr %inputs)
  %output.count = call i64 @PyTuple_Size(ptr %outputs)
  %array.count = add i64 %input.count, %output.count
  %word.count = lshr i64 %length, 3
  %count = add i64 %array.count, %word.count

  %arguments = alloca i64, i64 %count
  %for.outputs = getelementptr i64, ptr %arguments, i64 %input.count
  %for.variables = getelementptr i64, ptr %arguments, i64 %array.count
  call void @addresses(ptr %inputs, i64 %input.count, ptr %arguments)
  call void @addresses(ptr %outputs, i64 %output.count, ptr %for.outputs)
  %variables = getelementptr i64, ptr %words, i64 1
  %variable.bytes = sub i64 %length, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %for.variables, ptr %variables, i64 %variable.bytes, i1 false)

  %kernel = load ptr, ptr %words, align 1
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %kernel(ptr %arguments)
  call void @PyEval_RestoreThread(ptr %thread)
  %wide = sext i32 %status to i64
  %result = call ptr @PyLong_FromLong(i64 %wide)
  ret ptr %result
}

define internal void @addresses(ptr %arrays, i64 %count, ptr %into) {
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%i.next, %copy]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %copy, label %exit
copy:
  %array = call ptr @PyTuple_GetItem(ptr %arrays, i64 %i)
  %data.at = getelementptr i8, ptr %array, i64 $data_offset
  %data = load ptr, ptr %data.at
  %word = getelementptr ptr, ptr %into, i64 %i
  store ptr %data, ptr %word
  %i.next = add i64 %i, 1
  br label %loop
exit:
  ret void
}
