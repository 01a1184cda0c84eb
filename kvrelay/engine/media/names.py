"""Finds a text model's tensors, and its encoder's, in a checkpoint that has both."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from kvrelay.checkpoint.encoders import MediaEncoder, SoundEncoder, TileEncoder
from kvrelay.engine.weights import Part, Weights
from kvrelay.protocol.errors import StartupError

# How our names begin, and how a checkpoint's may instead. `transformers` has changed its mind about Qwen2-Audio's.
_TEXT = ("model.embed_tokens.", "model.layers.", "model.norm.")
_SPELLINGS: dict[type, dict[tuple[str, ...], tuple[str, ...]]] = {
    TileEncoder: {_TEXT: ("model.text_model.{rest}",)},
    SoundEncoder: {
        _TEXT: ("language_model.{name}", "language_model.model.{name}", "model.language_model.{rest}"),
        ("lm_head.",): ("language_model.{name}", "{name}"),
        ("audio_tower.", "multi_modal_projector."): ("{name}", "model.{name}"),
    },
}


def renamed(weights: Weights, encoder: MediaEncoder | None) -> Weights:
    if encoder is None:
        return weights

    def read(name: str, shape: tuple[int, ...], part: Part) -> tuple[Tensor, Tensor | None]:
        forms = next((forms for starts, forms in _SPELLINGS[type(encoder)].items() if name.startswith(starts)), ())
        usual, *others = [form.format(name=name, rest=name.removeprefix("model.")) for form in forms] or [name]
        try:
            return weights.source(usual, shape, part)
        except StartupError:
            for other in others:
                with suppress(StartupError):
                    return weights.source(other, shape, part)
            raise

    return replace(weights, source=read)
