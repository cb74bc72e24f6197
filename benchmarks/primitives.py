"""cumsum, sort, gather, scatter and an embedding's gradient, against PyTorch in one run.

Both run eagerly, so tinycore's time includes building the graph and finding its schedule.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import race

from tinycore import Device, Tensor

MOST_TIMES_PYTORCH = 3
EMBEDDING_WIDTH = 100


class Case(NamedTuple):
    ours: Callable[[], tuple[Tensor, ...]]
    theirs: Callable[[], tuple[torch.Tensor, ...]]
    tolerance: float = 0


def both(array: np.ndarray[Any, Any]) -> tuple[Tensor, torch.Tensor]:
    return Tensor(array).realize(), torch.from_numpy(array)


def cumsum(size: int, generator: np.random.Generator) -> Case:
    x, y = both(generator.random(size, np.float32))
    return Case(lambda: (x.cumsum(),), lambda: (y.cumsum(0),), 1e-5)


def sort(size: int, generator: np.random.Generator) -> Case:
    x, y = both(generator.standard_normal(size, np.float32))
    return Case(x.sort, lambda: y.sort(stable=True))


def gather(size: int, generator: np.random.Generator) -> Case:
    x, y = both(generator.random(size, np.float32))
    i, j = both(generator.integers(size, size=size))
    return Case(lambda: (x.gather(0, i),), lambda: (y.gather(0, j),))


def scatter(size: int, generator: np.random.Generator) -> Case:
    (x, y), (u, v) = (both(generator.random(size, np.float32)) for _ in range(2))
    i, j = both(generator.permutation(size))
    return Case(lambda: (x.scatter(0, i, u),), lambda: (y.scatter(0, j, v),))


def embedding_gradient(size: int, generator: np.random.Generator) -> Case:
    """The table and the gradient that comes in each have `size` elements."""
    shape = (size // EMBEDDING_WIDTH, EMBEDDING_WIDTH)
    (x, y), (u, v) = (both(generator.random(shape, np.float32)) for _ in range(2))
    i, j = both(generator.integers(shape[0], size=shape[0]))
    ours, theirs = x.requires_grad_()[i], torch.nn.functional.embedding(j, y.requires_grad_())
    return Case(
        lambda: tuple(ours.gradient(x, gradient=u)),
        lambda: torch.autograd.grad(theirs, y, v, retain_graph=True),
        1e-5,
    )


CASES = {case.__name__: case for case in (cumsum, sort, gather, scatter, embedding_gradient)}


def measure(case: Case) -> dict[str, float]:
    for ours, theirs in zip(case.ours(), case.theirs(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=case.tolerance)

    def finished() -> None:
        Tensor.realize(*case.ours())
        Device.default.synchronize()

    return race({"tinycore": finished, "pytorch": case.theirs})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10**5, 10**6, 10**7])
    arguments = parser.parse_args()
    print(f"{'work':<20}{'elements':>12}{'tinycore ms':>13}{'PyTorch ms':>12}{'time ratio':>12}")
    misses = 0
    for name in arguments.only:
        for size in arguments.sizes:
            ours, theirs = measure(CASES[name](size, np.random.default_rng(0))).values()
            missed = ours > MOST_TIMES_PYTORCH * theirs
            misses += missed
            print(
                f"{name:<20}{size:>12,}{ours * 1e3:>13.3f}{theirs * 1e3:>12.3f}"
                f"{ours / theirs:>12.2f}{f'  above {MOST_TIMES_PYTORCH}' if missed else ''}",
                flush=True,
            )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
