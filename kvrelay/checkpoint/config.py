"""Reads `config.json` for the Llama family, and refuses by name whatever the model code would get wrong."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.checkpoint.files import read_json
from kvrelay.checkpoint.quantization import SavedFp8, read_fp8
from kvrelay.protocol.errors import StartupError

Size = Annotated[int, Meta(gt=0)]

# What `transformers` assumes for a family when its config is silent, where that differs from our field's default.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"sliding_window": 4096},
    "qwen3": {"sliding_window": 4096, "head_dim": 128},
}


class Rope(Struct, frozen=True):
    rope_theta: float = 10_000.0
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class ModelConfig(Struct, frozen=True):
    """Field names are those of `config.json`."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rope: Rope
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Size | None = None
    dtype: str = "bfloat16"
    fp8: SavedFp8 | None = None  # from `quantization_config`
    head: Literal["tokens", "classes", "none"] = "tokens"  # from `architectures`
    labels: tuple[str, ...] = ()  # of the classes

    @property
    def context_length(self) -> int:
        """Within one window, sliding attention is full attention, which is all that the kernels do."""
        return min(self.max_position_embeddings, self.sliding_window or self.max_position_embeddings)

    @property
    def qkv_size(self) -> int:
        return (self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        """In one layer's matrices."""
        attention = self.qkv_size + self.num_attention_heads * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def parameters(self) -> int:
        embeddings = (1 if self.tie_word_embeddings else 2) * self.vocab_size * self.hidden_size
        return embeddings + self.num_hidden_layers * self.layer_parameters

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    saved = read_json(path, dict[str, Any])
    family = str(saved.get("model_type"))
    if family not in _FAMILIES:
        raise StartupError(f"{path}: model_type {family!r} is not supported; use one of {', '.join(_FAMILIES)}")
    fields = {name: value for name, value in (_FAMILIES[family] | saved).items() if value is not None}
    if family != "mistral" and not fields.get("use_sliding_window"):
        fields.pop("sliding_window", None)
    try:
        return msgspec.convert(_implied(fields) | fields | _head(fields) | {"fp8": read_fp8(fields, path)}, ModelConfig)
    except KeyError as error:
        raise StartupError(f"{path} has no {error}") from error
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} is not supported: {error}") from error


def _implied(fields: dict[str, Any]) -> dict[str, Any]:
    """What a config may leave out, or spell as `transformers` 4 did."""
    rope = fields.get("rope_scaling") or fields.get("rope_parameters", {})
    old_rope = {"rope_theta": fields.get("rope_theta", 10_000.0), "rope_type": dict(rope).get("type", "default")}
    return {
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": fields["hidden_size"] // fields["num_attention_heads"],
        "dtype": fields.get("torch_dtype", "bfloat16"),
        "rope": old_rope | rope,
    }


def _head(fields: dict[str, Any]) -> dict[str, Any]:
    architecture = str(next(iter(fields.get("architectures", ())), ""))
    if not architecture.endswith("ForSequenceClassification"):
        return {"head": "none" if architecture.endswith("Model") else "tokens", "labels": ()}
    names = dict(fields.get("id2label", {}))
    count = len(names) or fields.get("num_labels", 2)
    return {"head": "classes", "labels": [names.get(str(index), f"LABEL_{index}") for index in range(count)]}


def read_eos_ids(folder: Path) -> frozenset[int]:
    """The ids that end a generation: those of `generation_config.json`, or else of `config.json`."""

    class Eos(Struct):
        eos_token_id: int | list[int] | None = None

    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.exists() and (ids := read_json(path, Eos).eos_token_id) is not None:
            return frozenset([ids] if isinstance(ids, int) else ids)
    return frozenset()
