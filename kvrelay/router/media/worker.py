"""The worker process that turns a media file into the encoder's inputs, and the placeholder text for the prompt.

A file that crashes a codec, or takes all time or memory, ends only this process.
"""

import base64
import signal
import sys
from datetime import timedelta
from hashlib import sha256
from io import BytesIO

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvrelay.checkpoint.media_encoders import MediaEncoderConfig
from kvrelay.net.confined import confine, serve_parent
from kvrelay.protocol.sampling_params import MAX_MAGNITUDE, MediaPiece
from kvrelay.router.media.inputs import IMAGE_TOKENS, MAX_FRAMES, MEDIA_TAGS
from kvrelay.router.media.jobs import (
    JOB_SECONDS,
    MEMORY_GIB,
    AudioProcessorConfig,
    DecodedMedia,
    ImageProcessorConfig,
    InvalidMedia,
    MediaJob,
    WholeImageProcessorConfig,
)

_URL_SAFE = bytes.maketrans(b"-_", b"+/")

# The words of the placeholder text, in the format that the models were trained on.
_BORDER = "<fake_token_around_image>"
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBERS = f"{_SMALL} seventeen eighteen nineteen".split()
_TENS = {2: "twenty", 3: "thirty", 4: "forty", 5: "fifty", 6: "sixty"}


def decode(job: MediaJob) -> DecodedMedia:
    try:
        files = [job.fetched[each] if isinstance(each, int) else _from_base64(each) for each in job.files]
        if isinstance(job.config, WholeImageProcessorConfig):
            return _decode_whole_image(job, job.config, files[0])
        if job.form == "features":
            return _decode_features(job, job.config, files[0])
        if isinstance(job.config, ImageProcessorConfig):
            return _decode_visual(job, job.config, files)
        return _decode_audio(job.config, files[0])
    except InvalidMedia as error:
        return DecodedMedia(error=str(error))
    except ModuleNotFoundError as error:
        return DecodedMedia(error=f"cannot be decoded, as the router lacks {error.name}: pip install 'kvrelay[media]'")
    except MemoryError:
        return DecodedMedia(error=f"takes over {MEMORY_GIB} GiB to decode")
    except Exception as error:  # codecs raise whatever they like
        return DecodedMedia(error=f"is damaged: {str(error)[:200]}")


def _from_base64(text: str) -> bytes:
    """Decodes base64 in either alphabet, with or without line breaks and padding."""
    try:
        bare = text.encode("ascii").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise InvalidMedia("is neither base64 nor a URL; local paths are never read") from None


def _decode_whole_image(job: MediaJob, config: WholeImageProcessorConfig, file: bytes) -> DecodedMedia:
    from kvrelay.router.media import grids, images

    if job.form == "features":
        raise InvalidMedia(f"has precomputed features, which are not supported for {config.encoder.family}")
    images.set_limits()
    image, encoder = images.decode_image(file), config.encoder
    grid = grids.feature_grid(image.height, image.width, config, is_low_detail=job.options.detail == "low")
    size = grid[1] * encoder.feature_pixels, grid[0] * encoder.feature_pixels
    data = images.pack_pixels(image.resize(size, config.resample).tobytes(), config)
    digest = sha256(msgspec.json.encode((encoder, grid)) + data).digest()  # no fingerprint covers the tower's config
    piece = MediaPiece(0, encoder.tokens_of(grid), digest, False, memoryview(data), grid)
    return DecodedMedia([piece], IMAGE_TOKENS[encoder.tower].expanded(grid))


def _decode_visual(job: MediaJob, config: ImageProcessorConfig, files: list[bytes]) -> DecodedMedia:
    from kvrelay.router.media import images  # each library is needed only for its own files

    images.set_limits()
    rows = config.encoder.max_rows
    if job.modality == "image":
        tiles, grid = images.split_into_tiles(images.decode_image(files[0]), config, splits=job.options.detail != "low")
        text = image_placeholders(grid, rows)
    elif job.form == "frames":
        tiles = [images.as_tile(images.decode_image(file), config) for file in files]
        text = _frame_placeholders(len(tiles), job, config)
    else:
        tiles, times, seconds = images.sample_video(files[0], config)
        text = video_placeholders(times, seconds, rows)
    return DecodedMedia([_piece(tile, rows) for tile in tiles], text)


def _decode_audio(config: AudioProcessorConfig, file: bytes) -> DecodedMedia:
    from kvrelay.router.media import ffmpeg

    data, rows = log_mel_spectrogram(ffmpeg.decode_audio(file, config.sampling_rate, config.max_samples), config)
    return DecodedMedia([_piece(data, rows)], audio_placeholders(rows))


def log_mel_spectrogram(samples: NDArray[np.float32], config: AudioProcessorConfig) -> tuple[bytes, int]:
    """Whisper's log-mel features as [frames, mel bins] in float32, and the rows that the encoder makes of them.

    The features are those of the clip padded to full length, and only the frames that the encoder reads are kept.

    `WhisperFeatureExtractor` rounds its FFT to single precision, which changes the last bits of over a quarter of the
    values. Those bytes are hashed into the keys of stored KV pages, so only the mel filters come from `transformers`.
    """
    from transformers.audio_utils import mel_filter_bank  # takes a second, which precomputed features need not pay

    rate, size, hop = config.sampling_rate, config.n_fft, config.hop_length
    positions = -(-len(samples) // (2 * hop))
    if positions < config.encoder.merged:
        raise InvalidMedia(f"is too short: the model needs over {2000 * hop / rate:g} ms")
    if not np.isfinite(samples).all():
        raise InvalidMedia("has samples that are not finite")
    filters = mel_filter_bank(
        num_frequency_bins=size // 2 + 1,
        num_mel_filters=config.encoder.num_mel_bins,
        min_frequency=0,
        max_frequency=8000,
        sampling_rate=rate,
        norm="slaney",
        mel_scale="slaney",
    )
    padded = np.pad(np.pad(samples, (0, config.max_samples - len(samples))), size // 2, "reflect")
    frames = sliding_window_view(padded, size)[: config.max_samples : hop] * np.hanning(size + 1)[:-1]
    logs = np.log10(np.maximum(np.abs(np.fft.rfft(frames)) ** 2 @ filters, 1e-10))
    scaled = np.maximum(logs, logs.max() - 8) / 4 + 1
    kept = np.pad(scaled, ((0, 1), (0, 0)))[: 2 * positions + 1]
    return kept.astype("<f4").tobytes(), positions // config.encoder.merged


def _decode_features(job: MediaJob, config: ImageProcessorConfig | AudioProcessorConfig, file: bytes) -> DecodedMedia:
    grid, rows = job.options.grid, config.encoder.max_rows
    pieces = [_piece(*block, is_encoded=True) for block in _read_features(file, config.encoder)]
    if isinstance(config, AudioProcessorConfig):
        return DecodedMedia(pieces, audio_placeholders(sum(piece.rows for piece in pieces)))
    if pieces[-1].rows != rows:
        raise InvalidMedia(f"must have {rows} rows for each tile")
    if job.modality == "video":
        if len(pieces) > MAX_FRAMES:
            raise InvalidMedia(f"has over {MAX_FRAMES} frames")
        return DecodedMedia(pieces, _frame_placeholders(len(pieces), job, config))
    if grid and grid[0] * grid[1] + 1 != len(pieces):
        raise InvalidMedia(f"has {len(pieces)} tiles, but its `grid` and the whole image make {grid[0] * grid[1] + 1}")
    return DecodedMedia(pieces, image_placeholders(grid, rows) if grid or len(pieces) == 1 else None)


def _read_features(file: bytes, encoder: MediaEncoderConfig) -> list[tuple[bytes, int]]:
    """Splits precomputed encoder output, a .npy file, into pieces: each one's data, and its number of rows."""
    try:
        array = np.lib.format.read_array(BytesIO(file), allow_pickle=False)
    except ValueError:
        raise InvalidMedia(
            "must be a whole .npy file of numbers; pickles, as from `torch.save`, are never read"
        ) from None
    if array.dtype.kind != "f" or array.ndim < 2 or array.shape[-1] != encoder.output_size or not array.size:
        raise InvalidMedia(
            f"must have rows of {encoder.output_size} floats, not {array.dtype.name} in shape {array.shape}"
        )
    if not np.abs(array).max() <= MAX_MAGNITUDE:
        raise InvalidMedia(f"has values that are not within ±{MAX_MAGNITUDE}")
    rows = array.reshape(-1, encoder.output_size).astype("<f4")
    blocks = np.split(rows, range(encoder.max_rows, len(rows), encoder.max_rows))
    return [(block.tobytes(), len(block)) for block in blocks]


def _frame_placeholders(count: int, job: MediaJob, config: ImageProcessorConfig) -> str:
    fps = job.options.fps or config.fps
    return video_placeholders([index / fps for index in range(count)], count / fps, config.encoder.max_rows)


def image_placeholders(grid: tuple[int, int] | None, tile_rows: int) -> str:
    """The placeholders for the grid's tiles, if the image is split, and then for one tile with the whole image."""
    tile = MEDIA_TAGS["image"] * tile_rows
    whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
    if grid is None:
        return whole
    lines = ("".join(f"{_BORDER}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(grid[1])) for y in range(grid[0]))
    return "\n".join([*lines, "", whole])


def video_placeholders(times: list[float], seconds: float, tile_rows: int) -> str:
    count, length = _in_words(len(times)), timedelta(seconds=int(seconds))
    frames = "".join(
        f"\nFrame from {int(at) // 60:02}:{int(at) % 60:02}:{image_placeholders(None, tile_rows)}" for at in times
    )
    return f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n{frames}\n\n"


def audio_placeholders(rows: int) -> str:
    return MEDIA_TAGS["audio"] * rows


def _in_words(number: int) -> str:
    tens, ones = divmod(number, 10)
    return _NUMBERS[number] if tens < 2 else _TENS[tens] + f"-{_NUMBERS[ones]}" * bool(ones)


def _piece(data: bytes, rows: int, is_encoded: bool = False) -> MediaPiece:
    return MediaPiece(0, rows, sha256(bytes([is_encoded]) + data).digest(), is_encoded, memoryview(data))


def _answer(message: bytes) -> bytes:
    signal.alarm(JOB_SECONDS)  # with no handler, its signal ends the process
    answer = msgspec.msgpack.encode(decode(msgspec.msgpack.decode(message, type=MediaJob)))
    signal.alarm(0)
    return answer


if __name__ == "__main__":
    # `transformers` imports torch if it can, which would cost each worker 5 seconds and 300 MiB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    confine(MEMORY_GIB)
    serve_parent(_answer)
