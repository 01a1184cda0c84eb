"""Damages what is sent: its structure, its values, or its bytes."""

ODD_VALUES = [
    *(0, 1, 2, 3, 7, 8, 31, 32, 49, 50, 128, 400, 429, 502, 503, -1, 2**31 - 1, 2**31, 2**63, 2**64 - 1, -(2**63)),
    *(0.5, -0.0, 1e-320, 1e308, float("inf"), float("nan")),
    *(None, True, False, "", "stop", "prefill", "decode", "\x00\n%s", b"", b"\xff", [], [[]], [0] * 200, {}, {"a": 1}),
]


def damaged(value, rng):
    """A copy with one place changed."""
    if not isinstance(value, list | tuple | dict) or not value or rng.random() < 0.08:
        alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]  # these get past the decoder more often
        return rng.choice(alike if alike and rng.random() < 0.8 else ODD_VALUES)
    copy = dict(value) if isinstance(value, dict) else list(value)
    key, chance = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy))), rng.random()
    if chance < 0.06:
        del copy[key]
    elif chance < 0.12 and isinstance(copy, list):
        copy.insert(key, copy[key])
    else:
        copy[key] = damaged(copy[key], rng)
    return copy


def scrambled(data, rng):
    start = rng.randrange(len(data))
    junk = rng.choice([rng.randbytes(rng.randint(0, 3)), b"\xdd\xff\xff\xff\xff", b"\x91" * 5000, b"[" * 5000])
    return data[:start] + junk + data[start + rng.choice([0, 1, 2, len(data)]) :]
