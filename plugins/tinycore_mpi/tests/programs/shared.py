"""What the programs and the tests have in common. It does not import tinycore_mpi."""

import pickle
from pathlib import Path

import numpy as np

from tinycore import nn


def report(rank, found):
    Path(f"{rank}.pickle").write_bytes(pickle.dumps(found))


def numbers(rank, step=0):
    return np.random.default_rng([rank, step]).standard_normal((5, 7)).astype(np.float32)


def batch(step, rows=7):
    random = np.random.default_rng(step)
    return random.integers(9, size=(rows, 3)), random.integers(4, size=rows)


class Classifier:
    def __init__(self):
        self.embedding = nn.Embedding(9, 8)
        self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 4, bias=False)

    def __call__(self, ids):
        return self.head(self.hidden(self.embedding(ids).mean(1)).tanh())
