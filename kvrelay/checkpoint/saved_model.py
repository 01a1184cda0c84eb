"""Finds a checkpoint, identifies it by digests, and validates a node's settings against it before anything loads."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvrelay import host
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.draft_heads import DFlashConfig, DraftHeadConfig, is_draft_head, read_draft_head, read_mtp
from kvrelay.checkpoint.families import read_config, reading_config
from kvrelay.checkpoint.files import (
    PLAIN_WEIGHTS,
    find_model,
    hash_files,
    layer_bytes,
    read_json,
    strip_model_prefix,
    tensor_bytes,
    tensor_headers,
    tokenizer_digest,
    weight_files,
)
from kvrelay.checkpoint.hf_config import ConfigFields, TransformersBackendConfig
from kvrelay.checkpoint.lora import check_lora_flags
from kvrelay.checkpoint.sharded_save import MANIFEST, SaveLocation, find_sharded_save, read_manifest
from kvrelay.checkpoint.wrappers import is_tower_weight
from kvrelay.protocol.directory import ModelId
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.settings import NodeSettings, flag_name

log = logging.getLogger(__name__)

DUMMY_DIGEST = "dummy"  # the digest of random weights
CACHE_TIER_SETTINGS = "host_cache_tokens", "host_cache_ratio", "disk_cache", "mooncake_store"  # each turns a tier on
_SPEC_DECODE_SETTINGS = "draft_model", "draft_mtp", "draft_lookup"
_MTP_VOCAB_COPIES = "embed_tokens.weight", "shared_head.head.weight"  # for which the layer uses the target's
_NOT_GIVEN = None, "", False, "auto", "none"


class Checkpoint(NamedTuple):
    """A model that has been found and is ready to be loaded."""

    folder: Path
    config: ModelConfig
    files: list[Path]  # the weight files, or the manifest of a sharded save; empty for random weights

    @property
    def is_sharded(self) -> bool:
        return self.files == [self.folder / MANIFEST]

    def digest(self) -> str:
        """The digest of the weights alone. Files are hashed only once, unless they change."""
        if self.is_sharded:
            return read_manifest(SaveLocation(str(self.folder))).digest
        if not self.files:
            return DUMMY_DIGEST
        with self._reading():
            digest = _digest(tuple((file, _stamp(file)) for file in self.files))
        # Only the config tells GPTQ's two layouts apart, in which the same bytes are other zero points.
        method = self.config.quantization.method if self.config.quantization else None
        return hash_files([], f"{digest} {method}".encode()) if method == "gptq_v2" else digest

    def stamps(self) -> list[tuple[int, ...]]:
        """Two processes on one host get the same stamps only for the very same files."""
        with self._reading():
            return [_stamp(file) for file in self.files]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot read the weights in {self.folder}: {error}") from error


def _stamp(file: Path) -> tuple[int, ...]:
    """Size and modification time are not enough: a model's checkpoints have one size, and a copy can set the time."""
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(64)
def _digest(stamped: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    return hash_files(file for file, _ in stamped)


def find_checkpoint(model: str, *, weights: bool = True) -> Checkpoint:
    """Finds a folder, a hub name or the URL of a sharded save. Without `weights`, the weights will be random."""
    folder = find_model(model, weights=weights)
    config = read_config(folder)
    if not (folder / MANIFEST).exists():
        files = weight_files(folder) if weights else []
        if config.quantization and files:
            config = _with_stored_bytes(config, layer_bytes(files, config.saved_layers))
        names = (name for name, *_ in tensor_headers(files))
        return Checkpoint(folder, _with_saved_tower(config, names) if files else config, files)
    if any((folder / name).exists() for name in PLAIN_WEIGHTS):
        raise CheckpointError(f"{folder} has both plain weights and {MANIFEST}; remove what is not meant")
    save = find_sharded_save(folder) if weights else None
    manifest = save.manifest if save else read_manifest(SaveLocation(str(folder)))
    config = _with_saved_tower(config, save.indexes[0].shapes) if save else config
    # config.json is the original checkpoint's, so the manifest decides on quantization.
    config = msgspec.structs.replace(config, quantization=manifest.held_as)
    return Checkpoint(folder, config, [folder / MANIFEST] if weights else [])


def _with_stored_bytes(config: ModelConfig, total: int) -> ModelConfig:
    """Notes the size of a quantized model's layers in its files, where some may have been left in 16 bits."""
    assert config.quantization is not None
    quantization = msgspec.structs.replace(config.quantization, stored_bytes=total / config.layer_parameters)
    return msgspec.structs.replace(config, quantization=quantization)


def _with_saved_tower(config: ModelConfig, names: Iterable[str]) -> ModelConfig:
    """A wrapper whose weights are only those of its text model is served without images."""
    if not config.image_encoder or any(map(is_tower_weight, names)):
        return config
    log.warning("the weights have no vision tower, so requests with images will be refused")
    return msgspec.structs.replace(config, media_encoder=None)


def identify_model(folder: Path) -> ModelId:
    """Identifies the model in a folder, so that a router can tell its own nodes from those of another model."""
    config = read_config(folder)
    return ModelId(
        model_type=config.model_type,
        computation=hash_files([], msgspec.json.encode(config.computation())),
        config_file=hash_files([folder / "config.json"]),
    )


def find_and_validate(settings: NodeSettings) -> tuple[Checkpoint, Checkpoint | None]:
    """Finds the model and any draft model, and refuses the settings that do not work with them."""
    weights = settings.load_format != "dummy"
    checkpoint = limit_context(find_checkpoint(settings.model, weights=weights), settings.max_model_len)
    if settings.language_model_only and checkpoint.config.image_encoder:
        checkpoint = checkpoint._replace(config=msgspec.structs.replace(checkpoint.config, media_encoder=None))
    given = [flag_name(name) for name in _SPEC_DECODE_SETTINGS if getattr(settings, name) not in _NOT_GIVEN]
    if len(given) > 1:
        raise StartupError(f"give {given[0]} or {given[1]}, not both")
    draft = _find_mtp(checkpoint) if settings.draft_mtp == "on" else None
    if settings.draft_mtp == "auto" and not given:
        draft = _default_mtp(settings, checkpoint)
    if settings.draft_model:
        draft = limit_context(_find_draft(settings.draft_model, checkpoint.config, weights), settings.max_model_len)
    _check_settings(settings, checkpoint, draft)
    check_lora_flags(settings)
    return checkpoint, draft


def _find_draft(model: str, target: ModelConfig, weights: bool) -> Checkpoint:
    """Finds a draft model, or a draft head for this target."""
    path = find_model(model, weights=False) / "config.json"
    with reading_config(path):
        if not is_draft_head(saved := read_json(path, ConfigFields)):
            return find_checkpoint(model, weights=weights)
        folder = find_model(model, weights=weights)
        files = weight_files(folder) if weights else []
        return Checkpoint(folder, read_draft_head(saved, target, _tensor_names(files)), files)


def _find_mtp(target: Checkpoint) -> Checkpoint:
    """The target's MTP layer, with only the files that have its tensors."""
    if target.is_sharded:
        raise StartupError("--draft-mtp needs the original checkpoint, as a sharded save has no MTP layer")
    try:
        config = read_mtp(target.config)
    except ValueError as error:
        raise StartupError(f"--draft-mtp: {error}") from error
    prefix = strip_model_prefix(f"{config.prefix}.")
    files = [file for file in target.files if any(name.startswith(prefix) for name in _tensor_names([file]))]
    if target.files and not any(
        name.startswith(strip_model_prefix(config.projection)) for name in _tensor_names(files)
    ):
        raise StartupError(
            f"--draft-mtp needs an MTP layer, and {target.folder} has no weights named {config.projection}"
        )
    if config.quantization and files:
        total = tensor_bytes(files, lambda name: name.startswith(prefix) and not name.endswith(_MTP_VOCAB_COPIES))
        return Checkpoint(target.folder, _with_stored_bytes(config, total), files)
    return Checkpoint(target.folder, config, files)


def _default_mtp(settings: NodeSettings, target: Checkpoint) -> Checkpoint | None:
    """The MTP layer where it can pay: on a GPU, and with real weights. Nodes that are to pair must all decide alike.

    DeepSeek-V3 keeps the fingerprint that it had before there was MTP, by which its stored pages are found.
    """
    is_on_gpu = host.has_gpu_device_file() if settings.device == "auto" else settings.device != "cpu"
    if not (is_on_gpu and target.files) or target.config.model_type == "deepseek_v3":
        return None
    try:
        _check_draft(settings, target, draft := _find_mtp(target))
    except StartupError:
        return None
    return draft


def _tensor_names(files: list[Path]) -> set[str]:
    return {strip_model_prefix(name) for name, *_ in tensor_headers(files)}


def limit_context(checkpoint: Checkpoint, length: int | None) -> Checkpoint:
    """The model for sequences of up to `length` tokens. If those fit in its window, no layer needs to slide."""
    if not (length and (window := checkpoint.config.sliding_window) and length <= window):
        return checkpoint
    kinds = tuple("full" if kind == "window" else kind for kind in checkpoint.config.layer_kinds)
    config = msgspec.structs.replace(
        checkpoint.config,
        layer_kinds=kinds if "recurrent" in kinds else (),
        sliding_window=None,
        max_position_embeddings=window,
    )
    return checkpoint._replace(config=config)


def _check_settings(settings: NodeSettings, checkpoint: Checkpoint, draft: Checkpoint | None) -> None:
    config, unsupported = checkpoint.config, dict[str, str]()
    if not (config.has_state_pool or (draft and draft.config.has_state_pool)):
        unsupported["tail_pages"] = "it has neither windows that can slide nor recurrent layers"
    if config.media_encoder and not config.image_encoder:
        unsupported["language_model_only"] = "its encoder is always loaded"
    if config.head != "tokens":
        unsupported |= dict.fromkeys(_SPEC_DECODE_SETTINGS, "it does not generate")
    _refuse(settings, config.model_type, unsupported | config.unsupported_settings)
    if draft:
        _check_draft(settings, checkpoint, draft)
    if settings.draft_acceptance is not None:
        _check_imposed_acceptance(settings, settings.draft_acceptance, has_draft=draft is not None)


def _check_imposed_acceptance(settings: NodeSettings, tokens: float, has_draft: bool) -> None:
    if settings.load_format != "dummy":
        raise StartupError("--draft-acceptance changes answers, so it works only with --load-format dummy")
    if not has_draft:
        raise StartupError("--draft-acceptance needs a draft model or a draft head")
    if tokens > 1 + settings.draft_tokens:
        raise StartupError(f"--draft-acceptance can be at most 1 more than --draft-tokens, {settings.draft_tokens}")


def _check_draft(settings: NodeSettings, target: Checkpoint, draft: Checkpoint) -> None:
    if draft.config.head != "tokens":
        raise StartupError("--draft-model must generate")
    if isinstance(draft.config, DFlashConfig) and settings.draft_tokens > draft.config.most_tokens:
        raise StartupError(f"this head's block has {draft.config.most_tokens} draft tokens; lower --draft-tokens")
    is_head = isinstance(draft.config, DraftHeadConfig)
    if not is_head and tokenizer_digest(draft.folder) != tokenizer_digest(target.folder):
        raise StartupError("--draft-model must have the same tokenizer as --model")
    # Our own families extend RoPE beyond their context length. Others may look a position up in a table.
    context, length = draft.config.max_position_embeddings, settings.max_model_len
    if isinstance(draft.config, TransformersBackendConfig) and context < (
        length or target.config.max_position_embeddings
    ):
        raise StartupError(f"--draft-model has a context of only {context} tokens; give --max-model-len {context}")
    shared = "dtype", "quantization", "kv_dtype"
    _refuse(
        settings,
        f"the draft, {draft.config.model_type}",
        {n: why for n, why in draft.config.unsupported_settings.items() if n in shared},
    )


def _refuse(settings: NodeSettings, model: str, unsupported: dict[str, str]) -> None:
    for field in fields(settings):
        if field.name in unsupported and getattr(settings, field.name) not in (field.default, "none"):
            raise StartupError(f"{flag_name(field.name)} does not work with {model}: {unsupported[field.name]}")
