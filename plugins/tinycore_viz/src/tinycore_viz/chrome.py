"""Writes Chrome's Trace Event Format, which Perfetto opens. Its times are microseconds."""

from __future__ import annotations

import json
from typing import Any

from tinycore_viz.trace import Trace


def to_chrome(trace: Trace) -> bytes:
    """A device is a process, and each of its queues a thread. Memory is a counter."""
    curves = trace.memory.curves()
    groups = dict.fromkeys([*(group for group, _ in trace.lanes), *curves])
    processes = {group: number for number, group in enumerate(groups, 1)}
    places = [{"pid": processes[group], "tid": 1 + i} for (group, _), i in trace.lanes.items()]
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": number, "args": {"name": group}}
        for group, number in processes.items()
    ]
    for (_, name), place in zip(trace.lanes, places):
        events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
    lines = [trace.line_of(item["sites"]) for item in trace.items]
    for start, end, flops, nbytes, lane, number in trace.events.tolist():
        item = trace.items[number]
        facts = {"line": lines[number], "flops": int(flops), "bytes": int(nbytes)}
        # Ends are rounded as starts are, since events of one thread must not overlap.
        first, last = round(start * 1e9), round(end * 1e9)
        events.append(
            {"ph": "X", "name": item["name"], "cat": item["kind"], **places[lane]}
            | {"ts": first / 1e3, "dur": (last - first) / 1e3}
            | {"args": {key: fact for key, fact in facts.items() if fact}}
        )
    for device, curve in curves.items():
        counter = {"ph": "C", "name": "memory", "pid": processes[device]}
        for at, total in zip(curve.times, curve.totals):
            events.append({**counter, "ts": round(at * 1e6, 3), "args": {"bytes": total}})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode()
