"""Files as people save them become what the processors of `transformers` make of the same image or audio."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image, PngImagePlugin

from kvrelay.checkpoint.families import read_config
from kvrelay.protocol.sampling_params import SCALES_BYTES
from kvrelay.router.media import images
from kvrelay.router.media.inputs import MediaSource
from kvrelay.router.media.jobs import MediaJob, read_processor_config
from kvrelay.router.media.worker import decode, video_placeholders
from tests.support.media_files import fresh_image, fresh_sound, movie, recording, saved, to_base64, wav
from tests.support.media_models import RATE, SIDE, TILE_ROWS

CORNERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [128, 128, 128]]], np.uint8)
UPRIGHT = Image.fromarray(CORNERS).resize((64, 32), Image.Resampling.NEAREST)


def config_of(reference):
    return read_processor_config(reference.folder, read_config(reference.folder).media_encoder)


def decoded(config, kind, file):
    result = decode(MediaJob(config, kind, "file", [0], [file], MediaSource(), ""))
    assert not result.error
    return result


def pixels(piece):
    return np.frombuffer(piece.data[SCALES_BYTES:], np.uint8).reshape(SIDE, SIDE, 3)


def corners(array):
    array = np.asarray(array, int)
    return array[len(array) // 4 :: len(array) // 2, array.shape[1] // 4 :: array.shape[1] // 2]


@pytest.mark.parametrize("edge", [20, 32, 75, 96])
def test_tiles_and_their_text_equal_the_processors_at_any_shape(vlm, edge):
    config, rng = replace(config_of(vlm), longest_edge=edge), np.random.default_rng(edge)
    for size in [(1, 1), (1, 300), (300, 2), (96, 96), (97, 96), (96, 32), *rng.integers(2, 200, (12, 2)).tolist()]:
        image = fresh_image(*size)
        result = decoded(config, "image", saved(image))
        inputs = vlm.inputs("<image>", images=[image], size={"longest_edge": edge})
        factors, offsets = np.frombuffer(result.pieces[0].data[:SCALES_BYTES], "<f4").reshape(2, 3)
        values = np.stack([pixels(piece) * factors + offsets for piece in result.pieces])
        assert np.allclose(values, inputs["pixel_values"][0].permute(0, 2, 3, 1), atol=1e-6)
        assert vlm.processor.tokenizer.encode(result.text) == inputs["input_ids"][0].tolist()


def turned(kind):
    (exif := Image.Exif())[0x112] = 6
    return saved(UPRIGHT.rotate(90, expand=True), kind, exif=exif)


SAME_PICTURE = {
    **{kind: saved(UPRIGHT, kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")},
    **{f"turned {kind}": turned(kind) for kind in ("JPEG", "PNG", "WEBP", "TIFF")},
    "damaged EXIF": saved(UPRIGHT, "PNG", exif=b"Exif\0\0nonsense"),
    "CMYK": saved(UPRIGHT.convert("CMYK"), "JPEG"),
    "palette": saved(UPRIGHT.quantize()),
    "opaque": saved(UPRIGHT.convert("RGBA")),
    "animated": saved(UPRIGHT, "GIF", save_all=True, append_images=[UPRIGHT.rotate(180)]),
}


@pytest.mark.parametrize("name", SAME_PICTURE)
def test_an_image_looks_the_same_however_it_is_saved(name):
    image = images.decode_image(SAME_PICTURE[name])
    assert (image.mode, image.size) == ("RGB", UPRIGHT.size)
    assert np.abs(corners(image) - CORNERS).max() <= 8


@pytest.mark.parametrize(
    ("mode", "colour", "options", "shown"),
    [
        ("L", 70, {}, 70),
        ("1", 1, {}, 255),
        ("I;16", 70 * 257, {}, 70),
        ("I;16B", 70 * 257, {"kind": "TIFF"}, 70),
        ("F", 70 / 255, {"kind": "TIFF"}, 70),
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("LA", (0, 51), {}, 204),
        ("P", 0, {"transparency": 0}, 255),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}, 255),
    ],
)
def test_greys_keep_their_shade_and_what_is_transparent_is_white(mode, colour, options, shown):
    assert images.decode_image(saved(Image.new(mode, (3, 2), colour), **options)).getpixel((0, 0)) == (shown,) * 3


def test_frames_are_chosen_as_smolvlms_processor_chooses_them(vlm):
    from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
    from transformers.video_utils import VideoMetadata

    for count, fps in [(1, 30), (14, 30), (50, 25), (1979, 30), (1990, 29.97), (9000, 60), (3, 0.01), (70, 0.5)]:
        metadata = VideoMetadata(total_num_frames=count, fps=fps, duration=count / fps)
        theirs = SmolVLMVideoProcessor.sample_frames(SimpleNamespace(num_frames=64, fps=1), metadata)
        assert images.frame_indices(count, fps, config_of(vlm)) == theirs.tolist()
    words = {count: video_placeholders([0] * count, 1, 1).split()[7] for count in (1, 16, 19, 20, 41, 64)}
    assert [*words.values()] == ["one", "sixteen", "nineteen", "twenty", "forty-one", "sixty-four"]


@pytest.mark.parametrize("form", ["mp4 libx264", "mov mpeg4", "webm libvpx", "avi mpeg4", "GIF", "WEBP"])
def test_a_video_gives_a_frame_a_second(vlm, form):
    frames = [Image.new("RGB", (48, 32), (8 * index,) * 3) for index in range(30)]
    if form.isupper():
        file = saved(frames[0], form, save_all=True, append_images=frames[1:], duration=100, lossless=True)
    else:
        pytest.importorskip("av")
        file = movie(frames, 10, *form.split())
    result = decoded(config_of(vlm), "video", file)
    assert [round(pixels(piece).mean() / 8) for piece in result.pieces] == [0, 14, 29]
    assert result.text == video_placeholders([0, 1, 2], 3, TILE_ROWS)


@pytest.mark.parametrize("claimed", [1000, 30, 2], ids=["a browser's recording", "dropped frames", "too low"])
def test_a_videos_length_is_that_of_its_timestamps(vlm, claimed):
    pytest.importorskip("av")
    frames = [Image.new("RGB", (48, 32), (8 * index,) * 3) for index in range(30)]
    file = movie(frames, claimed, "webm", "libvpx", milliseconds=range(0, 3000, 100))
    assert [round(pixels(piece).mean() / 8) for piece in decoded(config_of(vlm), "video", file).pieces] == [
        0,
        14,
        29,
    ]


def test_an_editors_long_history_in_a_png_is_no_damage():
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 400_000, zip=True)
    images.set_limits()
    assert images.decode_image(saved(UPRIGHT, pnginfo=notes)).tobytes() == UPRIGHT.tobytes()


def test_a_phones_video_is_turned_upright(vlm):
    pytest.importorskip("av")
    [piece] = decoded(config_of(vlm), "video", movie([UPRIGHT.rotate(90, expand=True)] * 2, 10, rotation=-90)).pieces
    assert np.abs(corners(pixels(piece)) - CORNERS).max() <= 12


def spectrum(audio_lm, file):
    pytest.importorskip("av")
    return np.frombuffer(decoded(config_of(audio_lm), "audio", file).pieces[0].data, "<f4").reshape(-1, 24)


@pytest.mark.parametrize("samples", [321, 8000, 31_800, 32_000])
def test_a_spectrogram_equals_whispers(audio_lm, samples):
    ours = spectrum(audio_lm, wav(sound := fresh_sound(samples)))[:200]
    theirs = audio_lm.processor.feature_extractor(sound, sampling_rate=RATE)["input_features"][0].T
    assert np.allclose(ours, theirs[: len(ours)], atol=1e-4)


def chord(rate):
    times = np.arange(rate) / rate
    return (0.3 * np.sin(2 * np.pi * 440 * times) + 0.2 * np.sin(2 * np.pi * 2500 * times)).astype(np.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda: wav(chord(8000), 8000),
        lambda: wav(np.stack([1.5 * chord(44_100), 0.5 * chord(44_100)], 1), 44_100),
        lambda: wav(np.stack([chord(RATE)] * 9, 1)),
        lambda: wav(chord(48_000) + 0.3 * np.sin(np.arange(48_000) * np.pi / 2), 48_000),  # 12 kHz must not fold down
        lambda: recording(chord(22_050), 22_050, "wav", "pcm_s24le"),
        lambda: recording(chord(44_100), 44_100, "flac", "flac"),
        lambda: recording(chord(44_100), 44_100, "mp3", "mp3"),
        lambda: recording(chord(48_000), 48_000, "ogg", "libopus"),
        lambda: recording(chord(48_000), 48_000, "webm", "libopus"),
        lambda: recording(chord(44_100), 44_100, "mp4", "aac"),
    ],
    ids=["8 kHz", "stereo", "nine channels", "ultrasound", "24 bits", "flac", "mp3", "ogg", "webm", "m4a"],
)
def test_an_audio_clip_is_the_same_however_it_is_saved(audio_lm, make):
    expected = spectrum(audio_lm, wav(chord(RATE)))
    found = spectrum(audio_lm, make())
    assert abs(len(found) - len(expected)) <= 4
    assert np.abs(np.maximum(found[10:90], 0.5) - np.maximum(expected[10:90], 0.5)).mean() < 0.004  # 0.16 dB


@pytest.mark.parametrize("form", ["joined MP3", "padded MP3", "mono and then stereo"])
def test_an_audio_clip_that_was_put_together_is_heard_whole(form):
    pytest.importorskip("av")
    from kvrelay.router.media.ffmpeg import decode_audio

    half, whole = (recording(fresh_sound(count), 44_100, "mp3", "mp3") for count in (22_050, 44_100))
    mono, stereo = (recording(fresh_sound(22_050), 44_100, "adts", "aac", layout) for layout in ("mono", "stereo"))
    file = {"joined MP3": half + half, "padded MP3": whole + bytes(600)}.get(form, mono + stereo)
    assert RATE <= len(decode_audio(file, RATE, 2 * RATE)) < 1.1 * RATE


def refusals_when_cut(config, kind, file):
    decoded(config, kind, file)
    jobs = (
        MediaJob(config, kind, "file", [0], [file[: len(file) * tenths // 10]], MediaSource(), "")
        for tenths in (3, 6, 9)
    )
    return [bool(decode(job).error) for job in jobs]


@pytest.mark.parametrize(
    "form", ["wav pcm_s16le", "aiff pcm_s16be", "flac flac", "mp3 mp3", "ogg libopus", "webm libopus", "mp4 aac"]
)
def test_an_audio_clip_that_is_cut_short_is_refused(audio_lm, form):
    pytest.importorskip("av")
    file = recording(fresh_sound(RATE), RATE, *form.split(), movflags="empty_moov", frag_duration="100000")
    assert refusals_when_cut(config_of(audio_lm), "audio", file) == [True] * 3


@pytest.mark.parametrize("form", ["mp4 mpeg4", "webm libvpx", "avi mpeg4", "GIF", "WEBP", "PNG"])
def test_a_video_that_is_cut_short_is_refused(vlm, form):
    pytest.importorskip("av")
    first, *rest = frames = [fresh_image(48, 32) for _ in range(11)]
    file = saved(first, form, save_all=True, append_images=rest) if form.isupper() else movie(frames, 5, *form.split())
    assert refusals_when_cut(config_of(vlm), "video", file) == [True] * 3


def test_a_recording_that_states_no_length_or_has_a_trailer_is_heard_whole(audio_lm):
    pytest.importorskip("av")
    plain = wav(sound := fresh_sound(RATE))
    files = [
        *(plain[:4] + size + plain[8:40] + size + plain[44:] for size in (b"\xff" * 4, b"\0\xf0\xff\x7f")),
        recording(sound, RATE, "webm", "libopus", live="1"),
        recording(sound, RATE, "mp3", "mp3", write_xing="0"),
        recording(sound, RATE, "mp4", "aac") + b"a camera's own data",
    ]
    assert [len(spectrum(audio_lm, file)) >= 100 for file in files] == [True] * len(files)


def test_base64_may_be_wrapped_unpadded_or_url_safe(vlm):
    config, file = config_of(vlm), saved(fresh_image()) + b"\xff" * 4
    text, expected = to_base64(file), decoded(config, "image", file)
    for each in (f"{text[:76]}\r\n{text[76:]}\n", text.rstrip("="), text.replace("+", "-").replace("/", "_")):
        assert decode(MediaJob(config, "image", "file", [each], [], MediaSource(), "")) == expected
