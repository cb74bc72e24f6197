import hashlib

import numpy as np
import pytest

from tinycore import Tensor


def message(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def test_keccak_is_sha3_256_by_default(device):
    assert bytes(Tensor(b"abc").keccak().data()) == hashlib.sha3_256(b"abc").digest()


@pytest.mark.parametrize("length", [0, 135, 136, 300])
def test_keccak_pads_at_every_place_in_a_block(length):
    data = message(length)
    assert bytes(Tensor(data, "CPU").keccak().data()) == hashlib.sha3_256(data).digest()


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("sha3_224", ()),
        ("sha3_384", ()),
        ("sha3_512", ()),
        ("shake_128", (16,)),
        ("shake_256", (32,)),
    ],
)
def test_each_variant_hashes_the_bytes_of_each_row(name, size):
    data = message(3, 1, 200).view("<f4")
    found = Tensor(data.view("<i4"), "CPU").keccak(name).numpy()
    expected = [[list(hashlib.new(name, row.tobytes()).digest(*size))] for row in data]
    assert found.tolist() == expected


def test_a_rate_and_ending_can_be_given():
    assert bytes(Tensor(b"abc", "CPU").keccak((72, 6)).data()) == hashlib.sha3_512(b"abc").digest()
    assert Tensor.zeros(0, 5, dtype="uint8", device="CPU").keccak().numpy().shape == (0, 32)
    for bad in ("md5", (100, 6), (136, 0), 7):
        with pytest.raises(ValueError, match="sha3_256"):
            Tensor(b"abc").keccak(bad)


@pytest.mark.parametrize(
    ("length", "levels"), [(3, 1), pytest.param(2**20 + 5, 2, marks=pytest.mark.slow)]
)
def test_hash_is_a_tree_of_shake_digests(length, levels):
    def digests(data, size):
        return b"".join(
            hashlib.shake_128(data[at : at + size]).digest(16) for at in range(0, len(data), size)
        )

    data = expected = message(length).tobytes()
    for _ in range(levels):
        expected = digests(digests(expected + bytes(-len(expected) % 2**20), 4096), 4096)
    assert bytes(Tensor(data, "CPU").hash().data()) == expected
