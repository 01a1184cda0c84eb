"""The text model inside a multimodal wrapper: its config, and the names of the tensors that are not its own.

The prefixes of the text model's tensors, such as `language_model.`, are dropped by `files.strip_model_prefix`.
"""

import re
from collections.abc import Mapping

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.files import strip_model_prefix
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, require_plain_decoder, with_defaults

# A pattern for the media encoders and their projectors, of which a model skips those that it does not load.
TOWER_WEIGHTS = r"(visual|vision_embedder|(vision|audio)_tower|(mm|multi_modal)_projector|embed_(vision|audio))\..*"

_HEAD_FIELDS = "architectures", "id2label", "num_labels"  # only the wrapper's count
_SHARED_FIELDS = "quantization_config", "tie_word_embeddings", "dtype", "torch_dtype"  # the wrapper's win, if set


def is_tower_weight(name: str) -> bool:
    return bool(re.fullmatch(TOWER_WEIGHTS, strip_model_prefix(name)))


def text_fields(saved: ConfigFields) -> ConfigFields:
    """A wrapper's `text_config`, with the fields that the wrapper decides for the whole model."""
    if not saved.get("text_config"):
        raise ValueError("`text_config` is missing")
    text = {name: value for name, value in dict(saved["text_config"]).items() if name not in _HEAD_FIELDS}
    return text | with_defaults({name: saved.get(name) for name in (*_HEAD_FIELDS, *_SHARED_FIELDS)})


def text_model_reader(readers: Mapping[str, ConfigReader]) -> ConfigReader:
    """The reader of a wrapper whose text model is of one of these families, by default the first.

    The config has the text model's `model_type`.
    """

    def read(saved: ConfigFields) -> ModelConfig:
        text = text_fields(saved)
        if (family := text.get("model_type") or next(iter(readers))) not in readers:
            raise ValueError(f"the `model_type` in `text_config` must be {' or '.join(readers)}, not {family!r}")
        require_plain_decoder(text := text | {"model_type": family})
        return readers[family](text)

    return read
