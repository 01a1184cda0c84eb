"""Loads a request's media: fetches URLs, decodes files in worker processes, and expands the prompt's placeholders."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from http import HTTPStatus
from itertools import islice
from queue import LifoQueue
from typing import NamedTuple

import aiohttp
import numpy as np
from msgspec.msgpack import decode, encode
from msgspec.structs import replace
from yarl import URL

from kvrelay import host
from kvrelay.checkpoint.media_encoders import ImageEncoderConfig, MediaEncoderConfig
from kvrelay.net.confined import ConfinedProcess
from kvrelay.protocol.errors import PromptTooLong, RequestError, StartupError
from kvrelay.protocol.sampling_params import MAX_MEDIA_BYTES, MAX_PIECES, MediaPiece
from kvrelay.router.media.inputs import IMAGE_TOKENS, MAX_FRAMES, MAX_PROMPT_ITEMS, MediaItem, Modality, media_tags
from kvrelay.router.media.jobs import (
    JOB_SECONDS,
    AudioProcessorConfig,
    DecodedMedia,
    ImageProcessorConfig,
    InvalidMedia,
    MediaForm,
    MediaJob,
    read_processor_config,
)
from kvrelay.router.tokenizer import Prompt, TokenIdsPrompt, Tokenizer

MAX_FETCHED_BYTES = 32 * 2**20  # for one media item
MAX_REQUEST_BYTES = 512 * 2**20
MAX_HELD_BYTES = 2 * 2**30  # for all requests under way, which keep their pieces for a retry
REQUEST_SECONDS = 120
FETCH_SECONDS = 10
MAX_REDIRECTS = 3
CACHE_BYTES = 256 * 2**20

_ITEMS_IN_PARALLEL = 4  # media items of one request, so that requests share the workers
_SCHEME = re.compile(r"(?i)\s{0,8}[a-z][a-z0-9+.-]{0,30}:")
_DATA_URL = re.compile(r"(?i)\s{0,8}data:([^,]{0,256});base64,")
_LONGEST_URL = 8192
_REDIRECTS = 301, 302, 303, 307, 308
_MAX_PROCESSES = 8
_ENTRY_BYTES = 2**14  # the overhead of a cache entry
_WORKER_COMMAND = [sys.executable, "-P", "-m", "kvrelay.router.media.worker"]


class LoadedMedia(NamedTuple):
    modality: Modality
    decoded: DecodedMedia


class PromptMedia:
    """The media of one prompt.

    The prompt has a tag, such as `<image>`, for each item. Or it has been through a processor already, and has a
    placeholder token for each row of the encoder's output.
    """

    def __init__(self, media: list[MediaItem]) -> None:
        if len(media) > MAX_PROMPT_ITEMS:
            raise media[MAX_PROMPT_ITEMS].error(f"is beyond the limit of {MAX_PROMPT_ITEMS} media in a prompt")
        self.pending, self.loaded = media, list[LoadedMedia]()
        self.pieces: list[MediaPiece] = []  # at their positions, once `encode` has found those
        self._history_tokens = 0
        self.field = " and ".join(dict.fromkeys(f"`{item.field.partition('[')[0]}`" for item in media))

    def follow(self, history_tokens: int, pieces: list[MediaPiece]) -> None:
        """Makes this the media of a session's next turn, after a history with these pieces."""
        self._history_tokens, self.pieces = history_tokens, list(pieces)

    def encode(self, tokenizer: Tokenizer, prompt: Prompt, limit: int, salt: str) -> list[int]:
        """Tokenizes the prompt with its tags expanded, and records in `pieces` where each piece starts."""
        if not self.loaded:
            return tokenizer.encode(prompt, limit, salt=salt)
        encoder = tokenizer.config.media_encoder
        assert encoder is not None
        placeholder = encoder.placeholder
        if (features := self._features) > limit:
            raise PromptTooLong(f"the media in {self.field} take {features} tokens", limit=limit)
        if isinstance(prompt, TokenIdsPrompt):
            ids, order = self._expand_ids(prompt.decode(limit), placeholder, tokenizer, limit), self._of_one_modality()
        elif isinstance(prompt, str):
            text, order = self._expand_text(prompt, encoder)
            encode = tokenizer.encode_continuation if self._history_tokens else partial(tokenizer.encode, salt=salt)
            ids = encode(text, limit)
        else:
            text, order = self._expand_text(tokenizer.render(prompt, limit), encoder)
            ids = tokenizer.encode_rendered(text, limit, salt)
        positions, at = np.flatnonzero(np.array(ids, object) == placeholder), 0
        for piece in (piece for each in order for piece in each.decoded.pieces):
            if len(positions) != features or positions[at + piece.features - 1] - positions[at] != piece.rows - 1:
                found = f"; or {features} tokens of id {placeholder} in runs, where it has {len(positions)}"
                raise self._mismatch(encoder, found)
            self.pieces.append(replace(piece, start=self._history_tokens + int(positions[at])))
            at += piece.features
        return ids

    def release(self) -> None:
        """Frees the media's bytes. `pieces` changes in place: sequences refer to it, and a dump keeps those."""
        self.pending, self.loaded, self.pieces[:] = [], [], [piece.blank() for piece in self.pieces]

    @property
    def _features(self) -> int:
        return sum(piece.features for each in self.loaded for piece in each.decoded.pieces)

    def _expand_text(self, text: str, encoder: MediaEncoderConfig) -> tuple[str, list[LoadedMedia]]:
        if isinstance(encoder, ImageEncoderConfig):  # Gemma 3 keeps its tags when they are expanded
            placeholders = text.count(IMAGE_TOKENS[encoder.tower].placeholder)
            if placeholders == self._features > len(self.loaded):
                return text, self.loaded
        tags = media_tags(encoder)
        by_tag = {tags[a.modality]: [b for b in self.loaded if b.modality == a.modality] for a in self.loaded}
        if any(text.count(tag) != len(media) for tag, media in by_tag.items()):
            if len(by_tag) > 1:
                raise self._mismatch(encoder)
            return text, self.loaded
        queues = {tag: iter(media) for tag, media in by_tag.items()}
        parts = re.split(f"({'|'.join(map(re.escape, by_tag))})", text)
        order = [next(queues[tag]) for tag in parts[1::2]]
        parts[1::2] = self._placeholder_texts(order)
        return "".join(parts), order

    def _expand_ids(self, ids: list[int], placeholder: int, tokenizer: Tokenizer, limit: int) -> list[int]:
        if ids.count(placeholder) != len(self.loaded):
            return ids
        if self.loaded[0].modality == "audio":  # its text is nothing but placeholders, so it needs no tokenizer
            runs = ([placeholder] * sum(piece.rows for piece in each.decoded.pieces) for each in self.loaded)
        else:
            runs = (
                tokenizer.encode(text, limit, add_special_tokens=False) for text in self._placeholder_texts(self.loaded)
            )
        return [each for token in ids for each in (next(runs) if token == placeholder else [token])]

    def _of_one_modality(self) -> list[LoadedMedia]:
        if len({each.modality for each in self.loaded}) > 1:
            raise RequestError(f"{self.field} together need a prompt of text: ids do not say which comes where")
        return self.loaded

    def _placeholder_texts(self, media: list[LoadedMedia]) -> Iterator[str]:
        for each in media:
            if each.decoded.text is None:
                raise RequestError(f"in {self.field}, the features of several tiles need their `grid`")
            yield each.decoded.text

    def _mismatch(self, encoder: MediaEncoderConfig, more: str = "") -> RequestError:
        modalities = [each.modality for each in self.loaded]
        tags = " and ".join(
            f"{modalities.count(modality)} of {media_tags(encoder)[modality]}" for modality in dict.fromkeys(modalities)
        )
        return RequestError(f"for the media in {self.field}, the prompt needs exactly {tags}{more}")


def collect_media(media: Iterable[MediaItem]) -> PromptMedia | None:
    first = list(islice(media, MAX_PROMPT_ITEMS + 1))
    return PromptMedia(first) if first else None


class MediaLoader:
    """Fetches and decodes the media of requests, within limits on their time and on the memory that they hold."""

    def __init__(self, tokenizer: Tokenizer, hosts: str | None) -> None:
        encoder = tokenizer.config.media_encoder
        self.config = read_processor_config(tokenizer.folder, encoder) if encoder else None
        self.fetcher, self.workers, self.held_bytes = MediaFetcher(hosts), MediaWorkerPool(), 0

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """The modalities that the model takes besides text."""
        if self.config is None:
            return ()
        if isinstance(self.config, AudioProcessorConfig):
            return ("audio",)
        return ("image", "video") if isinstance(self.config, ImageProcessorConfig) else ("image",)

    async def load(self, prompts: list[tuple[PromptMedia, str]]) -> None:
        """Loads each prompt's media under its cache salt. They are held until the calling task, the request's, ends."""
        for item in (item for prompt, _ in prompts for item in prompt.pending):
            if item.modality not in self.modalities:
                raise item.error(f"is not for this model, which takes only {' and '.join(('text', *self.modalities))}")
        load, task = _RequestLoad(self, prompts), asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: load.release())
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                await load.run()
        except TimeoutError:
            cause = f"the media in {prompts[0][0].field} were not ready within {REQUEST_SECONDS} seconds"
            raise RequestError(cause, HTTPStatus.REQUEST_TIMEOUT) from None


class _RequestLoad:
    """Loads one request's media, and counts the bytes that they hold."""

    def __init__(self, loader: MediaLoader, prompts: list[tuple[PromptMedia, str]]) -> None:
        self._loader, self._prompts, self._bytes = loader, prompts, 0

    async def run(self) -> None:
        self._hold(sum(len(piece.data) for piece in self._prompts[0][0].pieces))  # a session's, which all prompts share
        for prompt, _ in self._prompts:
            prompt.loaded = [LoadedMedia(item.modality, DecodedMedia()) for item in prompt.pending]
        queue = ((prompt, salt, index) for prompt, salt in self._prompts for index in range(len(prompt.pending)))
        # Not a `TaskGroup`: its errors are in a cycle, which would keep the body until the next garbage collection.
        tasks = [asyncio.create_task(self._work(queue)) for _ in range(_ITEMS_IN_PARALLEL)]
        try:
            await asyncio.gather(*tasks)
        finally:
            while tasks:
                tasks.pop().cancel()
        for prompt, _ in self._prompts:
            prompt.pending = []

    def release(self) -> None:
        self._loader.held_bytes -= self._bytes
        for prompt, _ in self._prompts:
            prompt.release()

    async def _work(self, queue: Iterator[tuple[PromptMedia, str, int]]) -> None:
        for prompt, salt, index in queue:
            item = prompt.pending[index]
            try:
                prompt.loaded[index] = LoadedMedia(item.modality, await self._load_item(item, salt))
            except InvalidMedia as error:
                raise item.error(str(error)) from None
            pieces = prompt.pieces + [piece for each in prompt.loaded for piece in each.decoded.pieces]
            if len(pieces) > MAX_PIECES or sum(len(piece.data) for piece in pieces) > MAX_MEDIA_BYTES:
                limit = f"{MAX_MEDIA_BYTES >> 20} MiB or {MAX_PIECES} pieces"
                raise item.error(f"takes the decoded media of its prompt over the limit of {limit}")

    async def _load_item(self, item: MediaItem, salt: str) -> DecodedMedia:
        assert self._loader.config is not None
        size, fetched, files = 0, list[bytes](), list[str | int]()

        def count(more: int) -> None:
            nonlocal size
            self._hold(more)
            if (size := size + more) > MAX_FETCHED_BYTES:
                raise InvalidMedia(f"has over {MAX_FETCHED_BYTES >> 20} MiB")

        form, sources = _sources(item)
        for source in sources:
            if data := _DATA_URL.match(source):
                files.append(source[data.end() :])
            elif not _SCHEME.match(source):
                files.append(source)
            elif len(source) > _LONGEST_URL or source.lstrip().lower().startswith("data:"):
                raise InvalidMedia(f"is a data URL without `;base64`, or another URL of over {_LONGEST_URL} characters")
            else:
                files.append(len(fetched))
                fetched.append(await self._loader.fetcher.fetch(source.strip(), count))
        options = replace(item.source, url=None, frames=None, feature=None)
        job = MediaJob(self._loader.config, item.modality, form, files, fetched, options, salt)
        decoded = await self._loader.workers.decode(job)
        if decoded.error:
            raise InvalidMedia(decoded.error)
        self._hold(decoded.size - size)
        return decoded

    def _hold(self, more: int) -> None:
        self._bytes += more
        self._loader.held_bytes += more
        if self._bytes > MAX_REQUEST_BYTES:
            raise InvalidMedia(f"takes the media of its request over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
        if self._loader.held_bytes > MAX_HELD_BYTES:
            cause = f"the router holds its limit of {MAX_HELD_BYTES >> 30} GiB of media"
            raise RequestError(cause, HTTPStatus.TOO_MANY_REQUESTS)


def _sources(item: MediaItem) -> tuple[MediaForm, list[str]]:
    """The form of an item, and its files. vLLM's clients list frames in one data URL, of the type video/jpeg."""
    source = item.source
    if item.modality == "video" and (data := _DATA_URL.match(source.url or "")) and data[1] == "video/jpeg":
        if len(frames := data.string[data.end() :].split(",", MAX_FRAMES)) > MAX_FRAMES:
            raise InvalidMedia(f"has over {MAX_FRAMES} frames")
        return "frames", frames
    if source.frames:
        return "frames", source.frames
    return ("features", [source.feature or ""]) if source.url is None else ("file", [source.url])


class MediaFetcher:
    """Downloads media from the hosts in --media-hosts. Uses no proxy, credentials, cookies or decompression."""

    def __init__(self, hosts: str | None) -> None:
        self._allowed = {
            endpoint for entry in (hosts or "").replace(",", " ").split() for endpoint in _parse_host(entry)
        }

    async def fetch(self, address: str, on_bytes: Callable[[int], None]) -> bytes:
        """The file at a URL. `on_bytes` is called with the size of each chunk, and raises to stop the download."""
        try:
            url = self._checked(URL(address))
            async with asyncio.timeout(FETCH_SECONDS), _client_session() as session:
                for _ in range(1 + MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                            return await _read_body(reply, on_bytes)
                        url = self._checked(url.join(URL(reply.headers["Location"])), "redirects to")
        except TimeoutError:
            raise InvalidMedia(f"did not arrive within {FETCH_SECONDS} seconds") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:  # their texts can quote what the host has said
            raise InvalidMedia(f"cannot be fetched: {type(error).__name__}") from None
        raise InvalidMedia(f"redirects over {MAX_REDIRECTS} times")

    def _checked(self, url: URL, verb: str = "is") -> URL:
        """The URL, if it is allowed. The same object is then fetched, so that no two parsers can disagree about it."""
        if url.scheme not in ("http", "https") or url.raw_user or url.raw_password:
            raise InvalidMedia(f"{verb} a URL that is not http or https, or has a user; local paths are never read")
        if (url.raw_host, url.port) not in self._allowed:
            raise InvalidMedia(f"{verb} a URL whose host is not in the router's --media-hosts; send a data URL")
        return url


def _parse_host(entry: str) -> list[tuple[str, int]]:
    try:
        url = URL(f"//{entry}")
        if url.raw_host and not set(entry) & set("/*@?#"):
            return [(url.raw_host, port) for port in ([url.explicit_port] if url.explicit_port else [80, 443])]
    except ValueError:
        pass
    raise StartupError(f"--media-hosts takes HOST or HOST:PORT, without scheme, path or wildcard, not {entry!r}")


def _client_session() -> aiohttp.ClientSession:
    headers = {"Accept-Encoding": "identity"}
    return aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), headers=headers, auto_decompress=False)


async def _read_body(reply: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if reply.status != 200:
        raise InvalidMedia(f"cannot be fetched: its host answers {reply.status}")
    parts = []
    async for part in reply.content.iter_any():
        on_bytes(len(part))
        parts.append(part)
    return b"".join(parts)


class MediaWorkerPool:
    """The worker processes that decode media, with an LRU cache of their results: a chat repeats its images.

    A process starts only when all others are busy.
    """

    def __init__(self) -> None:
        self.count = min(_MAX_PROCESSES, max(2, host.cores() // 2))
        self._threads, self._idle = ThreadPoolExecutor(self.count, "media"), LifoQueue[_WorkerProcess]()
        self.processes = [_WorkerProcess() for _ in range(self.count)]
        for process in self.processes:
            self._idle.put(process)
        self._cache: OrderedDict[bytes, DecodedMedia] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    async def decode(self, job: MediaJob) -> DecodedMedia:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._decode, job)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self.processes:
            process.end()

    def _decode(self, job: MediaJob) -> DecodedMedia:
        key = sha256(message := encode(job)).digest()
        if not (decoded := self._cache.get(key)):
            process = self._idle.get()
            try:
                decoded = process.answer(message)
            finally:
                self._idle.put(process)
        if not decoded.error:
            self._store(key, decoded)
        return decoded

    def _store(self, key: bytes, decoded: DecodedMedia) -> None:
        with self._lock:
            if self._cache.pop(key, None) is None:
                self._bytes += decoded.size + _ENTRY_BYTES
            self._cache[key] = decoded
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._cache.popitem(last=False)[1].size + _ENTRY_BYTES


class _WorkerProcess:
    child: ConfinedProcess | None = None

    def answer(self, message: bytes) -> DecodedMedia:
        child = self.child if self.child and self.child.poll() is None else self._start()
        if reply := child.ask(message, 2 * JOB_SECONDS):  # its own alarm fires first, unless it is frozen
            return decode(reply, type=DecodedMedia)
        is_late = child.returncode == -signal.SIGALRM
        return DecodedMedia(error=f"takes over {JOB_SECONDS} s to decode" if is_late else "has crashed its decoder")

    def end(self) -> None:
        if self.child:
            self.child.kill()
            self.child.wait()

    def _start(self) -> ConfinedProcess:
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread's buffers count against its memory
        try:  # codecs print a lot about a damaged file, which does not belong in our log
            self.child = ConfinedProcess(_WORKER_COMMAND, stderr=subprocess.DEVNULL, env=environment)
        except OSError as error:
            raise RequestError(
                f"no process can be started to decode media: {error}", HTTPStatus.SERVICE_UNAVAILABLE
            ) from error
        return self.child
