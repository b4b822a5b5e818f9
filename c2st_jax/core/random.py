"""Random numbers, from a user's `rng` down to a method's shuffles.

On the host, the `rng` becomes one integer seed, which gives the `Stream`s and each trial's keys. On the device, a
method draws from a keyed hash of a counter, because each call of `jax.random` takes a quarter of a second to compile
for a CPU. Like threefry's, these draws depend on the key alone, and never on the batch. Random orders of a traced
number of things are built on them, with no sort. Problems draw their data with `jax.random`.
"""

import enum
import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from c2st_jax.core.padded import Padded, Size, room_of, value_of
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import as_key, at, key_data
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, bit_length, indices, round_up

Seed = int | np.random.Generator | np.random.SeedSequence | np.random.BitGenerator | None

# These are 2^64 and 2^32 over the golden ratio. As steps of a counter, they spread its values evenly.
_GOLDEN_64 = np.uint64(0x9E3779B97F4A7C15)
_GOLDEN_32 = np.uint32(0x9E3779B9)


@enum.unique
class Stream(enum.IntEnum):
    """Each use of a seed on the host has a number of its own, so that no two share their draws."""

    GROUP_BLOCKS = 1
    ESTIMATOR = 2
    FOLDS = 3
    PILOTS = 4
    BOOTSTRAP = 5
    CAUSAL_ROWS = 6
    CAUSAL_CONTEST = 7
    RANKED_ROWS = 8
    DISTANCE = 9
    BATCHES = 10
    CAUSAL_TIES = 11
    THINNING = 12
    ENCODER_ORDER = 13
    WEIGHTS = 14
    MONITOR = 15
    CONFIRMATION = 0xC0F1

    def generator(self, seed: int, *more: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.value, *more])


def as_seed(rng: Seed | Sequence[int]) -> int:
    """Return an integer that repeats the run. `rng` is anything that `numpy.random.default_rng` takes."""
    if isinstance(rng, numbers.Integral) and int(rng) >= 0:
        return int(rng)
    try:
        return int(np.random.default_rng(rng).integers(2**53))  # JSON readers that use doubles keep 53 bits.
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be None, an integer >= 0 or a NumPy generator; got {rng!r}.") from error


def trial_keys(seed: int, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (trials, 2) threefry key data for the problem and for the method, from the seed and each number alone."""
    # A key is its trial's step of a SplitMix64 stream (Steele, Lea and Flood, 2014), whose constants these are.
    streams = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    state = streams[:, None] + trials.astype(np.uint64)[None] * _GOLDEN_64
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    words = np.stack([state >> np.uint64(32), state & np.uint64(0xFFFFFFFF)], axis=-1).astype(np.uint32)
    return words[0], words[1]


def scramble(words: Array) -> Array:
    """Apply MurmurHash3's finaliser, a bijection of uint32 in which every input bit moves every output bit."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def random_words(key: Array, *shape: Size, skipped: Count = 0) -> Array:
    """Draw uniform uint32 words, by scrambling a counter with each word of the key, and then with the first again.

    The counter starts after so many `skipped` words. Padding does not move it, so the real words are the same in any
    room.
    """
    rooms = tuple(map(room_of, shape))
    if any(isinstance(size, Padded) for size in shape[1:]):
        counters = lax.broadcasted_iota(xp.uint32, rooms, 0)
        for axis, size in enumerate(shape[1:], 1):
            counters = counters * xp.uint32(value_of(size)) + lax.broadcasted_iota(xp.uint32, rooms, axis)
    else:
        counters = xp.arange(math.prod(rooms), dtype=xp.uint32)
    data = key_data(key)
    words = (counters + xp.uint32(skipped + 1)) * _GOLDEN_32
    for i in (*range(len(data)), 0):
        words = scramble(words + data[i])
    # Without the barrier XLA would hash again for every cell that a word is broadcast to.
    return lax.optimization_barrier(words.reshape(rooms))


def subkeys(key: Array, count: int) -> list[Array]:
    """Split a random key into so many, alike on both runners."""
    words = random_words(key, count, 2)
    return [as_key(words[i]) for i in range(count)]


def coin(key: Array) -> Array:
    word = scramble(key_data(key).sum(dtype=xp.uint32) + np.uint32(1))
    return (word >> 31) == 1


def as_uniform(words: Array) -> Array:
    """Turn the top 24 bits of each word, which is all that float32 holds, into a number in [0, 1)."""
    return (words >> 8).astype(xp.int32).astype(xp.float32) * 2.0**-24


def random_uniform(key: Array, *shape: Size) -> Array:
    """Draw from [0, 1), alike on both runners."""
    return as_uniform(random_words(key, *shape))


def random_normal(key: Array, *shape: Size) -> Array:
    """Invert the normal distribution function. The offset of half a step keeps the draws finite and symmetric."""
    return 2**0.5 * lax.erf_inv(2 * as_uniform(random_words(key, *shape)) - (1 - 2.0**-24))


def swap_or_not(
    key: Array,
    positions: Array,
    sizes: Count,
    capacity: int,
    orders: tuple[Size, ...] = (),
    pick: Callable[[Array], Array] = lambda values: values,
) -> Array:
    """Return where random permutations of range(size) send `positions`. A position past the size counts as the last.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs p with pivot - p, modulo the
    size, and swaps the pair on a coin. There is a permutation for each index of the shape `orders`. From an array of
    that shape, `pick` takes the entry for each position. No size is above `capacity`, which does not change the result.
    """
    unroll = 1 if on_cpu() else 4  # An accelerator runs this many rounds in one kernel.
    rounds = round_up(int(_rounds(capacity)), unroll)
    limits = xp.broadcast_to(xp.maximum(xp.asarray(sizes, xp.int32), 1), tuple(map(room_of, orders)))
    words = random_words(key, rounds, 2, *orders)
    limit = pick(limits).astype(xp.uint32)
    # Each round has two words: a pivot, which is below the size, and a salt for the coins.
    is_pivot = (np.arange(2) == 0).reshape(1, 2, *[1] * len(orders))
    table = xp.where(is_pivot, lax.rem(words, xp.broadcast_to(limits.astype(xp.uint32), words.shape)), words)
    needed = _rounds(xp.maximum(*limits) if orders == (2,) else limits.max())

    def one_round(number: Array, current: Array) -> Array:
        pivot, salt = map(pick, at(table, number))
        return _swapped(current, limit, pivot, salt, number < needed)

    start = xp.minimum(positions.astype(xp.uint32), limit - 1)
    return lax.fori_loop(0, rounds, one_round, start, unroll=unroll).astype(xp.int32)


def shuffle_strata(key: Array, ranks: Array, strata: Array, sizes: Array, draws: Size, capacity: int) -> Array:
    """Return (units, draws) places, to which a `swap_or_not` of each stratum on its own sends units of these ranks.

    `strata` has each unit's stratum, and `sizes` each stratum's size. The pivots are hashed as they are needed, since a
    table for every stratum and draw could be larger than the data.
    """
    draw_key, stratum_key = subkeys(key, 2)
    rounds = round_up(int(_rounds(capacity)), 4)
    of_draws = random_words(draw_key, rounds, 2, draws)
    of_units = at(random_words(stratum_key, len(sizes)), strata)[:, None]
    limit, needed = xp.maximum(at(sizes, strata), 1).astype(xp.uint32)[:, None], _rounds(sizes.max())

    def one_round(number: Array, current: Array) -> Array:
        pivot, salt = (scramble(of_units + words[None]) for words in at(of_draws, number))
        return _swapped(current, limit, lax.rem(pivot, xp.broadcast_to(limit, pivot.shape)), salt, number < needed)

    start = xp.broadcast_to(xp.minimum(ranks.astype(xp.uint32)[:, None], limit - 1), (len(ranks), room_of(draws)))
    return lax.fori_loop(0, rounds, one_round, start, unroll=4).astype(xp.int32)


def _swapped(current: Array, limit: Array, pivot: Array, salt: Array, is_needed: Array) -> Array:
    """Return the places after one round. A round that only a larger size would need swaps nothing."""
    partner = xp.where(current > pivot, pivot + limit - current, pivot - current)
    chance = xp.where(is_needed, np.uint32(2**31), np.uint32(0))
    return xp.where(scramble(xp.maximum(current, partner) + salt) < chance, partner, current)  # A pair shares its coin.


def _rounds(size: Count) -> Count:
    """The rounds that mix a shuffle grow as the logarithm of its size. The factor and the margin are heuristic."""
    return 2 * bit_length(size) + 16


def choose(key: Array, size: Count, count: int, capacity: int | None = None) -> Array:
    """Draw `count` indices below `size` in random order, of which the first `size` are distinct.

    The time is proportional to `count`. `capacity` bounds the size, if `count` does not.
    """
    if not capacity:
        capacity = size if isinstance(size, int) else count
    return swap_or_not(key, indices(count), size, capacity)


def choose_from_each(key: Array, sizes: tuple[Count, Count], n: Count, count: int, capacity: int) -> Array:
    """Draw `count` indices into two pooled samples of these sizes: n from the first, and the rest from the second."""
    place = indices(count)
    in_second = place >= n
    both = xp.stack([xp.asarray(size, xp.int32) for size in sizes])
    offsets = xp.where(in_second, place - n, place)
    chosen = swap_or_not(key, offsets, both, capacity, (2,), lambda pair: xp.where(in_second, pair[1], pair[0]))
    return xp.where(in_second, chosen + sizes[0], chosen)


def cell_words(key: Array, columns: Size, rows: int) -> tuple[Array, Array]:
    """Return a random word for each column and each row. Scrambling their sum gives a cell its own, with one hash."""
    return random_words(key, columns), random_words(key, rows, skipped=value_of(columns))
