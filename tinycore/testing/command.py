"""`tinycore check`: runs the kit, and prints a table and the report of each failure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tinycore.runtime.selection import canonical_name
from tinycore.testing.checks import CheckResult
from tinycore.testing.runner import pick, run_check, subject_named

_REPORTS_IN_FULL = 3


def _note(result: CheckResult) -> str:
    if result.status == "failed" or not result.detail:
        return ""
    return f"  {'unsupported: ' * (result.status == 'passed')}{result.detail}"


def list_checks(quick: bool, only: Sequence[str]) -> int:
    for check in pick(quick, only):
        print(check.name, *["(quick)"] * check.quick)
    return 0


def check(device: str | None, quick: bool, only: Sequence[str], stop_early: bool) -> int:
    checks, subject = pick(quick, only), subject_named(canonical_name(device))
    print(f"Checking {subject.name}, target {subject.target.arch}\n")
    width, results = max(len(x.name) for x in checks), []
    for one in checks:
        print(f"{one.name:<{width}}  ", end="", flush=True)  # a crash shows where it happened
        results.append(result := run_check(one, subject))
        status = result.status.replace("failed", "FAILED")
        print(f"{status:<11} {result.seconds:6.2f} s{_note(result)}")
        if stop_early and result.status == "failed":
            break
    failures = [x for x in results if x.status == "failed"]
    for number, failure in enumerate(failures):
        brief = failure.detail.partition("\n--- ")[0]
        print(f"\n=== {failure.name}\n{failure.detail if number < _REPORTS_IN_FULL else brief}")
    if len(failures) > _REPORTS_IN_FULL:
        print("\nFor the kernel and the source behind a later failure, run it with --only NAME.")
    counts = Counter(x.status for x in results)
    totals = ", ".join(f"{counts[x]} {x}" for x in ("passed", "failed", "unsupported"))
    print(f"\n{totals} in {sum(x.seconds for x in results):.1f} s")
    return 1 if failures else 0
