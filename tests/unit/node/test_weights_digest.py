"""The digest of a checkpoint: its value, and who reads the files for it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import xxhash

from kvrelay.checkpoint import files, saved_model
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.node.rank_group import RankGroup, weights_digest


class Threads(RankGroup):
    def __init__(self, rank, values, barrier):
        self.parallel, self._values, self._barrier = ParallelConfig(tp=len(values), rank=rank), values, barrier

    def all_gather(self, data):
        self._values[self.rank] = data
        self._barrier.wait(60)
        everyone = list(self._values)
        self._barrier.wait(60)
        return everyone


def write(folder, *sizes):
    folder.mkdir()
    for index, size in enumerate(sizes):
        (folder / str(index)).write_bytes(Random(index).randbytes(size))
    return sorted(folder.iterdir())


def test_blocks_are_read_at_once_and_give_the_hash_of_all_bytes_in_order(tmp_path, monkeypatch):
    """Stored KV pages and the desired state are named by this value, so it must never change."""
    paths, together, read = write(tmp_path / "model", 2500, 0, 1000, 999), threading.Barrier(5), files._read_block
    monkeypatch.setattr(files, "_BLOCK_BYTES", 7)
    expected = xxhash.xxh3_64(b"salt" + b"".join(path.read_bytes() for path in paths)).hexdigest()
    assert files.hash_files(paths, b"salt") == expected
    monkeypatch.setattr(files, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(files, "_read_block", lambda *block: (together.wait(60), read(*block))[1])
    assert files.hash_files(paths, b"salt") == expected


def test_ranks_that_see_the_same_files_read_them_once_between_them(tmp_path, monkeypatch):
    first = write(tmp_path / "first", 100, 200)
    copy = sorted(shutil.copytree(tmp_path / "first", tmp_path / "copy").iterdir())
    other, read = write(tmp_path / "other", 100, 201), []
    monkeypatch.setattr(
        saved_model, "_digest", lambda stamped: read.append(stamped) or files.hash_files(f for f, _ in stamped)
    )
    views, values, barrier = [first, first, copy, copy, other], [b""] * 5, threading.Barrier(5)
    config = SimpleNamespace(quantization=None)

    def on_rank(rank):
        return weights_digest(saved_model.Checkpoint(tmp_path, config, views[rank]), Threads(rank, values, barrier))

    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(on_rank, range(5))) == [*map(files.hash_files, views)]
    assert len(read) == 3
