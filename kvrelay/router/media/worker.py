"""The process that decodes media. A file that crashes a codec, or takes all time or memory, ends only this."""

import base64
import signal
import sys
from hashlib import sha256

import msgspec

from kvrelay.net.confined import confine, serve
from kvrelay.protocol.media import Piece
from kvrelay.router.media import features, spectra, wording
from kvrelay.router.media.items import MAX_FRAMES
from kvrelay.router.media.jobs import JOB_SECONDS, MEMORY_GIB, Decoded, Job, Unfit
from kvrelay.router.media.recipes import SoundRecipe, TileRecipe

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode(job: Job) -> Decoded:
    try:
        files = [job.fetched[each] if isinstance(each, int) else _from_base64(each) for each in job.files]
        if job.form == "features":
            return _decode_features(job, files[0])
        return (
            _decode_visual(job, job.recipe, files)
            if isinstance(job.recipe, TileRecipe)
            else _decode_audio(job.recipe, files[0])
        )
    except Unfit as error:
        return Decoded(error=str(error))
    except ModuleNotFoundError as error:
        return Decoded(error=f"cannot be decoded, as the router lacks {error.name}: pip install 'kvrelay[media]'")
    except MemoryError:
        return Decoded(error=f"takes over {MEMORY_GIB} GiB to decode")
    except Exception as error:  # codecs raise whatever they like
        return Decoded(error=f"is damaged: {str(error)[:200]}")


def _from_base64(text: str) -> bytes:
    """Decodes base64 in either alphabet, with or without line breaks and padding."""
    try:
        bare = text.encode("ascii").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise Unfit("is neither base64 nor a URL; local paths are never read") from None


def _decode_visual(job: Job, recipe: TileRecipe, files: list[bytes]) -> Decoded:
    from kvrelay.router.media import pictures, tiling, videos  # each library is needed only for its own files

    pictures.set_limits()
    rows = recipe.encoder.most_rows
    if job.kind == "image":
        tiles, grid = tiling.tiles_of(pictures.picture(files[0]), recipe, splits=job.options.detail != "low")
        text = wording.of_image(grid, rows)
    elif job.form == "frames":
        tiles = [tiling.as_tile(pictures.picture(file), recipe) for file in files]
        text = _frame_placeholders(len(tiles), job, recipe)
    else:
        tiles, times, seconds = videos.sampled(files[0], recipe)
        text = wording.of_video(times, seconds, rows)
    return Decoded([_piece(tile, rows) for tile in tiles], text)


def _decode_audio(recipe: SoundRecipe, file: bytes) -> Decoded:
    from kvrelay.router.media import containers

    data, rows = spectra.spectrum_of(containers.samples_of(file, recipe.sampling_rate, recipe.most_samples), recipe)
    return Decoded([_piece(data, rows)], wording.of_sound(rows))


def _decode_features(job: Job, file: bytes) -> Decoded:
    recipe, grid, rows = job.recipe, job.options.grid, job.recipe.encoder.most_rows
    pieces = [_piece(*block, is_encoded=True) for block in features.blocks_of(file, recipe.encoder)]
    if isinstance(recipe, SoundRecipe):
        return Decoded(pieces, wording.of_sound(sum(piece.rows for piece in pieces)))
    if pieces[-1].rows != rows:
        raise Unfit(f"must have {rows} rows for each tile")
    if job.kind == "video":
        if len(pieces) > MAX_FRAMES:
            raise Unfit(f"has over {MAX_FRAMES} frames")
        return Decoded(pieces, _frame_placeholders(len(pieces), job, recipe))
    if grid and grid[0] * grid[1] + 1 != len(pieces):
        raise Unfit(f"has {len(pieces)} tiles, but its `grid` and the whole image make {grid[0] * grid[1] + 1}")
    return Decoded(pieces, wording.of_image(grid, rows) if grid or len(pieces) == 1 else None)


def _frame_placeholders(count: int, job: Job, recipe: TileRecipe) -> str:
    fps = job.options.fps or recipe.fps
    return wording.of_video([index / fps for index in range(count)], count / fps, recipe.encoder.most_rows)


def _piece(data: bytes, rows: int, is_encoded: bool = False) -> Piece:
    return Piece(0, rows, sha256(bytes([is_encoded]) + data).digest(), is_encoded, memoryview(data))


def _answer(message: bytes) -> bytes:
    signal.alarm(JOB_SECONDS)  # with no handler, its signal ends the process
    answer = msgspec.msgpack.encode(decode(msgspec.msgpack.decode(message, type=Job)))
    signal.alarm(0)
    return answer


if __name__ == "__main__":
    # `transformers` imports torch if it can, which would cost each worker 5 seconds and 300 MiB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    confine(MEMORY_GIB)
    serve(_answer)
