import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tinycore.backend import allocators
from tinycore.backend.allocators import CachingAllocator


class Heap:
    """A device with `capacity` bytes, whose handles count from 0. A double release raises."""

    def __init__(self, capacity=2**62):
        self.capacity, self.blocks, self.handles = capacity, {}, itertools.count()

    def allocate(self, nbytes):
        if sum(list(self.blocks.values())) + nbytes > self.capacity:
            raise MemoryError
        handle = next(self.handles)
        self.blocks[handle] = nbytes
        return handle

    def caching(self, limit):
        return CachingAllocator(self.allocate, self.blocks.pop, limit)


def test_a_block_is_large_enough_and_wastes_at_most_an_eighth():
    allocator = CachingAllocator(lambda nbytes: nbytes, print, 0)
    edges = [2**bits + step for bits in range(12, 50) for step in (-1, 0, 1)]
    for nbytes in [*range(1, 5000), *edges]:
        assert nbytes <= allocator.allocate(nbytes) <= nbytes * 1.125


def test_a_freed_block_serves_a_similar_size_once():
    allocator = Heap().caching(10_000)
    first = allocator.allocate(1000)
    allocator.free(first, 1000)
    assert first not in (allocator.allocate(500), allocator.allocate(1100))
    assert allocator.allocate(1010) == first
    assert allocator.allocate(1010) != first


def test_beyond_the_limit_the_blocks_freed_longest_ago_are_released():
    allocator = (heap := Heap()).caching(2048)
    sizes = [1024, 512, 1024, 4096]
    handles = [allocator.allocate(nbytes) for nbytes in sizes]
    for handle, nbytes in zip(handles, sizes):
        allocator.free(handle, nbytes)
    assert list(heap.blocks) == handles[1:3]
    allocator.trim()
    assert not heap.blocks and allocator.cached_bytes == 0


def test_kept_blocks_make_way_when_memory_runs_out():
    allocator = (heap := Heap(capacity=4096)).caching(4096)
    allocator.free(allocator.allocate(2048), 2048)
    handle = allocator.allocate(4096)
    assert heap.blocks == {handle: 4096}
    with pytest.raises(MemoryError, match="1,234 bytes"):
        allocator.allocate(1234)


def churn(allocator, in_use, seed, steps):
    rng, held = random.Random(seed), []
    for step in range(steps):
        nbytes = rng.choice([64, 128, 1024])
        handle = allocator.allocate(nbytes)
        assert handle not in in_use
        in_use.add(handle)
        held.append((handle, nbytes))
        while held and (rng.random() < 0.5 or step == steps - 1):
            in_use.remove(held[-1][0])
            allocator.free(*held.pop())


def test_threads_never_share_or_lose_a_block():
    allocator, in_use = (heap := Heap()).caching(2048), set()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda seed: churn(allocator, in_use, seed, 10_000), range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert sum(heap.blocks.values()) == allocator.cached_bytes <= 2048
    allocator.trim()
    assert not heap.blocks


def test_a_finalizer_may_free_a_block_between_any_two_lines():
    allocator, rng = (heap := Heap()).caching(2048), random.Random(0)
    interruptions = []

    def interrupt(frame, event, arg):
        if frame.f_code.co_filename != allocators.__file__:
            return None
        if rng.random() < 0.05:
            interruptions.append(frame.f_lineno)
            allocator.free(heap.allocate(1024), 1024)
        return interrupt

    previous = sys.gettrace()
    sys.settrace(interrupt)
    try:
        churn(allocator, set(), 0, 2000)
    finally:
        sys.settrace(previous)
    assert len(set(interruptions)) > 20
    assert sum(heap.blocks.values()) == allocator.cached_bytes <= 2048
    allocator.trim()
    assert not heap.blocks
