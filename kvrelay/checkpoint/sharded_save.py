"""The format of a sharded save, in a folder or at an fsspec URL: a manifest, and each rank's index and files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar
from uuid import uuid4

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem
from msgspec import Meta, Struct

from kvrelay.checkpoint.quantization import FP8_AT_LOAD, QuantizationConfig, Scheme
from kvrelay.protocol.errors import CheckpointError, OperatorError

T = TypeVar("T")

# A save has the first format unless its projections are quantized, and not all in FP8 with a scale for each row.
PLAIN_FORMAT, SCHEMES_FORMAT = 1, 2
MANIFEST = "kvrelay-save.json"
FILE_NAME_PATTERN = r"[\w-][\w.-]*"  # of one file or folder: no slash and no `..`

_ORIGIN = "origin.url"
_MAX_TEXT_BYTES = 2**28

FileName = Annotated[str, Meta(pattern=rf"\A{FILE_NAME_PATTERN}\Z")]
_RelativePath = Annotated[str, Meta(pattern=rf"\A({FILE_NAME_PATTERN}/)?{FILE_NAME_PATTERN}\Z")]


class _Versioned(Struct, frozen=True):
    format: int


class SaveManifest(_Versioned, frozen=True, omit_defaults=True):
    ranks: Annotated[int, Meta(ge=1, le=1024)]
    digest: str  # of the weights
    dtype: str
    fp8: bool  # every projection is in FP8, with a scale for each row
    folder: FileName  # that has the ranks' files
    texts: list[_RelativePath]  # the config, the tokenizer and so on
    quantization: QuantizationConfig | None = None  # in the second format

    @property
    def held_as(self) -> QuantizationConfig | None:
        """How the saved weights are quantized."""
        return self.quantization or (FP8_AT_LOAD if self.fp8 else None)

    @property
    def scheme(self) -> Scheme | None:
        return self.held_as.scheme if self.held_as else None

    def index(self, rank: int) -> str:
        return f"{self.folder}/rank-{rank}.index.json"


class SavedPiece(Struct, frozen=True, array_like=True):
    file: FileName
    key: str  # in the file. Quantized values have their scales and zero points under the same key with a suffix.
    bounds: tuple[tuple[int, int], ...]  # within the whole tensor


class RankIndex(Struct, frozen=True, omit_defaults=True):
    """The list of one rank's files and pieces, which it writes once the files are complete."""

    sizes: dict[FileName, int]  # of the files
    shapes: dict[str, tuple[int, ...]]
    pieces: dict[str, list[SavedPiece]]
    schemes: dict[str, Scheme] = {}  # of the quantized weights, in the second format


class SaveLocation:
    """A folder on any fsspec file system. Every failure is a `CheckpointError` that names the file."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or url
        if "::" in url:
            raise CheckpointError(f"{url} is a chain of URLs, which is not supported")
        with self._wrapping_errors("open"):
            self._files, self._root = fsspec.url_to_fs(self.url)
        self.local = Path(self._root) if isinstance(self._files, LocalFileSystem) else None

    def has(self, name: str) -> bool:
        with self._wrapping_errors("read", name):
            return bool(self._files.exists(self._path(name)))

    def size(self, name: str) -> int | None:
        with self._wrapping_errors("read", name):
            size: int | None = self._files.size(self._path(name))
        return size

    def read(self, name: str) -> bytes:
        with self._wrapping_errors("read", name), self._files.open(self._path(name), block_size=0) as file:
            data = bytearray()
            while len(data) <= _MAX_TEXT_BYTES and (more := file.read(2**22)):
                data += more
        if len(data) > _MAX_TEXT_BYTES:
            raise CheckpointError(f"{self.url}/{name} has more than {_MAX_TEXT_BYTES} bytes")
        return bytes(data)

    def decode(self, name: str, kind: type[T]) -> T:
        with self._wrapping_errors("read", name):
            return msgspec.json.decode(self.read(name), type=kind)

    def fetch(self, name: str, to: Path) -> None:
        with self._wrapping_errors("read", name):
            self._files.get_file(self._path(name), str(to))

    def write(self, name: str, data: bytes) -> None:
        """Writes atomically, even if several nodes write the same file at once."""
        path = self._path(name)
        with self._wrapping_errors("write", name):
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(unfinished := f"{path}.{uuid4().hex}.partial", data)
            self._files.mv(unfinished, path)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _wrapping_errors(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except OperatorError:
            raise
        except Exception as error:  # each file system lets its own client's errors through
            raise CheckpointError(f"cannot {verb} {self.url}/{name}: {error!r:.300}") from error


class ShardedSave(NamedTuple):
    """A sharded save that is complete."""

    url: str
    manifest: SaveManifest
    indexes: list[RankIndex]  # by rank


def read_manifest(location: SaveLocation) -> SaveManifest:
    if (version := location.decode(MANIFEST, _Versioned).format) not in (PLAIN_FORMAT, SCHEMES_FORMAT):
        raise CheckpointError(f"the save in {location.url} has format {version}, and only 1 and 2 can be read")
    return location.decode(MANIFEST, SaveManifest)


def unfinished_ranks(location: SaveLocation, manifest: SaveManifest) -> list[int]:
    return [rank for rank in range(manifest.ranks) if not location.has(manifest.index(rank))]


def find_sharded_save(folder: Path) -> ShardedSave:
    """The save in a folder, which may be the copy that `local_folder` has made for a URL."""
    here = SaveLocation(str(folder))
    is_copy = folder.resolve().parent == cache_folder().resolve()
    return read_complete_save(SaveLocation(here.read(_ORIGIN).decode()) if is_copy else here, read_manifest(here))


def read_complete_save(location: SaveLocation, manifest: SaveManifest) -> ShardedSave:
    if ranks := unfinished_ranks(location, manifest):
        raise CheckpointError(
            f"the save in {location.url} is not whole: rank {ranks[0]} of {manifest.ranks} is missing"
        )
    indexes = [location.decode(manifest.index(rank), RankIndex) for rank in range(manifest.ranks)]
    for name, size in (each for index in indexes for each in index.sizes.items()):
        if (found := location.size(f"{manifest.folder}/{name}")) != size:
            raise CheckpointError(f"the save in {location.url} is not whole: {name} has {found} of {size} bytes")
    return ShardedSave(location.url, manifest, indexes)


def local_folder(location: SaveLocation) -> Path:
    """The folder itself if it is local, or else a cached copy of everything in the save but the weights."""
    if location.local:
        return location.local
    if not location.has(MANIFEST):
        raise CheckpointError(
            f"{location.url} cannot be reached, or has no {MANIFEST}; a URL must be of a sharded save"
        )
    manifest = read_manifest(location)
    folder = cache_folder() / sha256(msgspec.json.encode([location.url, manifest])).hexdigest()[:32]
    if not (folder / MANIFEST).exists():
        copy = SaveLocation(str(folder))
        for name in manifest.texts:
            copy.write(name, location.read(name))
        copy.write(_ORIGIN, location.url.encode())
        copy.write(MANIFEST, msgspec.json.encode(manifest))
    return folder


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay" / "saves"
