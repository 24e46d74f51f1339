"""Pseudo-random choices that depend only on a seed and a name."""

import heapq
from collections.abc import Iterable

import msgspec
import xxhash


class Sampling(msgspec.Struct, frozen=True):
    coverage: float
    seed: int
    whole: frozenset[str] = frozenset()  # the names of the weights that are compared in full


def hash_name(seed: int, name: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}/{name}".encode())


def sample_by_hash(seed: int, names: Iterable[str], count: int) -> set[str]:
    return set(heapq.nsmallest(count, names, key=lambda name: hash_name(seed, name)))
