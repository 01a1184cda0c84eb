"""`/encode` and `/classify`: embeddings, or a classifier's logits."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Priority
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.http import bodies
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import StreamedJsonList, native_error
from kvrelay.router.http.shared_fields import CacheSalt, LoraPath, Rid
from kvrelay.router.media.inputs import MODALITIES, MediaFields, media_field_types
from kvrelay.router.openai.embeddings import (
    CLASSIFIER_OUTPUT,
    UNSUPPORTED_FOR_EMBEDDINGS,
    UNSUPPORTED_FOR_LOGITS,
    Dimensions,
    EmbeddingService,
)
from kvrelay.router.tokenizer import TokenIdsPrompt


class EncodeRequest(MediaFields):
    text: str | Annotated[list[str], Meta(min_length=1)] | None = None
    input_ids: Any = None  # see `bodies.as_id_batch`
    model: str | None = None
    lora_path: LoraPath = ""
    rid: Rid | list[Rid] | None = None
    encoding_format: Literal["float"] = "float"
    dimensions: Dimensions | None = None
    priority: Priority = 0
    cache_salt: CacheSalt = ""
    extra_key: CacheSalt = ""

    def prompts(self) -> tuple[Sequence[str | TokenIdsPrompt], bool]:
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("exactly one of `text` and `input_ids` is needed")
        if self.text is not None:
            return bodies.as_batch(self.text, "text")
        return bodies.as_id_batch(self.input_ids, "input_ids")


def routes(processor: InputProcessor, admission: Admission, embeddings: EmbeddingService) -> list[Route]:
    is_classifier = bool(processor.tokenizer.config.labels)

    async def encode_prompts(fields: Json, request_id: str) -> PreparedRequest:
        """As in SGLang, a model with a classification head returns its logits."""
        unsupported = UNSUPPORTED_FOR_LOGITS if is_classifier else UNSUPPORTED_FOR_EMBEDDINGS
        body = bodies.parse(fields, EncodeRequest, unsupported)
        prompts, is_batch = body.prompts()
        rids, dimensions = body.rid or request_id, body.dimensions
        if isinstance(rids, str):
            rids = [f"{rids}_{index}" for index in range(len(prompts))] if is_batch else [rids]
        rids = bodies.per_prompt(rids, len(prompts), "rid")
        if dimensions and is_classifier:
            raise RequestError("`dimensions` cannot shorten a classifier's logits")
        wanted = CLASSIFIER_OUTPUT if is_classifier else embeddings.pooling_options(dimensions)
        generation = await embeddings.prepare(prompts, wanted, body, body.media(len(prompts), is_batch))

        def respond() -> object:
            results = (result(choice, rids[choice.index], dimensions) for choice in generation.choices)
            if not is_batch:
                return next(results)
            return StreamedJsonList(b"[", results, b"]") if embeddings.is_large(generation.choices) else [*results]

        finalize = partial(embeddings.recompute_if_weights_changed, generation)
        return PreparedRequest(generation, None, respond, rids, finalize)

    async def classify(fields: Json, request_id: str) -> PreparedRequest:
        if not is_classifier:
            raise RequestError(f"{processor.model!r} has no classification head; /encode gives its embeddings")
        return await encode_prompts(fields, request_id)

    def result(choice: Choice, rid: str, dimensions: int | None) -> Json:
        meta = {
            "id": rid,
            "finish_reason": {"type": "length", "length": 0},
            "prompt_tokens": len(choice.prompt),
            "cached_tokens": choice.cached_tokens,
            "weight_version": choice.weights and choice.weights.name,
            "e2e_latency": choice.timeline.breakdown().total,
        }
        return {"embedding": embeddings.vector(choice, dimensions).tolist(), "meta_info": meta}

    media_types = {f"{modality}_data": media_field_types(modality) for modality in MODALITIES}
    doc = partial(
        RouteDoc,
        bodies=[EncodeRequest],
        response=Json | list[Json],
        field_types={"input_ids": bodies.TOKEN_IDS_TYPES, **media_types},
    )
    route = partial(admission.route, "POST PUT", errors=native_error)
    return [
        route("/encode", encode_prompts, doc("Embed texts, or give a classifier's logits")),
        route("/classify", classify, doc("Give a classifier's logits")),
    ]
