import contextlib
import os
import pickle
import random

import pytest
import torch

from kvrelay.protocol.errors import RequestError
from kvrelay.weight_sync.safe_pickle import PickledCall, read_plain_pickle

PLAIN = [{"a": (1, 300, -(2**40)), "b": b"x" * 300, "c": [None], "d": {"e": "é" * 300}}, (), (True, False, 2**20, 4)]


@pytest.mark.parametrize("protocol", [4, 5])
def test_plain_data_is_read_as_it_was(protocol):
    names = [str(number) for number in range(1500)]
    assert read_plain_pickle(pickle.dumps([PLAIN, names, names[::-1]], protocol)) == [PLAIN, names, names[::-1]]


def test_torchs_types_become_names_and_tuples():
    assert read_plain_pickle(pickle.dumps([torch.bfloat16, torch.Size([2, 3]), torch.Size([])])) == [
        "torch.bfloat16",
        (2, 3),
        (),
    ]


def test_what_a_pickle_names_is_never_called(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert read_plain_pickle(pickle.dumps(MakesAFolder())) == PickledCall("posix.mkdir", (str(tmp_path / "made"),))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("data", [b"", pickle.dumps({(1,): 2}), pickle.dumps({1}), pickle.dumps(PLAIN, 2)])
def test_anything_else_is_refused(data):
    with pytest.raises(RequestError, match="not a pickle of plain data"):
        read_plain_pickle(data)


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
def test_a_damaged_pickle_raises_only_request_errors():
    whole, draw = (
        pickle.dumps([{"shape": torch.Size([2, 3]), "dtype": torch.int8}, RuntimeError("x")]),
        random.Random(0),
    )
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] = draw.randrange(256)
        with contextlib.suppress(RequestError):
            read_plain_pickle(bytes(damaged))
