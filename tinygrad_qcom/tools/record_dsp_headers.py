"""Records what Qualcomm's FastRPC sources say of each struct, number and message that we use.

    python tools/record_dsp_headers.py FASTRPC_CHECKOUT > tests/dsp_headers.json

The checkout is github.com/qualcomm/fastrpc. Its headers give the layouts, its stubs make the calls
to the DSP, and its skeletons answer calls from the DSP, in front of a file and a heap of ours.
"""

from __future__ import annotations

import json
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tinygrad_qcom.dsp.driver import fastrpc
from tinygrad_qcom.dsp.driver.fastrpc import words

SOURCES = "remotectl_stub adsp_listener_stub apps_remotectl_skel apps_std_skel apps_mem_skel"
HEADERS = "stdio string sys/stat AEEStdErr remote fastrpc_ioctl listener_buf apps_std apps_mem"
RENAMED = {
    "REMOTECTL_HANDLE": "_const_remotectl_handle",
    "LISTENER_HANDLE": "_const_adsp_listener_handle",
}
PRELUDE = r"""
#include "apps_remotectl.h"
#include "remotectl.h"
#include "adsp_listener.h"
typedef int Skeleton(uint32_t, remote_arg *);
Skeleton apps_remotectl_skel_invoke, apps_std_skel_invoke, apps_mem_skel_invoke;
static void hex(const void *data, size_t count) {
  printf("\"");
  for (size_t i = 0; i < count; i++) printf("%02x", ((const unsigned char *)data)[i]);
  printf("\"");
}
int remote_handle_invoke(remote_handle handle, uint32_t sc, remote_arg *x) {
  int in = REMOTE_SCALARS_INBUFS(sc), all = in + REMOTE_SCALARS_OUTBUFS(sc);
  printf("[\"sent\", [%u, %u", handle, sc);
  for (int i = 0; i < all; i++) {
    printf(", ");
    if (i < in) hex(x[i].buf.pv, x[i].buf.nLen); else printf("%zu", x[i].buf.nLen);
  }
  printf("]]\n");
  return 0;
}
static void ask(int handle, int method, int in, int out, remote_arg *x) {
  Skeleton *all[] = {apps_remotectl_skel_invoke, apps_std_skel_invoke, apps_mem_skel_invoke};
  _Alignas(8) char call[512] = {0}, answer[512] = {0};
  uint32_t sc = REMOTE_SCALARS_MAKE(method, in, out);
  struct sbuf to, from;
  sbuf_init(&to, 0, call, 512), sbuf_init(&from, 0, answer, 512);
  pack_in_bufs(&to, x, in), pack_out_lens(&to, x + in, out), pack_out_bufs(&from, x + in, out);
  int result = all[handle](sc, x);
  printf("[\"answered\", [%d, %u, ", handle, sc), hex(call, sbuf_needed(&to));
  printf(", %d, ", result), hex(answer, result ? 0 : sbuf_needed(&from)), printf("]]\n");
}
static FILE *file;
static int numbered;
static int is_ours(const char *path) { return strstr(path, "digits.so") != 0; }
int apps_remotectl_open(const char *name, int *handle, char *text, int room, int *error) {
  return *handle = strcmp(name, "apps_std") ? 2 : 1, *error = 0;
}
int apps_remotectl_close(int handle, char *text, int room, int *error) { return *error = 0; }
int apps_std_fopen(const char *path, const char *mode, int *number) {
  if (!is_ours(path)) return 2;
  return file = fmemopen("0123456789", 10, mode), *number = ++numbered, 0;
}
int apps_std_fopen_with_env(const char *a, const char *b, const char *path, const char *c, int *n) {
  return apps_std_fopen(path, c, n);
}
int apps_std_fclose(int n) { return fclose(file); }
int apps_std_fread(int n, unsigned char *to, int room, int *count, int *end) {
  return *count = fread(to, 1, room, file), *end = feof(file), 0;
}
int apps_std_ftell(int n, int *at) { return *at = ftell(file), 0; }
int apps_std_fseek(int n, int by, apps_std_SEEK from) {
  return fseek(file, by, from == APPS_STD_SEEK_END ? 2 : from == APPS_STD_SEEK_CUR);
}
int apps_std_flen(int n, uint64_t *length) { return *length = 10, 0; }
int apps_std_feof(int n, int *end) { return *end = feof(file), 0; }
int apps_std_fileExists(const char *path, bool *is) { return *is = is_ours(path), 0; }
int apps_std_stat(const char *path, apps_std_STAT *x) {
  return *x = (apps_std_STAT){.mode = S_IFREG | 0444, .nlink = 1, .size = 10}, 0;
}
int apps_mem_request_map64(int heap, uint32_t ours, uint32_t flags, uint64_t at, int64_t length,
                           uint64_t *host, uint64_t *dsp) {
  return *host = 0, *dsp = flags + length, 0;
}
int apps_mem_request_unmap64(uint64_t at, int64_t length) { return at == 0x41000 ? 0 : 22; }
"""
SENT = r"""
char text[16384]; int n; uint32_t u, parameters[] = {0xC0, 1 << 20};
adsp_listener_init2();
remotectl_set_param(FASTRPC_THREAD_PARAMS, parameters, 2);
adsp_listener_next2(0, -1, (uint8_t *)text, 0, &u, &u, &u, (uint8_t *)text, 16384, &n);
remotectl_open("file:///a.so?a_invoke", &n, text, 255, &n);
"""


def _texts(*texts: str, before: bytes = b"", after: bytes = b"") -> list[bytes]:
    encoded = [text.encode() + b"\0" for text in texts]
    return [before + words(*map(len, encoded)) + after, *encoded]


# A handle, a method, the inputs and the lengths of the outputs.
CALLS = [
    (0, 0, _texts("apps_std", after=words(3)), [8, 3]),
    (0, 0, _texts("apps_mem", after=words(3)), [8, 3]),
    (1, 19, _texts("ADSP_LIBRARY_PATH", ";", "./digits.so", "rb"), [4]),
    (1, 9, [words(1, -3, 2)], []),
    (1, 8, [words(1)], [4]),
    (1, 9, [words(1, 1, 0)], []),
    (1, 9, [words(1, 1, 1)], []),
    (1, 4, [words(1, 5)], [8, 5]),
    (1, 12, [words(1)], [4]),
    (1, 4, [words(1, 5)], [8, 5]),
    (1, 12, [words(1)], [4]),
    (1, 10, [words(1)], [8]),
    (1, 3, [words(1)], []),
    (1, 0, _texts("digits.so", "r"), [4]),
    (1, 0, _texts("other.so", "r"), [4]),
    (1, 22, _texts("digits.so"), [1]),
    (1, 22, _texts("other.so"), [1]),
    (1, 31, _texts("digits.so", before=words(31)), [96]),
    (2, 2, [struct.pack("<iII4xQQ", -1, 7, 0x1000, 9, 0x40000)], [16]),
    (2, 3, [struct.pack("<QQ", 0x41000, 0x40000)], []),
    (2, 3, [struct.pack("<QQ", 0x40000, 0x41000)], []),
    (0, 1, [words(1, 3)], [4, 3]),
]


def _statements(private: set[str]) -> Iterator[str]:
    def number(name: str, expression: str) -> str:
        return f'printf("[\\"{name}\\", %lu]\\n", (unsigned long)({expression}));'

    for kind in (fastrpc.fastrpc_invoke_args, *fastrpc.IOCTLS):
        name = kind.__name__
        yield number(name, f"sizeof(struct {name})")
        for field, *_ in kind._fields_:
            yield number(f"{name}.{field}", f"__builtin_offsetof(struct {name}, {field})")
            yield number(f"{name}.{field} bytes", f"sizeof(((struct {name} *)0)->{field})")
    yield from (number(name, name) for name, _ in fastrpc.IOCTLS.values())
    for name, value in vars(fastrpc).items():
        if name.isupper() and isinstance(value, int) and name not in private:
            yield number(name, RENAMED.get(name, name))
        elif name.isupper() and isinstance(value, str):
            yield f'printf("[\\"{name}\\", \\"%s\\"]\\n", {name});'
    yield SENT
    for handle, method, inputs, lengths in CALLS:
        given = [f"{{{{(char[]){{{', '.join(map(str, x))}}}, {len(x)}}}}}" for x in inputs]
        buffers = ", ".join([*given, *(f"{{{{0, {length}}}}}" for length in lengths)])
        counts = f"{len(inputs)}, {len(lengths)}"
        yield f"ask({handle}, {method}, {counts}, (remote_arg[]){{{buffers}}});"


def record(checkout: Path) -> dict[str, object]:
    private = {  # these are defined where no other file can include them
        name: int(re.findall(rf"{name}\W+(0x\w+)", (checkout / file).read_text())[0], 16)
        for name, file in (
            ("FASTRPC_MODE_UNSIGNED_MODULE", "src/fastrpc_apps_user.c"),
            ("ADSP_MMAP_ADD_PAGES", "inc/fastrpc_mem.h"),
        )
    }
    includes = "".join(f'#include "{name}.h"\n' for name in HEADERS.split())
    body = "\n".join(_statements(set(private)))
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "record.c"), Path(folder, "record")
        source.write_text(f"{includes}{PRELUDE}int main() {{\n{body}\n}}\n")
        theirs = [checkout / "src" / f"{name}.c" for name in SOURCES.split()]
        flags = ["-w", "-static", "-Wl,--unresolved-symbols=ignore-all", "-I", checkout / "inc"]
        flags += ["-include", "remotectl.h", "-include", "adsp_listener.h"]
        subprocess.run(["gcc", *flags, source, *theirs, "-o", program], check=True)
        rows = [json.loads(line) for line in subprocess.check_output([program]).splitlines()]
    lists = {name: [x for key, x in rows if key == name] for name in ("sent", "answered")}
    return dict(rows) | private | lists


if __name__ == "__main__":
    rows = (f"{json.dumps(k)}: {json.dumps(x)}" for k, x in record(Path(sys.argv[1])).items())
    print("{\n" + ",\n".join(rows).replace("], [", "],\n  [") + "\n}")
