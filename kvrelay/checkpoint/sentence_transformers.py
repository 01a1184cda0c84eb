"""Reads the settings of a sentence-transformers model: an embedder's pooling and prompt, or how a reranker scores."""

from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from kvrelay.checkpoint.field_types import PositiveFloat, PositiveInt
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
    activation_fn: str | None = None


class _TransformerFile(Struct):
    max_seq_length: PositiveInt | None = None
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None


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


def _unsupported_in_any_model(folder: Path, applied_arguments: frozenset[str] = frozenset()) -> dict[str, object]:
    """Settings under which our results would differ from the library's, each with whether the folder has it."""
    fields = _read_or_default(folder / _TRANSFORMER_FILE, dict[str, Any])
    arguments = [name for name in _ARGUMENTS if set(fields.get(name) or ()) - _INERT_ARGUMENTS - applied_arguments]
    foreign = [module.type for module in read_modules(folder) if not module.type.startswith("sentence_transformers.")]
    return {
        f"the module {', '.join(foreign)} in modules.json": foreign,
        f"`{'`, `'.join(arguments)}` in {_TRANSFORMER_FILE}": arguments,
        f"`do_lower_case` in {_TRANSFORMER_FILE}": fields.get("do_lower_case"),
    }


def _unsupported(folder: Path, model: _ModelFile, transformer: _TransformerFile, prompt: str) -> str | None:
    is_normalized = any(module.type.endswith(".Normalize") for module in read_modules(folder))
    skips_prompt = not (pooling_config(folder) or {}).get("include_prompt", True)
    causes = {
        **_unsupported_in_any_model(folder),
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


class CrossEncoderConfig(NamedTuple):
    """How a reranker reads a query and a document together, and turns its output into a score."""

    prompt: str  # the default prompt: a system message if there is a template, and otherwise the query's start
    max_tokens: int | None
    template_variables: dict[str, Any] | None  # None unless the pair goes through the chat template
    joins_texts: bool  # without a template, the two are one text, and not a pair for the tokenizer
    answer_ids: list[int]  # of a language model: the tokens for yes and no, whose logits' difference is the score
    has_sigmoid: bool
    unsupported: str | None


class _ConfigFile(Struct):
    """The fields of `config.json` that only scoring reads."""

    problem_type: Any = None
    use_sep_token: Any = True
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None


class _LogitScoreFile(Struct):
    true_token_id: int
    false_token_id: int | None = None


def read_cross_encoder_config(folder: Path, is_classifier: bool) -> CrossEncoderConfig | None:
    """None unless the model is a classifier, or a language model with the library's `LogitScore` module."""
    modules = {module.type.rpartition(".")[2]: module.path for module in read_modules(folder)}
    if not (is_classifier or "LogitScore" in modules):
        return None
    embedder, config = read_embedder_config(folder), _read_or_default(folder / "config.json", _ConfigFile)
    model = _read_or_default(folder / _MODEL_FILE, _ModelFile)
    transformer = _read_or_default(folder / _TRANSFORMER_FILE, _TransformerFile)
    variables = dict((transformer.processing_kwargs or {}).get("chat_template") or {})
    variables.pop("restore_suffix", None)  # the library's own option, which is no template's
    activation = (
        model.activation_fn
        or (config.sentence_transformers or {}).get("activation_fn")
        or config.sbert_ce_default_activation_function
        or ("Identity" if config.problem_type == "regression" else "Sigmoid")
    )
    answers: list[int | None] = []
    if not is_classifier:
        saved = read_json(folder / modules["LogitScore"] / "config.json", _LogitScoreFile)
        answers = [saved.true_token_id, saved.false_token_id]
    others = sorted(modules.keys() - {"Transformer", "LogitScore"})
    causes = {
        **_unsupported_in_any_model(folder, applied_arguments=frozenset(["chat_template"])),
        f"the module {', '.join(others)} in modules.json": others,
        f"the activation {activation}": str(activation).rpartition(".")[2] not in ("Identity", "Sigmoid"),
        "a `LogitScore` without `false_token_id`": None in answers,
        f"a chat template by name in {_TRANSFORMER_FILE}": variables.pop("chat_template", "default") != "default",
    }
    return CrossEncoderConfig(
        prompt=embedder.prompt,
        max_tokens=embedder.max_tokens,
        template_variables=variables if "message" in transformer.modality_config else None,
        joins_texts=not config.use_sep_token,
        answer_ids=[token for token in answers if token is not None],
        has_sigmoid=str(activation).endswith("Sigmoid"),
        unsupported=next((cause for cause, applies in causes.items() if applies), None),
    )


def _read_or_default(path: Path, kind: type[T]) -> T:
    return read_json(path, kind) if path.exists() else kind()
