"""Reads a `config.json` into a `ModelConfig`, and refuses by name any field that the model code would get wrong.

Each module here has the `READERS` of some families, by `model_type`. Any other runs on the `transformers` backend.
"""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import msgspec

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.field_types import PositiveInt
from kvrelay.checkpoint.files import PLAIN_WEIGHTS, read_json
from kvrelay.checkpoint.hf_config import ConfigFields, ConfigReader, read_transformers_config, require_plain_decoder
from kvrelay.checkpoint.lora import ADAPTER_CONFIG_FILE as ADAPTER_CONFIG
from kvrelay.checkpoint.quantization import MODELOPT_FILE, from_modelopt_file
from kvrelay.checkpoint.sharded_save import MANIFEST
from kvrelay.protocol.errors import CheckpointError


class _Counts(msgspec.Struct):
    """Checked first: readers compute with these, and a bad one would fail there without being named."""

    hidden_size: PositiveInt | None = None
    num_hidden_layers: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    max_position_embeddings: int | None = None
    sliding_window: int | None = None
    text_config: "_Counts | None" = None


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    saved = read_json(path, ConfigFields)
    if (folder / ADAPTER_CONFIG).exists() and not (folder / MANIFEST).exists():
        raise CheckpointError(
            f"{folder} has an {ADAPTER_CONFIG}, and `transformers` would apply that adapter to the model; move the "
            "adapter to a folder of its own and give it with --lora, or delete it if it has been merged"
        )
    with reading_config(path):
        if _follows_modelopt_file(folder, saved.get("quantization_config")):
            saved["quantization_config"] = from_modelopt_file(read_json(folder / MODELOPT_FILE, ConfigFields))
        return read_fields(saved)


@contextmanager
def reading_config(path: Path) -> Iterator[None]:
    """Turns a reader's complaint into an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"{path} has no {error}") from error
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{path} is not supported: {error}") from error


def _follows_modelopt_file(folder: Path, declared: object) -> bool:
    """ModelOpt writes a file of its own, and in `config.json` the same, a part of it, or nothing."""
    if not (folder / MODELOPT_FILE).exists():
        return False
    if not declared:
        return not (folder / MANIFEST).exists()  # a sharded save's manifest says how it is quantized
    return isinstance(declared, dict) and str(declared.get("quant_method", "modelopt")).startswith("modelopt")


def read_fields(saved: ConfigFields) -> ModelConfig:
    if "configuration_files" in saved:
        raise ValueError("`configuration_files` points to other configs, and only config.json is read")
    if saved.get("transformers_weights") not in (None, *PLAIN_WEIGHTS):
        raise ValueError(f"`transformers_weights` must be {' or '.join(PLAIN_WEIGHTS)}")
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    readers: dict[str, ConfigReader] = {name: reader for module in modules for name, reader in module.READERS.items()}
    if not (reader := readers.get(str(saved.get("model_type")))):
        return read_transformers_config(saved)
    msgspec.convert(saved, _Counts)
    require_plain_decoder(saved)
    return reader(saved)
