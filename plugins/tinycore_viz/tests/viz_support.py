import contextlib
import os
import subprocess
import sys
import threading

from tinycore_viz.server import Server

MARKUP = "<img src=x onerror=window.ran=1>"
MODEL = f"""\
import numpy as np
from tinycore import Tensor, TinyJit

weight = Tensor(np.ones((256, 512), np.float32))
@TinyJit
def step(x):
    hidden = x @ weight  # {MARKUP}
    active = hidden.relu()
    return active.contiguous().T.exp().contiguous()
for _ in range(5):
    step(Tensor(np.zeros((64, 256), np.float32))).numpy()
large = Tensor(np.zeros(1 << 20, np.float32))
del large
"""


def run_script(folder, source, **environment):
    (folder / "model.py").write_text(source)
    return subprocess.run(
        [sys.executable, "model.py"],
        cwd=folder,
        env={**os.environ, "DEV": "CPU", "THREADS": "1", "VIZ": "", **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )


@contextlib.contextmanager
def serving(trace):
    with Server(trace) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def kernel_at(trace, line):
    """The busiest kernel whose main line this is."""
    found = [x for x in trace.units.values() if trace.line_of(x["sites"]).startswith(f"{line} ")]
    return max((x for x in found if x["kind"] == "kernel"), key=lambda x: x["flops"])


def lane(trace, group, name):
    return trace.events[trace.events["lane"] == trace.lanes[group, name]]
