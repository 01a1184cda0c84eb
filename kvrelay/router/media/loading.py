"""Fetches and decodes a request's media, within limits on their time and on the memory that they hold."""

import asyncio
import re
from collections.abc import Iterator
from http import HTTPStatus

from msgspec.structs import replace

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.media import MAX_MEDIA_BYTES, MAX_PIECES
from kvrelay.router.media.decoders import Decoders
from kvrelay.router.media.fetching import Fetcher
from kvrelay.router.media.items import MAX_FRAMES, Kind, Medium
from kvrelay.router.media.jobs import Decoded, Form, Job, Unfit
from kvrelay.router.media.prompts import Loaded, PromptMedia
from kvrelay.router.media.recipes import TileRecipe, read_recipe
from kvrelay.router.text.tokenizer import Tokenizer

MAX_FETCHED_BYTES = 32 * 2**20  # for one media item
MAX_REQUEST_BYTES = 512 * 2**20
MAX_HELD_BYTES = 2 * 2**30  # for all requests under way, which keep their pieces for a retry
REQUEST_SECONDS = 120

_ITEMS_IN_PARALLEL = 4  # media items of one request, so that requests share the workers
_SCHEME = re.compile(r"(?i)\s{0,8}[a-z][a-z0-9+.-]{0,30}:")
_DATA_URL = re.compile(r"(?i)\s{0,8}data:([^,]{0,256});base64,")
_LONGEST_URL = 8192


class Loader:
    """Fetches and decodes the media of requests, within limits on their time and on the memory that they hold."""

    def __init__(self, tokenizer: Tokenizer, hosts: str | None) -> None:
        encoder = tokenizer.config.media_encoder
        self.recipe = read_recipe(tokenizer.folder, encoder) if encoder else None
        self.fetcher, self.decoders, self.held_bytes = Fetcher(hosts), Decoders(), 0

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The modalities that the model takes besides text."""
        return ("image", "video") if isinstance(self.recipe, TileRecipe) else ("audio",) if self.recipe else ()

    async def load(self, prompts: list[tuple[PromptMedia, str]]) -> None:
        """Loads each prompt's media under its cache salt. They are held until the calling task, the request's, ends."""
        for item in (item for prompt, _ in prompts for item in prompt.unread):
            if item.kind not in self.kinds:
                raise item.fault(f"is not for this model, which takes only {' and '.join(('text', *self.kinds))}")
        load, task = _RequestLoad(self, prompts), asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: load.release())
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                await load.run()
        except TimeoutError:
            cause = f"the media in {prompts[0][0].field} were not ready within {REQUEST_SECONDS} seconds"
            raise RequestError(cause, HTTPStatus.REQUEST_TIMEOUT) from None

    async def close(self, _app: object) -> None:
        self.decoders.close()


class _RequestLoad:
    """Loads one request's media, and counts the bytes that they hold."""

    def __init__(self, loader: Loader, prompts: list[tuple[PromptMedia, str]]) -> None:
        self._loader, self._prompts, self._bytes = loader, prompts, 0

    async def run(self) -> None:
        for prompt, _ in self._prompts:
            prompt.loaded = [Loaded(medium.kind, Decoded()) for medium in prompt.unread]
        queue = ((prompt, salt, index) for prompt, salt in self._prompts for index in range(len(prompt.unread)))
        # Not a `TaskGroup`: its errors are in a cycle, which would keep the body until the next garbage collection.
        tasks = [asyncio.create_task(self._work(queue)) for _ in range(_ITEMS_IN_PARALLEL)]
        try:
            await asyncio.gather(*tasks)
        finally:
            while tasks:
                tasks.pop().cancel()
        for prompt, _ in self._prompts:
            prompt.unread = []

    def release(self) -> None:
        self._loader.held_bytes -= self._bytes
        for prompt, _ in self._prompts:
            prompt.release()

    async def _work(self, queue: Iterator[tuple[PromptMedia, str, int]]) -> None:
        for prompt, salt, index in queue:
            item = prompt.unread[index]
            try:
                prompt.loaded[index] = Loaded(item.kind, await self._load_item(item, salt))
            except Unfit as error:
                raise item.fault(str(error)) from None
            pieces = [piece for each in prompt.loaded for piece in each.decoded.pieces]
            if len(pieces) > MAX_PIECES or sum(len(piece.data) for piece in pieces) > MAX_MEDIA_BYTES:
                limit = f"{MAX_MEDIA_BYTES >> 20} MiB or {MAX_PIECES} pieces"
                raise item.fault(f"takes the decoded media of its prompt over the limit of {limit}")

    async def _load_item(self, item: Medium, salt: str) -> Decoded:
        assert self._loader.recipe is not None
        size, fetched, files = 0, list[bytes](), list[str | int]()

        def count(more: int) -> None:
            nonlocal size
            self._hold(more)
            if (size := size + more) > MAX_FETCHED_BYTES:
                raise Unfit(f"has over {MAX_FETCHED_BYTES >> 20} MiB")

        form, sources = _sources(item)
        for source in sources:
            if data := _DATA_URL.match(source):
                files.append(source[data.end() :])
            elif not _SCHEME.match(source):
                files.append(source)
            elif len(source) > _LONGEST_URL or source.lstrip().lower().startswith("data:"):
                raise Unfit(f"is a data URL without `;base64`, or another URL of over {_LONGEST_URL} characters")
            else:
                files.append(len(fetched))
                fetched.append(await self._loader.fetcher.fetch(source.strip(), count))
        options = replace(item.item, url=None, frames=None, feature=None)
        job = Job(self._loader.recipe, item.kind, form, files, fetched, options, salt)
        decoded = await self._loader.decoders.decode(job)
        if decoded.error:
            raise Unfit(decoded.error)
        self._hold(decoded.size - size)
        return decoded

    def _hold(self, more: int) -> None:
        self._bytes += more
        self._loader.held_bytes += more
        if self._bytes > MAX_REQUEST_BYTES:
            raise Unfit(f"takes the media of its request over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
        if self._loader.held_bytes > MAX_HELD_BYTES:
            cause = f"the router holds its limit of {MAX_HELD_BYTES >> 30} GiB of media"
            raise RequestError(cause, HTTPStatus.TOO_MANY_REQUESTS)


def _sources(item: Medium) -> tuple[Form, list[str]]:
    """The form of an item, and its files. vLLM's clients list frames in one data URL, of the type video/jpeg."""
    source = item.item
    if item.kind == "video" and (data := _DATA_URL.match(source.url or "")) and data[1] == "video/jpeg":
        if len(frames := data.string[data.end() :].split(",", MAX_FRAMES)) > MAX_FRAMES:
            raise Unfit(f"has over {MAX_FRAMES} frames")
        return "frames", frames
    if source.frames:
        return "frames", source.frames
    return ("features", [source.feature or ""]) if source.url is None else ("file", [source.url])
