"""Inputs for the decoders: good samples with a few things wrong."""

from __future__ import annotations

import random
import re

from fuzz.case import Case

NUMBERS = (
    "0",
    "-1",
    "1",
    "65535",
    "65536",
    "4294967295",
    "9223372036854775807",
    "-9223372036854775808",
    "1e999",
    "nan",
)
# What starts a long integer or length in bincode, and what is not text.
BYTES = (
    "\0",
    "\1",
    "\x7f",
    "\x80",
    "\xfb\xff\xff",
    "\xfc\xff\xff\xff\x7f",
    "\xfd" + "\xff" * 8,
    "\xff",
    "\xc3\xa9",
    "\n",
)
TEXTS = ("kernel", "settings", "variable")


def damaged(chance: random.Random, parts: list[str], others: list[str], specials: tuple[str, ...]) -> list[str]:
    start = chance.randrange(len(parts) + 1)
    end = start + chance.choice([0, 1, 1, 1, 1, 2, chance.randint(1, 40), len(parts)])
    borrowed = chance.randrange(len(others))
    middle = chance.choice(
        [
            [],
            [chance.choice(specials)],
            [chr(chance.randrange(256))],
            [chr(chance.randrange(12))],
            others[borrowed : borrowed + chance.choice([1, 1, 8])],
            parts[start : min(end, start + 8)] * chance.choice([2, 2, 10]),
        ]
    )
    return parts[:start] + middle + parts[end:]


def generate(chance: random.Random, samples: dict[str, list[str]]) -> Case:
    decoder = chance.choice(sorted(samples))
    source, other = chance.choices(samples[decoder], k=2)
    if decoder not in TEXTS:
        parts = list(source)
        for _ in range(chance.choice([1, 1, 2, 4])):
            parts = damaged(chance, parts, list(other), BYTES)
        return Case("".join(parts), options={"decoder": decoder})
    for _ in range(chance.choice([1, 1, 2, 4])):
        numbers = list(re.finditer(r"\d+", source[:10_000]))
        if numbers and chance.random() < 0.5:
            number = chance.choice(numbers)
            source = source[: number.start()] + chance.choice([*NUMBERS, *"0123456789"]) + source[number.end() :]
        else:
            words, others = (re.findall(r"\w+ ?|\W ?", text) for text in (source, other))
            source = "".join(damaged(chance, words, others, NUMBERS + BYTES))
    return Case(source, options={"decoder": decoder})
