"""Reads the settings of a sentence-transformers embedding model: its pooling, default prompt and output size."""

from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from kvrelay.checkpoint.config import PositiveFloat, PositiveInt
from kvrelay.checkpoint.files import read_json
from kvrelay.protocol.errors import CheckpointError

T = TypeVar("T")

_OLD_PREFIX = "pooling_mode_"  # of one flag for each mode
_MODEL_FILE, _TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
# These hold arguments for the model, its config and its tokenizer, each under its old and its new name.
_ARGUMENTS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "processing_kwargs"),
)
_INERT_ARGUMENTS = {"trust_remote_code", "padding_side", "attn_implementation", "dtype", "torch_dtype", "use_cache"}


class _Module(Struct):
    type: str
    path: str = ""


def read_modules(folder: Path) -> list[_Module]:
    listing = folder / "modules.json"
    return read_json(listing, list[_Module]) if listing.exists() else []


def pooling_config(folder: Path) -> dict[str, Any] | None:
    listed = [module.path for module in read_modules(folder) if module.type.rpartition(".")[2] == "Pooling"]
    path = folder / (listed or ["1_Pooling"])[-1] / "config.json"
    return read_json(path, dict[str, Any]) if listed or path.exists() else None


def read_pooling(folder: Path) -> str:
    """`lasttoken`, `mean`, or the names of whatever else the folder asks for."""
    kinds = {module.type.rpartition(".")[2] for module in read_modules(folder)}
    if others := kinds - {"Transformer", "Pooling", "Normalize"}:
        return " and ".join(sorted(others))
    if (saved := pooling_config(folder)) is None:
        return "lasttoken"
    flagged = [
        name.removeprefix(_OLD_PREFIX) for name, is_on in saved.items() if name.startswith(_OLD_PREFIX) and is_on
    ]
    modes = saved.get("pooling_mode") or flagged or "mean"
    return (" and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)).replace("mean_tokens", "mean")


class EmbedderConfig(NamedTuple):
    """What a sentence-transformers folder says about its embeddings, apart from the pooling."""

    prompt: str = ""  # the default prompt, which goes before every text
    dimensions: int | None = None  # what an embedding is truncated to if the request does not say
    max_tokens: int | None = None  # sentence-transformers would drop any further tokens
    unsupported: str | None = None  # a setting under which our embeddings would differ from the library's


class _ModelFile(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    similarity_fn_name: str | None = None


class _TransformerFile(Struct):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] = {}


class _TokenizerFile(Struct):
    model_max_length: PositiveFloat | None = None


def read_embedder_config(folder: Path) -> EmbedderConfig:
    """Without `modules.json`, sentence-transformers reads none of these files either."""
    if not read_modules(folder):
        return EmbedderConfig()
    model = _read_or_default(folder / _MODEL_FILE, _ModelFile)
    transformer = _read_or_default(folder / _TRANSFORMER_FILE, _TransformerFile)
    if (name := model.default_prompt_name) is not None and name not in {*model.prompts, "query", "document"}:
        raise CheckpointError(
            f"`default_prompt_name` in {folder / _MODEL_FILE} is {name!r}, which is not among `prompts`"
        )
    prompt = model.prompts.get(name or "") or ""
    longest = (
        transformer.max_seq_length
        or _read_or_default(folder / "tokenizer_config.json", _TokenizerFile).model_max_length
    )
    unsupported = _unsupported(folder, model, transformer, prompt)
    return EmbedderConfig(prompt, model.truncate_dim, int(longest) if longest else None, unsupported)


def _unsupported(folder: Path, model: _ModelFile, transformer: _TransformerFile, prompt: str) -> str | None:
    modules, fields = read_modules(folder), _read_or_default(folder / _TRANSFORMER_FILE, dict[str, Any])
    arguments = [name for name in _ARGUMENTS if set(fields.get(name) or ()) - _INERT_ARGUMENTS]
    foreign = [module.type for module in modules if not module.type.startswith("sentence_transformers.")]
    is_normalized = any(module.type.endswith(".Normalize") for module in modules)
    skips_prompt = not (pooling_config(folder) or {}).get("include_prompt", True)
    causes = {
        f"the module {', '.join(foreign)} in modules.json": foreign,
        f"`{'`, `'.join(arguments)}` in {_TRANSFORMER_FILE}": arguments,
        f"`do_lower_case` in {_TRANSFORMER_FILE}": transformer.do_lower_case,
        f"`transformer_task` in {_TRANSFORMER_FILE}": transformer.transformer_task != "feature-extraction",
        f"a chat template by `modality_config` in {_TRANSFORMER_FILE}": "message" in transformer.modality_config,
        "a default prompt that `include_prompt` leaves out of the mean": (
            prompt and skips_prompt and read_pooling(folder) == "mean"
        ),
        # Our embeddings have length 1, which changes no cosine, but does change the other similarities.
        f"`similarity_fn_name` {model.similarity_fn_name} without a Normalize module": (
            model.similarity_fn_name not in (None, "cosine") and not is_normalized
        ),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def _read_or_default(path: Path, kind: type[T]) -> T:
    return read_json(path, kind) if path.exists() else kind()
