"""Two micro-kernels for the Hamming distances of a tile of 4 pixels to a block of 64 filters.

`portable` is XOR and a population count on whole words, which AVX-512 and NEON have as vectors.

`avx2` is for the x86 CPUs that lack those, and looks nibbles up with `vpshufb`. A nibble each of
two pixels picks a table with their distances to all 16 nibbles, side by side in a byte, and a
filter's nibble is an index. A distance has the parity of its two nibbles together, so the tables
need only hold `(distance - parity(input) + parity(weight)) / 2`, which is at most 2. Six of those
fit in half a byte. The parities are summed apart: once per pixel, and once and for all per filter.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from netwright.kernels.jit import target
from netwright.kernels.jit.ir import Variable, intrinsic, loop, when
from netwright.kernels.jit.vectors import Pointer, Vector, splat
from netwright.spec.types import Array

Method = Literal["avx2", "portable"]
BLOCK, PIXELS = 64, 4
MAX_TERMS = 50_000
"""The most weights of a filter. Counts have 16 bits, and `avx2` overcounts by up to a quarter."""
_GROUP, _GROUPS_PER_BYTE_SUM, _ZERO_INDEX = 6, 21, 0x80
_POPCOUNTS = np.array([nibble.bit_count() for nibble in range(16)], np.uint8)
_HALVES = (
    _POPCOUNTS[np.arange(16) ^ np.arange(16)[:, None]] + _POPCOUNTS % 2 - _POPCOUNTS[:, None] % 2
) // 2
TABLES = np.ascontiguousarray(_HALVES[None] + 16 * _HALVES[:, None])


class Runs(NamedTuple):
    """The layout of a window's bits: `rows` x `per_row` runs of `length`, all in bytes."""

    rows: int
    row_stride: int
    per_row: int
    stride: int
    length: int

    def starts(self) -> Iterator[int]:
        """Loop over the offsets of the runs."""
        for row in loop(self.rows):
            for run in loop(self.per_row):
                yield row * self.row_stride + run * self.stride


def methods() -> tuple[Method, ...]:
    """Return the counting methods that this CPU can run, fastest first."""
    features = target.host().features
    if "avx2" not in features:
        return ("portable",)
    return ("portable", "avx2") if "avx512vpopcntdq" in features else ("avx2", "portable")


def pack_weights(runs: Array, method: Method) -> tuple[Array, Array]:
    """Repack filters x runs x bytes as blocks x steps x 64, where a step is a word or a nibble.

    Also return the constant by which the method overcounts for each filter.
    """
    if method == "portable":
        steps = runs.view(np.uint32)
        excess = np.zeros(len(runs), np.int64)
    else:
        steps = np.stack([runs & 15, runs >> 4], -1).reshape(*runs.shape[:2], -1)
        excess = (_POPCOUNTS[steps] % 2).sum((1, 2), np.int64)
        steps = np.pad(
            steps, [(0, 0), (0, 0), (0, -steps.shape[2] % _GROUP)], constant_values=_ZERO_INDEX
        )
    filters = np.pad(steps.reshape(len(steps), -1), [(0, -len(steps) % BLOCK), (0, 0)])
    return np.ascontiguousarray(filters.reshape(-1, BLOCK, filters.shape[1]).swapaxes(1, 2)), excess


def count_by_words(
    starts: Sequence[Pointer], runs: Runs, weights: Pointer, counts: Pointer
) -> None:
    """Store a tile's distances in `counts`, as 4 x 64 uint16, by XOR and popcount.

    `starts` holds the address of each pixel's window, as bytes.
    """
    for first in loop(0, BLOCK, 16):
        sums = [Variable(splat(0, 16, "i32")) for _ in starts]
        cursor = Variable(weights.of("i32") + first)
        for run in runs.starts():
            for at in loop(run, run + runs.length, 4):
                words = cursor.value.load(16)
                cursor.value += BLOCK
                for start, total in zip(starts, sums, strict=True):
                    bits = splat((start + at).of("i32").load(), 16, "i32")
                    total.value += (words ^ bits).apply("ctpop")
        for pixel, total in enumerate(sums):
            (counts + (pixel * BLOCK + first)).store(total.value)


def odd_nibbles(word: Vector) -> Vector:
    """Return the number of nibbles with odd parity in a 64-bit word."""
    halves = word ^ word >> 2
    return ((halves ^ halves >> 1) & 0x1111111111111111).apply("ctpop").to("i32")


def select_tables(bits: Pointer, count: int, distance: int, table_offsets: Pointer) -> None:
    """Write a uint16 offset into `TABLES` for each nibble of `count` bytes.

    It selects the table for that nibble and the one `distance` bytes on, in the pair's other pixel.
    """
    for at in loop(0, count, 16):
        a, b = ((bits + offset).load(16).to("i32") for offset in (at, at + distance))
        both = (a & 0x0F) << 4 | (b & 0x0F) << 8 | (a & 0xF0) << 16 | (b & 0xF0) << 20
        (table_offsets.of("i32") + at).store(both)


def count_by_tables(
    pairs: Sequence[Pointer], runs: Runs, tables: Pointer, weights: Pointer, counts: Pointer
) -> None:
    """Add a tile's distances to `counts`, which is 4 x 64 uint16, by table lookups.

    `pairs` has the addresses of the table offsets of the two pairs' windows.
    """
    zeros = splat(0, BLOCK, "i8")
    sums, shifted_sums = ([Variable(zeros) for _ in pairs] for _ in range(2))
    cursor, groups = Variable(weights.of("i8")), Variable(0)

    def flush() -> None:
        for pair, (total, shifted) in enumerate(zip(sums, shifted_sums, strict=True)):
            _add_pair(counts + 2 * pair * BLOCK, total.value, shifted.value)
            total.value = shifted.value = zeros
        groups.value = 0

    for run in runs.starts():
        for at in loop(2 * run, 2 * (run + runs.length), _GROUP):
            found = [zeros for _ in pairs]
            for step in range(_GROUP):
                nibbles = (cursor.value + step * BLOCK).load(BLOCK)
                for pair, offsets in enumerate(pairs):
                    table = (tables.of("i8") + (offsets + at + step).load().first()).load(16)
                    found[pair] += _look_up(table, nibbles)
            for both, total, shifted in zip(found, sums, shifted_sums, strict=True):
                total.value += both
                shifted.value += _shift_pairs(both, 4)
            cursor.value += _GROUP * BLOCK
            groups.value += 1
            with when(groups.value == _GROUPS_PER_BYTE_SUM):
                flush()
    flush()


def _look_up(table: Vector, indices: Vector) -> Vector:
    """Look 64 bytes up in a table of 16, by `vpshufb`. An index with its top bit set gives 0."""
    is_wide = "avx512bw" in target.host().features
    width, name = (64, "x86.avx512.pshuf.b.512") if is_wide else (32, "x86.avx2.pshuf.b")
    copies = table.shuffle([*range(16)] * (width // 16))
    pieces = (indices.shuffle(range(at, at + width)) for at in range(0, BLOCK, width))
    found = [x.renamed(intrinsic(name, x.type, str(copies), str(x))) for x in pieces]
    return found[0].shuffle(range(BLOCK), found[-1])


def _shift_pairs(x: Vector, bits: int) -> Vector:
    """Shift bytes right in 16-bit lanes, since x86 cannot shift single bytes."""
    return (x.bits_as("i16") >> bits).bits_as("i8")


def _add_pair(counts: Pointer, sums: Vector, shifted_sums: Vector) -> None:
    """Take the two pixels' sums apart, modulo 256.

    For neighbouring bytes that hold the sums p, q and r, s, `sums` has p + 16q and r + 16s, and
    `shifted_sums` has q + 16r and s.
    """
    r = _shift_pairs(sums - (shifted_sums << 4), 8)  # in the lower byte, with 0 in the upper
    second = shifted_sums - (r << 4)
    for place, halves in ((counts, sums - (second << 4)), (counts + BLOCK, second)):
        place.store(place.load(BLOCK) + (halves.to("i16") << 1))
