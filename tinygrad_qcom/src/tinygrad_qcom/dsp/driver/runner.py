"""The one library that FastRPC opens. It loads kernels, and runs a list of them in one call.

A list is 8-byte slots. Each command has one with its function and its length in bytes, and then its
arguments. The function 0 copies memory: its arguments are a destination, a source and a length.
"""

from __future__ import annotations

import functools

from tinygrad_qcom.dsp.compiler.compiler import build
from tinygrad_qcom.dsp.compiler.scalars import ATTRIBUTES
from tinygrad_qcom.dsp.driver.fastrpc import AEE_EUNSUPPORTED, Scalars

FILE_NAME, EXPORT = "libtinycore_skel.so", "tinycore_skel_handle_invoke"
URI = f"file:///{FILE_NAME}?{EXPORT}&_modver=1.0&_dom=cdsp"
LOAD = Scalars(2, 3, 1)
"""Takes a new name, a shared object and a symbol; gives a handle and the symbol's address, or 0."""
UNLOAD = Scalars(3, 1, 0)
RUN = Scalars(4, 1, 0)
IMPORTS = {
    "dlopenbuf": 4,
    "dlsym": 2,
    "dlclose": 1,
    "memcpy": 3,
    "qurt_hvx_lock": 1,
    "qurt_hvx_unlock": 0,
    "qurt_mem_cache_clean": 4,
}
"""The firmware's functions that it calls, with how many words each takes."""
RTLD_NOW, QURT_HVX_MODE_128B = 2, 1
FLUSH_AND_INVALIDATE_DATA = (0, 0, 4, 1)  # QURT_MEM_CACHE_FLUSH_INVALIDATE_ALL, QURT_MEM_DCACHE
_OPEN, _CLOSE = Scalars(0, 2, 0).word | 1, Scalars(1, 0, 0).word | 0x10  # a handle out, and one in


def _call(result: str, name: str, *arguments: object) -> str:
    """Through a pointer that the loader fills in."""
    return (
        f"%{result}.function = load volatile ptr, ptr @{name}.pointer\n"
        f"  %{result} = call i32 %{result}.function({', '.join(f'i32 {x}' for x in arguments)})"
    )


def _word(result: str, start: str, number: int) -> str:
    """Read word `number` from the address in the i32 `start`."""
    return (
        f"%{result}.start = inttoptr i32 %{start} to ptr\n"
        f"  %{result}.at = getelementptr i32, ptr %{result}.start, i32 {number}\n"
        f"  %{result} = load i32, ptr %{result}.at"
    )


# Each of `%buffers` is two words: an address and a length, or a handle.
_SOURCE = f"""
define i32 @{EXPORT}(i64 %handle, i32 %scalars, i32 %buffers) {ATTRIBUTES} {{
entry:
  switch i32 %scalars, label %unknown [
    i32 {_OPEN}, label %open  i32 {_CLOSE}, label %done  i32 {LOAD.word}, label %load
    i32 {UNLOAD.word}, label %unload  i32 {RUN.word}, label %run ]
unknown:
  ret i32 {AEE_EUNSUPPORTED}
open:
  {_word("opened", "buffers", 4)}
  store i64 1, ptr %opened.at, align 4
  br label %done
load:
  {_word("name", "buffers", 0)}
  {_word("binary", "buffers", 2)}
  {_word("size", "buffers", 3)}
  {_word("symbol", "buffers", 4)}
  {_word("answer", "buffers", 6)}
  {_word("first", "answer", 0)}
  {_word("second", "answer", 1)}
  {_call("library", "dlopenbuf", "%name", "%binary", "%size", RTLD_NOW)}
  store i32 %library, ptr %first.at
  store i32 0, ptr %second.at
  %missing = icmp eq i32 %library, 0
  br i1 %missing, label %done, label %find
find:
  {_call("found", "dlsym", "%library", "%symbol")}
  store i32 %found, ptr %second.at
  br label %done
unload:
  {_word("given", "buffers", 0)}
  {_word("old", "given", 0)}
  {_call("closed", "dlclose", "%old")}
  ret i32 %closed
run:
  {_word("list", "buffers", 0)}
  {_word("length", "buffers", 1)}
  %end = add i32 %list, %length
  {_call("locked", "qurt_hvx_lock", QURT_HVX_MODE_128B)}
  %refused = icmp ne i32 %locked, 0
  br i1 %refused, label %busy, label %begin
busy:
  ret i32 %locked
begin:
  {_call("before", "qurt_mem_cache_clean", *FLUSH_AND_INVALIDATE_DATA)}
  br label %each
each:
  %command = phi i32 [%list, %begin], [%next, %launch], [%next, %copy]
  %more = icmp ult i32 %command, %end
  br i1 %more, label %decode, label %finish
decode:
  {_word("address", "command", 0)}
  {_word("step", "command", 1)}
  %next = add i32 %command, %step
  %copies = icmp eq i32 %address, 0
  br i1 %copies, label %copy, label %launch
launch:
  %kernel = inttoptr i32 %address to ptr
  %arguments = add i32 %command, 8
  call void %kernel(i32 %arguments)
  br label %each
copy:
  {_word("destination", "command", 2)}
  {_word("source", "command", 4)}
  {_word("count", "command", 6)}
  {_call("copied", "memcpy", "%destination", "%source", "%count")}
  br label %each
finish:
  {_call("after", "qurt_mem_cache_clean", *FLUSH_AND_INVALIDATE_DATA)}
  {_call("unlocked", "qurt_hvx_unlock")}
  br label %done
done:
  ret i32 0
}}
"""


@functools.cache
def runner_library() -> bytes:
    pointers = (f"declare void @{x}()\n@{x}.pointer = internal global ptr @{x}\n" for x in IMPORTS)
    return build(_SOURCE + "".join(pointers), EXPORT)
