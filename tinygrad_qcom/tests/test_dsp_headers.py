"""The driver against Qualcomm's FastRPC sources, as tools/record_dsp_headers.py recorded them."""

import ctypes
import errno
import json
import threading
from pathlib import Path

import pytest
from tinygrad_qcom.dsp.driver import fastrpc
from tinygrad_qcom.dsp.driver.fastrpc import Scalars, pack_buffers, words
from tinygrad_qcom.dsp.driver.linux import Linux
from tinygrad_qcom.dsp.driver.process import Process
from tinygrad_qcom.dsp.driver.services import Services
from tinygrad_qcom.dsp.simulator.machine import memory_file

RECORDED = json.loads(Path(__file__).with_name("dsp_headers.json").read_text())


@pytest.mark.parametrize("kind", [fastrpc.fastrpc_invoke_args, *fastrpc.IOCTLS])
def test_a_struct_has_the_headers_layout(kind):
    name = kind.__name__
    assert ctypes.sizeof(kind) == RECORDED[name]
    for field, *_ in kind._fields_:
        ours = getattr(kind, field).offset, getattr(kind, field).size
        assert ours == (RECORDED[f"{name}.{field}"], RECORDED[f"{name}.{field} bytes"])


def test_ioctls_and_constants_are_the_headers():
    ours = {k: x for k, x in vars(fastrpc).items() if k.isupper() and isinstance(x, int | str)}
    ours |= {name: fastrpc.request_of(kind) for kind, (name, _) in fastrpc.IOCTLS.items()}
    assert ours == {name: RECORDED[name] for name in ours}


class Recorder(Linux):
    """Notes each call. The listener's first wait ends it."""

    def __init__(self):
        self.calls, self.waited = [], threading.Event()

    def firmware(self, name):
        return b"shell"

    def ioctl(self, node, request, address):
        if request == RECORDED["FASTRPC_IOCTL_ALLOC_DMA_BUFF"]:
            wanted = fastrpc.fastrpc_ioctl_alloc_dma_buf.from_address(address)
            wanted.fd = memory_file(wanted.size)
        if request == RECORDED["FASTRPC_IOCTL_INVOKE"]:
            call = fastrpc.fastrpc_ioctl_invoke.from_address(address)
            method, inputs, outputs = Scalars.of(call.sc)
            buffers = (fastrpc.fastrpc_invoke_args * (inputs + outputs)).from_address(call.args)
            sent = [ctypes.string_at(x.ptr, x.length).hex() for x in buffers[:inputs]]
            self.calls.append([call.handle, call.sc, *sent, *(x.length for x in buffers[inputs:])])
            if (call.handle, method) == (RECORDED["LISTENER_HANDLE"], 4):
                self.waited.set()
                raise OSError(errno.EPIPE, "ended")
        return 0


def test_calls_to_the_dsp_are_those_of_qualcomms_stubs():
    process = Process(linux := Recorder(), 0)
    process.start()
    assert linux.waited.wait(10)
    process.open_library("file:///a.so?a_invoke", {})
    assert linux.calls == RECORDED["sent"]


class Pages:
    def add_pages(self, flags, nbytes):
        return flags + nbytes

    def remove_pages(self, address, nbytes):
        if address != 0x41000:
            raise OSError(errno.EINVAL, "not mapped")


def services():
    return Services({"digits.so": b"0123456789"}.get, Pages())


def test_answers_to_the_dsp_are_those_of_qualcomms_skeletons():
    host = services()
    for handle, scalars, call, result, answer in RECORDED["answered"]:
        found = host.answer(handle, Scalars.of(scalars), bytes.fromhex(call))
        assert (found[0], found[1].hex()) == (result, answer), Scalars.of(scalars)


@pytest.mark.parametrize(
    ("method", "inputs", "result"),
    [
        (0, [words(10, 2), b"digits.so\0", b"w\0"], errno.EACCES),
        (3, [words(77)], fastrpc.AEE_EBADPARM),
        (9, [b"\1"], fastrpc.AEE_EBADPARM),
        (24, [words(10), b"digits.so\0"], fastrpc.AEE_EUNSUPPORTED),
    ],
)
def test_writes_and_malformed_calls_from_the_dsp_get_an_error(method, inputs, result):
    answer = services().answer(1, Scalars(method, len(inputs), 0), pack_buffers(inputs))
    assert answer == (result, b"")
