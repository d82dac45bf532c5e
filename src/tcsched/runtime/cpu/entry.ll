; The builtin `enter(words, inputs, outputs, spans)`, through which Python calls kernels.
; `words` is a bytes object of 64-bit integers: the kernel's address, then its variables. The next
; two are tuples whose items are NumPy arrays or addresses. `spans` is empty, or has two integers for
; each of those: where its bytes start and stop, from its address. If an address is null, or the span
; of an output meets another, nothing runs and the result is False. It is True if the kernel succeeds,
; and otherwise the status, value and extent of its report. A signal's handler may raise instead.
; entry.py fills in the names that start with a dollar.

@name = private constant [6 x i8] c"enter\00"
@three.numbers = private constant [4 x i8] c"iLL\00"
; A PyMethodDef. 128 is METH_FASTCALL.
@tcsched_method = global { ptr, ptr, i32, ptr } { ptr @name, ptr @enter, i32 128, ptr null }

@PyLong_Type = external global i8

declare ptr @Py_BuildValue(ptr, ...)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)

define internal ptr @enter(ptr %self, ptr %objects, i64 %four) {
  %report = alloca %Call
  %inputs.at = getelementptr ptr, ptr %objects, i64 1
  %outputs.at = getelementptr ptr, ptr %objects, i64 2
  %spans.at = getelementptr ptr, ptr %objects, i64 3
  %spans = load ptr, ptr %spans.at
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
  %inputs.exist = call i1 @addresses(ptr %inputs, i64 %input.count, ptr %arguments)
  %outputs.exist = call i1 @addresses(ptr %outputs, i64 %output.count, ptr %for.outputs)
  %variables = getelementptr i64, ptr %words, i64 1
  %variable.bytes = sub i64 %length, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %for.variables, ptr %variables, i64 %variable.bytes, i1 false)
  %exist = and i1 %inputs.exist, %outputs.exist
  %are.apart = call i1 @apart(ptr %arguments, ptr %spans, i64 %input.count)
  %may.run = and i1 %exist, %are.apart
  br i1 %may.run, label %run, label %decline

decline:
  %declined = call ptr @PyBool_FromLong(i64 0)
  ret ptr %declined

run:
  %kernel = load ptr, ptr %words, align 1
  %thread = call ptr @PyEval_SaveThread()
  call void @watch(ptr %report, ptr %thread)
  %status = call i32 %kernel(ptr %arguments, ptr %report)
  call void @PyEval_RestoreThread(ptr %thread)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %succeed, label %stopped

stopped:
  %error = call ptr @PyErr_Occurred()
  %raised = icmp ne ptr %error, null
  br i1 %raised, label %raise, label %fail

raise:
  ret ptr null

succeed:
  %done = call ptr @PyBool_FromLong(i64 1)
  ret ptr %done

fail:
  %reported = load $report, ptr %report
  %value = extractvalue $report %reported, 1
  %extent = extractvalue $report %reported, 2
  %failure = call ptr (ptr, ...) @Py_BuildValue(ptr @three.numbers, i32 %status, i64 %value, i64 %extent)
  ret ptr %failure
}

define internal i1 @addresses(ptr %arrays, i64 %count, ptr %into) {
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%i.next, %keep]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %look, label %exit
look:
  %item = call ptr @PyTuple_GetItem(ptr %arrays, i64 %i)
  %type.at = getelementptr i8, ptr %item, i64 $type_offset
  %type = load ptr, ptr %type.at
  %is.integer = icmp eq ptr %type, @PyLong_Type
  br i1 %is.integer, label %integer, label %array
integer:
  %given = call ptr @PyLong_AsVoidPtr(ptr %item)
  %is.null = icmp eq ptr %given, null
  br i1 %is.null, label %fail, label %keep
array:
  %data.at = getelementptr i8, ptr %item, i64 $data_offset
  %held = load ptr, ptr %data.at
  br label %keep
keep:
  %data = phi ptr [%given, %integer], [%held, %array]
  %word = getelementptr ptr, ptr %into, i64 %i
  store ptr %data, ptr %word
  %i.next = add i64 %i, 1
  br label %loop
exit:
  ret i1 true
fail:
  ret i1 false
}

; Compares each array from %first on with all those before it.
define internal i1 @apart(ptr %addresses, ptr %bytes, i64 %first) {
entry:
  %spans = call ptr @PyBytes_AsString(ptr %bytes)
  %length = call i64 @PyBytes_Size(ptr %bytes)
  %count = lshr i64 %length, 4
  br label %outer
outer:
  %i = phi i64 [%first, %entry], [%i.next, %inner]
  %i.next = add i64 %i, 1
  %more = icmp slt i64 %i, %count
  br i1 %more, label %inner, label %yes
inner:
  %j = phi i64 [0, %outer], [%j.next, %compare]
  %j.next = add i64 %j, 1
  %before = icmp slt i64 %j, %i
  br i1 %before, label %compare, label %outer
compare:
  %a = call <2 x i64> @ends(ptr %addresses, ptr %spans, i64 %i)
  %b = call <2 x i64> @ends(ptr %addresses, ptr %spans, i64 %j)
  %starts = shufflevector <2 x i64> %a, <2 x i64> %b, <2 x i32> <i32 0, i32 2>
  %stops = shufflevector <2 x i64> %b, <2 x i64> %a, <2 x i32> <i32 1, i32 3>
  %below = icmp ult <2 x i64> %starts, %stops
  %meet = call i1 @llvm.vector.reduce.and.v2i1(<2 x i1> %below)
  br i1 %meet, label %no, label %inner
yes:
  ret i1 true
no:
  ret i1 false
}

define internal <2 x i64> @ends(ptr %addresses, ptr %spans, i64 %i) {
  %address.at = getelementptr i64, ptr %addresses, i64 %i
  %address = load <1 x i64>, ptr %address.at, align 8
  %twice = shufflevector <1 x i64> %address, <1 x i64> poison, <2 x i32> zeroinitializer
  %span.at = getelementptr [2 x i64], ptr %spans, i64 %i
  %span = load <2 x i64>, ptr %span.at, align 1
  %ends = add <2 x i64> %twice, %span
  ret <2 x i64> %ends
}
