"""`/v1/embeddings`, and the pooling that the native `/encode` and `/classify` share with it."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Protocol

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from kvrelay.checkpoint.sentence_transformers import EmbedderConfig, read_embedder_config, read_pooling
from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.protocol.messages import Priority
from kvrelay.protocol.sampling_params import OutputOptions
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput, SamplingOptions
from kvrelay.router.generation.output_processor import Choice, Generation
from kvrelay.router.http import bodies
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import StreamedJsonList, encode, openai_error
from kvrelay.router.http.shared_fields import (
    OTHER_ADAPTER_FIELDS,
    CacheSalt,
    HasModelFields,
    HasSaltFields,
    LoraPath,
    TruncateTo,
    cache_salts,
    max_model_len,
    resolve_adapters,
    resolve_model_name,
    tokenize_options,
)
from kvrelay.router.media.inputs import NO_MEDIA, MediaItem
from kvrelay.router.media.loader import collect_media
from kvrelay.router.tokenizer import Prompt, Side, TextPair, TokenIdsPrompt, TokenizeOptions

Dimensions = Annotated[int, Meta(ge=1)]
EmbeddingVector = NDArray[np.float32]

_MAX_BUFFERED_VALUES = 2**16  # A response with more values is written one vector at a time.

_POOLINGS = {
    "lasttoken": OutputOptions(states_from=-1, states="summed"),
    "mean": OutputOptions(states_from=0, states="summed"),
}
CLASSIFIER_OUTPUT = OutputOptions(states_from=-1, states="classified")
# Fields that change the output in vLLM, SGLang, TEI or a hosted API, with the values at which they do not.
_UNSUPPORTED: bodies.Unsupported = {
    **OTHER_ADAPTER_FIELDS,
    **dict.fromkeys(["input_embeds", "messages", "output_dimension"], ()),
    **dict.fromkeys(["embed_overrides", "embed_override_token_id", "positional_embed_overrides"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "multi_item_delimiter_indices"], ()),
    "padding": ("do_not_pad",),
    **dict.fromkeys(["prompt_name", "instruction", "input_type", "task", "chat_template"], ("",)),
    **dict.fromkeys(["chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"], ({},)),
    **dict.fromkeys(["add_special_tokens", "normalize", "normalized"], (True,)),
    **dict.fromkeys(["is_cross_encoder_request", "stream", "background", "late_chunking"], (False,)),
    **dict.fromkeys(["return_pooled_hidden_states", "return_prompt_token_ids"], (False,)),
    **dict.fromkeys(["add_generation_prompt", "continue_final_message"], (False,)),
    **dict.fromkeys(["truncation_side", "truncation_direction"], ("right", "Right")),
    **dict.fromkeys(["embed_dtype", "output_dtype", "embedding_type"], ("float32", "float")),
    "embedding_types": (["float"],),
    "endianness": ("native", "little"),
    "truncate": (False, "NONE"),
}
# In vLLM, the activation is what scales an embedding to length 1, and what turns logits into probabilities.
_ACTIVATIONS = "use_activation", "activation", "softmax"
UNSUPPORTED_FOR_EMBEDDINGS = {**_UNSUPPORTED, **dict.fromkeys(_ACTIVATIONS, (True,))}
UNSUPPORTED_FOR_LOGITS = {**_UNSUPPORTED, **dict.fromkeys(_ACTIVATIONS, (False,)), "raw_scores": (True,)}


class PoolingRequest(Struct, kw_only=True):
    """The fields that the embeddings, score and rerank APIs share."""

    model: str | None = None
    lora_path: LoraPath = ""
    priority: Priority = 0
    cache_salt: CacheSalt = ""
    extra_key: CacheSalt = ""
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: TruncateTo | None = None
    truncation_side: Side = "right"

    @classmethod
    def unsupported(cls) -> bodies.Unsupported:
        table = {**UNSUPPORTED_FOR_EMBEDDINGS, **NO_MEDIA}
        return {name: neutral for name, neutral in table.items() if name not in cls.__struct_fields__}


class EmbeddingRequest(PoolingRequest, kw_only=True):
    input: Any  # see `bodies.as_batch`
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None


class _EmbeddingFields(HasModelFields, HasSaltFields, Protocol):
    priority: Priority


class EmbeddingService:
    """Runs prompts for their pooled hidden states or a classifier's logits, in either dialect."""

    def __init__(self, processor: InputProcessor) -> None:
        self._processor, self._config = processor, processor.tokenizer.config
        self._pooling = read_pooling(processor.tokenizer.folder)
        self._embedder = read_embedder_config(processor.tokenizer.folder)

    def pooling_options(self, dimensions: int | None) -> OutputOptions:
        if self._pooling not in _POOLINGS:
            raise RequestError(f"this model pools by {self._pooling}; only lasttoken and mean are supported")
        if cause := self._embedder.unsupported:
            raise RequestError(f"this model's embeddings need {cause}, which is not supported")
        if dimensions and dimensions > self._config.hidden_size:
            raise RequestError(f"`dimensions` can be at most {self._config.hidden_size}, not {dimensions}")
        return _POOLINGS[self._pooling]

    async def prepare(
        self,
        prompts: Sequence[str | TokenIdsPrompt],
        wanted: OutputOptions,
        body: _EmbeddingFields,
        media: Sequence[list[MediaItem]] = (),
        tokenize: TokenizeOptions | None = None,
    ) -> Generation:
        """Prepares the prompts, with an embedding model's default prompt before each text."""
        embedder = EmbedderConfig() if wanted is CLASSIFIER_OUTPUT else self._embedder
        prompts = [embedder.prompt + each if isinstance(each, str) else each for each in prompts]
        return await self.prepare_whole(prompts, wanted, body, embedder.max_tokens, media, tokenize)

    async def prepare_whole(
        self,
        prompts: Sequence[Prompt | TextPair],
        wanted: OutputOptions,
        body: _EmbeddingFields,
        max_seq_length: int | None,
        media: Sequence[list[MediaItem]] = (),
        tokenize: TokenizeOptions | None = None,
    ) -> Generation:
        """Prepares the prompts as they are. If logprobs are wanted, they are those of the token that would follow."""
        new_tokens = int(wanted.logprobs)
        if tokenize and tokenize.truncate_to == -1 and max_seq_length:
            tokenize = replace(tokenize, truncate_to=min(max_seq_length, max_model_len(self._processor) - new_tokens))
        options, salted = SamplingOptions(seed=0), zip(prompts, cache_salts(body, len(prompts)), strict=True)
        inputs = [
            GenerationInput(each, options, new_tokens, outputs=wanted, salt=salt, tokenize_options=tokenize)
            for each, salt in salted
        ]
        for each_input, items in zip(inputs, media, strict=False):
            each_input.media = collect_media(items)
        resolve_adapters(self._processor, body, inputs)
        generation = await self._processor.prepare(inputs, body.priority)
        if max_seq_length and (longest := max(len(each.prompt) for each in generation.choices)) > max_seq_length:
            raise PromptTooLong("it exceeds the model's `max_seq_length`", tokens=longest, limit=max_seq_length)
        return generation

    async def recompute_if_weights_changed(self, generation: Generation) -> None:
        """Recomputes a batch that a weight update has split, as embeddings of two versions cannot be compared."""
        choices, tokenizer, dispatcher = generation.choices, self._processor.tokenizer, self._processor.dispatcher
        if len({choice.weights.digest for choice in choices if choice.weights}) < 2:
            return
        # A choice reads only text options from its input, and these choices have no text.
        blank = GenerationInput("", SamplingOptions(), 0)
        copies = [
            Choice(each.index, blank, each.prompt, each.sampling, each.sequence_options, tokenizer) for each in choices
        ]
        again = Generation(copies, generation.sequences[0].priority, dispatcher, generation.model)
        for routed in again.sequences:
            routed.weights = dispatcher.registry.weights
        await again.run_unobserved()
        for choice, copy in zip(choices, copies, strict=True):
            choice.aux_outputs, choice.weights = copy.aux_outputs, copy.weights

    def vector(self, choice: Choice, dimensions: int | None) -> EmbeddingVector:
        """Returns a classifier's logits, or the embedding. That is scaled to length 1, so a sum equals mean pooling."""
        assert choice.aux_outputs
        if choice.aux_outputs.options.states == "classified":
            rows: EmbeddingVector = choice.aux_outputs.hidden_states(len(self._config.labels))
            return rows[:1].ravel()  # further rows belong to padding
        dimensions = dimensions or self._embedder.dimensions
        pooled: EmbeddingVector = choice.aux_outputs.hidden_states(self._config.hidden_size).sum(0)[:dimensions]
        return pooled / np.float32(np.linalg.norm(pooled) or 1)

    def is_large(self, choices: list[Choice]) -> bool:
        return len(choices) * self._config.hidden_size > _MAX_BUFFERED_VALUES


def prompt_usage(choices: list[Choice]) -> Json:
    return dict.fromkeys(["prompt_tokens", "total_tokens"], sum(len(choice.prompt) for choice in choices))


def routes(processor: InputProcessor, admission: Admission, embeddings: EmbeddingService) -> list[Route]:
    unsupported = EmbeddingRequest.unsupported()

    async def embed(fields: Json, _request_id: str) -> PreparedRequest:
        body = bodies.parse(fields, EmbeddingRequest, unsupported)
        model = resolve_model_name(processor, body.model)
        prompts, _ = bodies.as_batch(body.input, "input")
        wanted = embeddings.pooling_options(body.dimensions)
        generation = await embeddings.prepare(prompts, wanted, body, tokenize=tokenize_options(body))
        respond = partial(response, model, generation.choices, body.dimensions, body.encoding_format)
        return PreparedRequest(
            generation, None, respond, finalize=partial(embeddings.recompute_if_weights_changed, generation)
        )

    def response(model: str, choices: list[Choice], dimensions: int | None, encoding: str) -> object:
        def entry(choice: Choice) -> Json:
            vector = embeddings.vector(choice, dimensions)
            encoded = b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
            return {"object": "embedding", "index": choice.index, "embedding": encoded}

        fields = {"object": "list", "model": model, "usage": prompt_usage(choices)}
        if embeddings.is_large(choices):
            return StreamedJsonList(encode(fields)[:-1] + b',"data":[', map(entry, choices), b"]}")
        return fields | {"data": [*map(entry, choices)]}

    doc = RouteDoc("Embed texts", [EmbeddingRequest], field_types={"input": bodies.PROMPT_TYPES})
    return [admission.route("POST", "/v1/embeddings", embed, doc, errors=openai_error)]
