"""A checkpoint that has been found and is ready to be loaded, and the digests that identify it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import PLAIN_WEIGHTS, find_model, hash_files, weight_files
from kvrelay.checkpoint.layer_configs import Fp8Config
from kvrelay.checkpoint.sharded_save import MANIFEST, SaveLocation, find_sharded_save, read_manifest
from kvrelay.protocol.directory import ModelId
from kvrelay.protocol.errors import CheckpointError

DUMMY_DIGEST = "dummy"  # the digest of random weights


class Checkpoint(NamedTuple):
    """A model that has been found and is ready to be loaded."""

    folder: Path
    config: ModelConfig
    files: list[Path]  # the weight files, or the manifest of a sharded save; empty for random weights

    @property
    def is_sharded(self) -> bool:
        return self.files == [self.folder / MANIFEST]

    def digest(self) -> str:
        """The digest of the weights alone. Files are hashed only once, unless they change."""
        if self.is_sharded:
            return read_manifest(SaveLocation(str(self.folder))).digest
        with self._reading():
            return _digest(tuple((file, _stamp(file)) for file in self.files)) if self.files else DUMMY_DIGEST

    def stamps(self) -> list[tuple[int, ...]]:
        """Two processes on one host get the same stamps only for the very same files."""
        with self._reading():
            return [_stamp(file) for file in self.files]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot read the weights in {self.folder}: {error}") from error


def _stamp(file: Path) -> tuple[int, ...]:
    """Size and modification time are not enough: a model's checkpoints have one size, and a copy can set the time."""
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(64)
def _digest(stamped: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    return hash_files(file for file, _ in stamped)


def find_checkpoint(model: str, *, weights: bool = True) -> Checkpoint:
    """Finds a folder, a hub name or the URL of a sharded save. Without `weights`, the weights will be random."""
    folder = find_model(model, weights=weights)
    config = read_config(folder)
    if not (folder / MANIFEST).exists():
        return Checkpoint(folder, config, weight_files(folder) if weights else [])
    if any((folder / name).exists() for name in PLAIN_WEIGHTS):
        raise CheckpointError(f"{folder} has both plain weights and {MANIFEST}; remove what is not meant")
    manifest = find_sharded_save(folder).manifest if weights else read_manifest(SaveLocation(str(folder)))
    # config.json is the original checkpoint's, so the manifest decides on FP8.
    config = msgspec.structs.replace(config, fp8=Fp8Config() if manifest.fp8 else None)
    return Checkpoint(folder, config, [folder / MANIFEST] if weights else [])


def identify_model(folder: Path) -> ModelId:
    """Identifies the model in a folder, so that a router can tell its own nodes from those of another model."""
    config = read_config(folder)
    return ModelId(
        model_type=config.model_type,
        computation=hash_files([], msgspec.json.encode(config.computation())),
        config_file=hash_files([folder / "config.json"]),
    )
