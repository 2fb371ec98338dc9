"""XLA's foreign function interface as LLVM types, and the calls of it that our handlers share.

They follow `xla/ffi/api/c_api.h`, which ships with jaxlib. Each structure starts with its size and
a list of extensions, and later versions only add fields at the end.
"""

from __future__ import annotations

MAJOR_VERSION, MINOR_VERSION = 0, 3
METADATA_EXTENSION = 1
NOT_FOUND, INTERNAL = 5, 13  # error codes

# Positions in the table of XLA's functions.
CREATE_ERROR, DESTROY_ERROR, GET_STREAM, SCHEDULE, COUNT_THREADS, GET_DEVICE = 0, 2, 4, 11, 12, 17

SOURCE = f"""\
%Version = type {{ i64, ptr, i32, i32 }}
%Api = type {{ i64, ptr, %Version, ptr, [0 x ptr] }}
%Buffers = type {{ i64, ptr, i64, ptr, ptr }}
%Attributes = type {{ i64, ptr, i64, ptr, ptr, ptr }}
; After the header: the API, the context, the stage, the arguments, the results, the attributes.
%Call = type {{ i64, ptr, ptr, ptr, i32, %Buffers, %Buffers, %Attributes }}
%Buffer = type {{ i64, ptr, i32, ptr }}
%Array = type {{ i32, i64, ptr }}
%Extension = type {{ i64, i32, ptr, ptr }}
%Metadata = type {{ i64, %Version, i32 }}

; Calls one of XLA's functions on a structure that has these fields and that size. It gives an error
; or null, and the second field as XLA has left it.
define internal {{ ptr, i64 }} @ask(ptr %call, i64 %which, i64 %bytes, ptr %a, i64 %b, ptr %c) {{
  %arguments = alloca {{ i64, ptr, ptr, i64, ptr }}
  %with_size = insertvalue {{ i64, ptr, ptr, i64, ptr }} zeroinitializer, i64 %bytes, 0
  %with_a = insertvalue {{ i64, ptr, ptr, i64, ptr }} %with_size, ptr %a, 2
  %with_b = insertvalue {{ i64, ptr, ptr, i64, ptr }} %with_a, i64 %b, 3
  %with_c = insertvalue {{ i64, ptr, ptr, i64, ptr }} %with_b, ptr %c, 4
  store {{ i64, ptr, ptr, i64, ptr }} %with_c, ptr %arguments
  %api_field = getelementptr %Call, ptr %call, i64 0, i32 2
  %api = load ptr, ptr %api_field
  %entry = getelementptr %Api, ptr %api, i64 0, i32 4, i64 %which
  %function = load ptr, ptr %entry
  %error = call ptr %function(ptr %arguments)
  %b_field = getelementptr i64, ptr %arguments, i64 3
  %answer = load i64, ptr %b_field
  %with_error = insertvalue {{ ptr, i64 }} undef, ptr %error, 0
  %both = insertvalue {{ ptr, i64 }} %with_error, i64 %answer, 1
  ret {{ ptr, i64 }} %both
}}

; The same, with the call's context as the first field.
define internal {{ ptr, i64 }} @ask_context(ptr %call, i64 %which, i64 %bytes, i64 %b, ptr %c) {{
  %field = getelementptr %Call, ptr %call, i64 0, i32 3
  %context = load ptr, ptr %field
  %both = call {{ ptr, i64 }} @ask(ptr %call, i64 %which, i64 %bytes, ptr %context, i64 %b, ptr %c)
  ret {{ ptr, i64 }} %both
}}

define internal ptr @new_error(ptr %call, ptr %text, i64 %code) {{
  %both = call {{ ptr, i64 }} @ask(
      ptr %call, i64 {CREATE_ERROR}, i64 28, ptr %text, i64 %code, ptr null)
  %error = extractvalue {{ ptr, i64 }} %both, 0
  ret ptr %error
}}

; Whether what was asked has failed. The error is destroyed.
define internal i1 @has_failed(ptr %call, {{ ptr, i64 }} %both) {{
entry:
  %error = extractvalue {{ ptr, i64 }} %both, 0
  %failed = icmp ne ptr %error, null
  br i1 %failed, label %destroy, label %done
destroy:
  call {{ ptr, i64 }} @ask(ptr %call, i64 {DESTROY_ERROR}, i64 24, ptr %error, i64 0, ptr null)
  br label %done
done:
  ret i1 %failed
}}

; XLA calls a handler as it is registered, to learn its version. It refuses one that it cannot run.
define internal i1 @answers_handshake(ptr %call) {{
entry:
  %field = getelementptr %Call, ptr %call, i64 0, i32 1
  br label %look
look:
  %link = phi ptr [%field, %entry], [%next, %inspect]
  %extension = load ptr, ptr %link
  %is_end = icmp eq ptr %extension, null
  br i1 %is_end, label %no, label %inspect
inspect:
  %type_field = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %next = getelementptr %Extension, ptr %extension, i64 0, i32 2
  %type = load i32, ptr %type_field
  %is_metadata = icmp eq i32 %type, {METADATA_EXTENSION}
  br i1 %is_metadata, label %answer, label %look
answer:
  %metadata_field = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata_field
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  %traits = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store %Version {{ i64 24, ptr null, i32 {MAJOR_VERSION}, i32 {MINOR_VERSION} }}, ptr %version
  store i32 0, ptr %traits
  ret i1 true
no:
  ret i1 false
}}
"""
