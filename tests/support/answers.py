"""Compares replies."""

import re

import pytest

VARYING = {"id", "created", "timings", "choice_timings", "e2e_latency", "cached_tokens"}


def assert_same(ours, theirs, place=""):
    """Sums come out a little differently in other batches. So two tokens that all but tie may swap their ranks."""
    if isinstance(ours, dict):
        ours, theirs = ({key: each[key] for key in each if not key.startswith("spec_")} for each in (ours, theirs))
        assert ours.keys() == theirs.keys(), place
        for key in ours.keys() - VARYING:
            assert_same(ours[key], theirs[key], f"{place}.{key}")
    elif isinstance(ours, list):
        assert len(ours) == len(theirs), place
        if re.search(r"put_top_logprobs\[\d+\]$", place):
            ours, theirs = ([logprob for logprob, *_ in each] for each in (ours, theirs))
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{place}[{index}]")
    else:
        assert ours == (pytest.approx(theirs, abs=3e-4) if isinstance(theirs, float) else theirs), place
