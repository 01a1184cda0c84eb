"""A bad media item fails alone, with the name of its field, and leaves the router as it was."""

import json
import random
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
import torch

from tests.integration.media.harness import body_of, refusal, router_for
from tests.support.fuzz import damaged
from tests.support.media_files import (
    chat_body,
    fresh_image,
    fresh_sound,
    movie,
    npy,
    part,
    recording,
    saved,
    text,
    to_base64,
    wav,
)
from tests.support.models import random_model, save

CHAT = "/v1/chat/completions"
GOOD = to_base64(fresh_image(seed=2))
TILE = np.zeros((16, 64), np.float32)


def claiming(width, height):
    """A small PNG file whose header says that it is huge."""
    file, header = saved(fresh_image()), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def pickled():
    torch.save(torch.zeros(16, 64), file := BytesIO())
    return file.getvalue()


def features(array, **more):
    return {"feature": to_base64(npy(array)), **more}


BAD_IMAGES = {
    "empty": ("", "is not an image"),
    "no base64": ("é?", "neither base64 nor a URL"),
    "no image": (to_base64(b"some text"), "is not an image"),
    "PostScript": (to_base64(saved(fresh_image(), "EPS")), "is not an image"),
    "cut short": (to_base64(saved(fresh_image(), "JPEG")[:-400]), "is damaged"),
    "large": (to_base64(claiming(9000, 9000)), "over 67108864 pixels"),
    "huge": (to_base64(claiming(2**31 - 1, 2**31 - 1)), "over 67108864 pixels"),
    "percent-encoded": ("data:image/png,%89PNG", "without `;base64`"),
    "number": (5, "Expected `object`"),
    "nothing": ({}, "exactly one of `url` and `feature`"),
    "frames": ({"frames": [GOOD]}, "exactly one of"),
    "unknown option": ({"url": GOOD, "max_dynamic_patch": 1}, "max_dynamic_patch"),
    "idle option": ({"url": GOOD, "fps": 2}, "no use for `fps`"),
    "torch.save": ({"feature": to_base64(pickled())}, "pickles"),
    "objects": (features(np.array([[None]])), "pickles"),
    "cut features": ({"feature": to_base64(npy(TILE)[:-4])}, "whole .npy"),
    "narrow": (features(TILE[:, 1:]), "rows of 64 floats"),
    "integers": (features(TILE.astype(int)), "rows of 64 floats"),
    "NaN": (features(TILE + np.nan), "not within"),
    "part of a tile": (features(TILE[1:]), "16 rows for each tile"),
    "wrong grid": (features(TILE, grid=[1, 2]), "make 3"),
    "no grid": (features(np.stack([TILE] * 3)), "need their `grid`"),
}


@pytest.mark.parametrize("name", BAD_IMAGES)
def test_a_bad_image_is_refused_by_its_field(router, name):
    item, words = BAD_IMAGES[name]
    message = refusal(router, body_of("<image> <image>", image_data=[GOOD, item]))
    assert words in message and ("`image_data[1]`" in message or name == "no grid") and len(message) < 400


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text": "no mark"}, "`image_data`, the prompt needs exactly 1 of <image>"),
        ({"text": "<image><image>"}, "needs exactly 1 of <image>"),
        ({"text": "<image> " * 112}, "in runs"),
        ({"text": None, "input_ids": [584, 2**70]}, "outside the vocabulary"),
        ({"text": ["<image>"] * 2, "image_data": [GOOD]}, "`image_data` has 1 entries for 2 prompts"),
        ({"image_data": [GOOD] * 65}, "`image_data` has 65 items"),
        ({"text": ["<image>"] * 257}, "beyond the limit of 256"),
        ({"text": "<image>" * 19, "image_data": [GOOD] * 19}, "`image_data` take 2128 tokens"),
        ({"video_data": [[GOOD]]}, "1 of <image> and 1 of <video>"),
        ({"video_data": [[GOOD] * 65]}, "`video_data[0]`"),
        ({"video_data": "data:video/jpeg;base64," + ",".join([GOOD] * 65)}, "`video_data` has over 64 frames"),
        ({"text": None, "input_ids": [584, 584], "video_data": [[GOOD]]}, "need a prompt of text"),
        ({"audio_data": GOOD}, "`audio_data` is not for this model, which takes only text and image and video"),
        ({"modalities": ["video"]}, "`modalities` cannot make a video"),
        ({"text": None, "input_embeds": [[0] * 64]}, "`image_data` cannot go with"),
    ],
)
def test_media_that_do_not_fit_their_request_are_refused(router, fields, words):
    assert words in refusal(router, body_of("<image>", image_data=GOOD) | fields)


def test_media_tags_that_are_typed_beside_media_stay_text(router):
    tokenizer, image, video = (
        router.processor.tokenizer,
        part("image_url", GOOD),
        {"type": "video_url", "video_url": {"frames": [GOOD]}},
    )
    placeholder, typed = tokenizer.config.media_encoder.placeholder, "<image><video><end_of_utterance>\ufdd0image\ufdd0"
    for media in ([], [image], [image, video]):
        plain, ids = (router.post("/tokenize", chat_body(text(each), *media))["tokens"] for each in ("<<", typed))
        assert ids.count(placeholder) == plain.count(placeholder)
        assert sum(token not in tokenizer.ordinary_ids for token in ids) == sum(
            token not in tokenizer.ordinary_ids for token in plain
        )
        assert tokenizer.decode(ids) == tokenizer.decode(plain).replace("<<", typed, 1)
        router.post(CHAT, chat_body(text(typed), *media, max_tokens=1))
        assert router.node.submits[-1].prompt == ids


def test_a_chats_parts_are_named_in_its_refusals(router):
    good = part("image_url", GOOD)
    assert "`messages[0].content[1].image_url`" in refusal(router, chat_body(good, part("image_url", "?")), CHAT)
    assert "[64].image_url` is beyond the limit of 64" in refusal(router, chat_body(*[good] * 99), CHAT)
    assert "lacks its `video_url`" in refusal(router, chat_body({"type": "video_url"}), CHAT)
    assert "of the user" in refusal(router, {"messages": [{"role": "system", "content": [good]}]}, CHAT)
    assert "`image_data` is not supported" in refusal(router, chat_body(text("a"), image_data=GOOD), CHAT)
    assert "`image_data` is not supported" in refusal(router, {"prompt": "a", "image_data": GOOD}, "/v1/completions")
    assert "`image_data` is not supported" in refusal(router, {"prompt": "a", "image_data": GOOD}, "/tokenize")
    assert "type `text` has no use for `image_url`" in refusal(router, chat_body(good | text("a")), CHAT)
    assert "type `image_url` has no use for `text`" in refusal(router, chat_body(text("a") | good), CHAT)
    assert "images" in refusal(router, {"messages": [{"role": "user", "content": "a", "images": [GOOD]}]}, CHAT)
    router.post(CHAT, chat_body(good | {"text": "", "audio_url": None}, max_tokens=1))
    router.post(CHAT, chat_body(good, text("what is a <video> tag?"), max_tokens=1))


def test_a_text_model_refuses_media(tmp_path):
    with router_for(save(random_model(), tmp_path)) as router:
        assert (
            refusal(router, body_of("a", image_data=GOOD))
            == "`image_data` is not for this model, which takes only text"
        )
        for path in (CHAT, "/tokenize"):
            assert "image_url` is not for this model" in refusal(router, chat_body(part("image_url", GOOD)), path)
        router.post("/generate", body_of("a", image_data=[], video_data=None))
        assert not any(process.child for process in router.processor.media.workers.processes)


def test_no_file_is_read_from_the_routers_disk(router, tmp_path):
    pytest.importorskip("av")
    (image := tmp_path / "a.png").write_bytes(saved(fresh_image()))
    (video := tmp_path / "a.mp4").write_bytes(movie([fresh_image()], 1))
    for source in (str(image), image.as_uri()):
        assert "local paths are never read" in refusal(router, body_of("<image>", image_data=source))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{video.as_uri()}\n#EXT-X-ENDLIST\n"
    for listing in (playlist, f"ffconcat version 1.0\nfile {video}\n"):
        assert "in one of the formats" in refusal(router, body_of("<video>", video_data=to_base64(listing.encode())))
    assert "no video track" in refusal(
        router, body_of("<video>", video_data=to_base64(recording(fresh_sound(4000), 16_000, "mp4", "aac")))
    )


def test_damaged_files_and_bodies_get_an_answer_or_a_400(router, audio_router):
    draw, image = random.Random(0), fresh_image()
    files = [(router, "<image>", "image_data", saved(image, kind)) for kind in ("PNG", "JPEG", "GIF", "WEBP", "TIFF")]
    files += [
        (router, "<video>", "video_data", movie([image] * 3, 1)),
        (audio_router, "<|AUDIO|>", "audio_data", wav(fresh_sound(999))),
    ]
    statuses = set()
    for target, prompt, name, file in files * 12:
        broken = bytearray(file)
        for _ in range(3):
            broken[draw.choice([1, -1]) * draw.randrange(draw.choice([60, 800]))] = draw.randrange(256)
        statuses.add(target.call("/generate", body_of(prompt, **{name: to_base64(bytes(broken))}))[0])
    body = {
        "text": ["<image>", "<video>"],
        "image_data": [{"url": GOOD}, None],
        "video_data": [[], {"frames": [GOOD], "fps": 2}],
    }
    for _ in range(150):
        statuses.add(router.call("/generate", json.dumps(damaged(body, draw), default=str).encode())[0])
    assert statuses == {200, 400}
