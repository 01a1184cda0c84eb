"""Media as files, and as requests hold them."""

import wave
from base64 import b64encode
from fractions import Fraction
from io import BytesIO

import numpy as np
from PIL import Image

from tests.support.media_models import RATE
from tests.support.seeds import fresh_seed


def fresh_image(width=50, height=30, seed=None):
    """One that no cache has seen. `seed` is as in `fresh_prompt`."""
    return Image.fromarray(np.random.default_rng(seed or fresh_seed()).integers(0, 256, (height, width, 3), np.uint8))


def fresh_sound(samples):
    """Its values are exact in 16 bits."""
    tone = np.sin(np.arange(samples) ** 1.2 / 30) * 9000 + np.random.default_rng(fresh_seed()).normal(0, 900, samples)
    return (tone.round() / 2**15).astype(np.float32)


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def wav(samples, rate=RATE):
    """[samples], or [samples, channels]"""
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((samples[0].size, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 2**15).round().astype("<i2").tobytes())
    return file.getvalue()


def npy(array):
    np.save(file := BytesIO(), array)
    return file.getvalue()


def to_base64(file):
    return b64encode(saved(file) if isinstance(file, Image.Image) else file).decode()


def data_url(file, kind="image/png"):
    return f"data:{kind};base64,{to_base64(file)}"


def movie(frames, fps, container="mp4", codec="mpeg4", rotation=0, milliseconds=()):
    """With `milliseconds`, at which the frames begin, `fps` is only what its header says."""
    import av

    with av.open(file := BytesIO(), "w", format=container) as writer:
        stream = writer.add_stream(codec, rate=fps)
        (stream.width, stream.height), stream.bit_rate = frames[0].size, 10**7
        if rotation:
            stream.set_display_rotation(rotation)
        frames = [*map(av.VideoFrame.from_image, frames)]
        for frame, start in zip(frames, milliseconds, strict=False):
            frame.pts, frame.time_base = start, Fraction(1, 1000)
            stream.codec_context.time_base = frame.time_base
        for frame in [*frames, None]:
            writer.mux(stream.encode(frame))
    return file.getvalue()


def recording(samples, rate, container, codec, layout="mono", **options):
    import av

    with av.open(file := BytesIO(), "w", format=container, options=options) as writer:
        stream = writer.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        writer.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def chat_body(*content, **fields):
    return {"messages": [{"role": "user", "content": [*content]}], "temperature": 0, "ignore_eos": True} | fields


def text(words):
    return {"type": "text", "text": words}


def part(name, url, **options):
    return {"type": name, name: {"url": url, **options}}
