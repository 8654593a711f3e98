"""Randomness keyed by what it is for, so that batch size, process count and resume change no draw."""

import random


def keyed_rng(*key: str | int) -> random.Random:
    # A string seed is hashed with SHA-512, which is the same in every process.
    return random.Random(repr(key))


def keyed_seed(*key: str | int) -> int:
    return keyed_rng(*key).getrandbits(31)
