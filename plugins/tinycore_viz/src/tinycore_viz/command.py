"""`tinycore viz`."""

from __future__ import annotations

import argparse
import threading
import webbrowser
from pathlib import Path

from tinycore_viz.chrome import to_chrome
from tinycore_viz.summary import summarize
from tinycore_viz.trace import Trace


def viz_command(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.port < 1 << 16:
        raise ValueError(f"--port is from 0 to 65535, not {arguments.port}")
    trace = Trace(arguments.trace)
    if arguments.summary:
        print(summarize(trace))
    if arguments.chrome:
        if (target := Path(arguments.chrome)).exists() and target.samefile(arguments.trace):
            raise ValueError(f"--chrome would write over the trace {target}; name another file")
        target.write_bytes(to_chrome(trace))
        print(f"Wrote {target}. Perfetto opens it.")
    if arguments.summary or arguments.chrome:
        return 0
    from tinycore_viz.server import Server  # only the page needs Graphviz

    with Server(trace, arguments.port) as server:
        print(f"Showing {arguments.trace} at {server.url} (Ctrl-C ends it)", flush=True)
        if arguments.open:  # a browser in the terminal would not return
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
    return 0
