"""`/v1/score` and `/v1/rerank`: the relevance of documents to queries, in the forms of vLLM, Jina and Cohere."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from os.path import commonprefix
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, structs

from kvrelay.checkpoint.sentence_transformers import CrossEncoderConfig, pooling_config, read_cross_encoder_config
from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.protocol.sampling_params import Count, OutputOptions
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.output_processor import Choice, Generation
from kvrelay.router.http import bodies
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import MAX_PROMPTS, Json
from kvrelay.router.http.responses import encode, openai_error
from kvrelay.router.http.shared_fields import parse_with_aliases, resolve_model_name, tokenize_options
from kvrelay.router.openai.embeddings import CLASSIFIER_OUTPUT, EmbeddingService, PoolingRequest, prompt_usage
from kvrelay.router.tokenizer import NO_LIMIT, Prompt, TextPair

MAX_PAIR_CHARACTERS = 2**25  # of all pairs together, each with its copy of the query and the template's variables

_Texts = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_PROMPTS)]
_SCORE_ALIASES = {
    **dict.fromkeys(["text_1", "data_1"], "queries"),
    **dict.fromkeys(["text_2", "data_2", "items"], "documents"),
}
_UNSUPPORTED: bodies.Unsupported = {
    "label_token_ids": (),  # of SGLang's `/v1/score`, which is another API
    **dict.fromkeys(["max_chunks_per_doc", "rank_fields", "top_k", "dimensions"], ()),
    "raw_scores": (False,),
}


class ScoringRequest(PoolingRequest, kw_only=True):
    documents: _Texts
    use_activation: bool = True
    max_tokens_per_query: Count = 0  # 0 is no limit
    max_tokens_per_doc: Count = 0
    instruction: str = ""
    chat_template_kwargs: Json = {}

    @property
    def template_variables(self) -> Json:
        return ({"instruction": self.instruction} if self.instruction else {}) | self.chat_template_kwargs


class ScoreRequest(ScoringRequest, kw_only=True):
    queries: _Texts  # one for all documents, or one for each


class RerankRequest(ScoringRequest, kw_only=True):
    query: str
    top_n: Count = 0  # 0 is all
    return_documents: bool = True


class PreparedScores(NamedTuple):
    generation: Generation
    read: Callable[[], list[float]]  # a score for each document, once the generation has run


class Scorer:
    """Scores pairs of texts: with a cross-encoder, which reads both at once, or by the cosine of their embeddings."""

    def __init__(self, processor: InputProcessor, embeddings: EmbeddingService) -> None:
        self._processor, self._tokenizer, self._embeddings = processor, processor.tokenizer, embeddings
        folder, config = self._tokenizer.folder, self._tokenizer.config
        self._cross_encoder = reranker = read_cross_encoder_config(folder, config.head == "classes")
        self._has_template = bool(
            reranker and (reranker.template_variables is not None or processor.settings.chat_template)
        )
        causes = {
            f"its scores need {reranker and reranker.unsupported}": reranker and reranker.unsupported,
            f"it has {len(config.labels)} labels, and a score needs one; /classify gives its logits": (
                len(config.labels) > 1
            ),
            # A reranker among these was trained to answer yes or no, so the cosine of its states would mislead.
            "it is a language model without a sentence-transformers `Pooling` or `LogitScore` module": (
                not reranker and config.head == "tokens" and pooling_config(folder) is None
            ),
            "its chat template does not show messages of the roles `query` and `document`": (
                self._has_template and not self._template_shows_pairs()
            ),
        }
        self._refusal = next((cause for cause, applies in causes.items() if applies), None)

    async def prepare(self, body: ScoringRequest, queries: list[str]) -> PreparedScores:
        documents, run_in_thread = _listed(body.documents), self._processor.run_in_thread
        if self._refusal:
            raise RequestError(f"{self._processor.model!r} cannot score documents: {self._refusal}")
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"there are {len(queries)} queries for {len(documents)} documents; give 1 or as many")
        if body.template_variables and not self._has_template:
            name = "instruction" if body.instruction else "chat_template_kwargs"
            raise RequestError(f"`{name}` needs a reranker with a chat template")
        queries = await self._truncated(queries, body.max_tokens_per_query, "max_tokens_per_query")
        documents = await self._truncated(documents, body.max_tokens_per_doc, "max_tokens_per_doc")
        tokenize, embeddings = tokenize_options(body), self._embeddings
        if not (reranker := self._cross_encoder):
            wanted = embeddings.pooling_options(None)
            generation = await embeddings.prepare([*queries, *documents], wanted, body, tokenize=tokenize)
            return PreparedScores(generation, partial(self._cosines, generation.choices, len(queries)))

        queries *= len(documents) // len(queries)
        variables_size = len(encode(body.template_variables))
        if sum(map(len, [*queries, *documents])) + len(documents) * variables_size > MAX_PAIR_CHARACTERS:
            raise PromptTooLong(f"the pairs of a query and a document have over {MAX_PAIR_CHARACTERS} characters")
        prompt_of = partial(self._prompt, reranker, body.template_variables)
        if tokenize and tokenize.truncate_to and tokenize.side == "right" and self._has_template:
            tokenize = replace(tokenize, ending=await run_in_thread(variables_size, self._template_ending, prompt_of))
        wanted = OutputOptions(logprobs=True, ids=reranker.answer_ids) if reranker.answer_ids else CLASSIFIER_OUTPUT
        prompts = [*map(prompt_of, queries, documents)]
        generation = await embeddings.prepare_whole(prompts, wanted, body, reranker.max_tokens, tokenize=tokenize)
        has_sigmoid = reranker.has_sigmoid and body.use_activation
        return PreparedScores(generation, partial(self._cross_encoder_scores, generation.choices, has_sigmoid))

    async def _truncated(self, texts: list[str], tokens: int, field: str) -> list[str]:
        if not tokens:
            return texts
        if tokens > self._tokenizer.context_length:  # which bounds how much of a long text is tokenized
            raise RequestError(f"`{field}` can be at most the context length, {self._tokenizer.context_length}")
        truncate, run_in_thread = self._tokenizer.truncate_text, self._processor.run_in_thread
        return [await run_in_thread(len(text), truncate, text, tokens) for text in texts]

    def _prompt(self, reranker: CrossEncoderConfig, variables: Json, query: str, document: str) -> Prompt | TextPair:
        if not self._has_template:
            query = reranker.prompt + query
            return query + document if reranker.joins_texts else TextPair(query, document)
        variables = (reranker.template_variables or {}) | variables
        add_generation_prompt = bool(variables.pop("add_generation_prompt", False))
        system = [{"role": "system", "content": reranker.prompt}] if reranker.prompt else []
        messages = [*system, {"role": "query", "content": query}, {"role": "document", "content": document}]
        return ChatPrompt(messages, variables=variables, add_generation_prompt=add_generation_prompt)

    def _template_shows_pairs(self) -> bool:
        assert self._cross_encoder
        texts = "the first probe", "the second probe"
        prompt = self._prompt(self._cross_encoder, {}, *texts)
        rendered = self._tokenizer.template.try_render(prompt) if isinstance(prompt, ChatPrompt) else ""
        return all(text in rendered for text in texts)

    def _template_ending(self, prompt_of: Callable[[str, str], ChatPrompt]) -> tuple[int, ...]:
        """The tokens that the template puts after the document. The model gives its score at the last of them."""
        backwards = [self._tokenizer.encode(prompt_of("a", document), NO_LIMIT)[::-1] for document in ("a", "1")]
        return tuple(commonprefix(backwards))[::-1]  # noqa: RUF071

    def _cosines(self, choices: list[Choice], queries: int) -> list[float]:
        vector = partial(self._embeddings.vector, dimensions=None)
        return [float(vector(choices[at % queries]) @ vector(each)) for at, each in enumerate(choices[queries:])]

    def _cross_encoder_scores(self, choices: list[Choice], has_sigmoid: bool) -> list[float]:
        logits = np.array([*map(self._logit, choices)], np.float64)
        scores: list[float] = (np.exp(-np.logaddexp(0, -logits)) if has_sigmoid else logits).tolist()
        return scores

    def _logit(self, choice: Choice) -> float:
        assert choice.aux_outputs
        if not choice.aux_outputs.options.logprobs:
            return float(self._embeddings.vector(choice, None)[0])
        if not choice.tokens:
            raise RequestError("the request was aborted before its prompt was computed", HTTPStatus.CONFLICT)
        yes, no = choice.aux_outputs.output_logprobs(0, 1)["chosen"][0]
        return float(yes - no)


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def routes(processor: InputProcessor, admission: Admission, embeddings: EmbeddingService) -> list[Route]:
    scorer, unsupported = Scorer(processor, embeddings), {**ScoringRequest.unsupported(), **_UNSUPPORTED}

    async def prepared(
        body: ScoringRequest, queries: list[str], request_id: str, fields_of: Callable[[list[float]], Json]
    ) -> PreparedRequest:
        head = {"id": f"score-{request_id}", "model": resolve_model_name(processor, body.model)}
        generation, read_scores = await scorer.prepare(body, queries)

        def respond() -> Json:
            return {**head, **fields_of(read_scores()), "usage": prompt_usage(generation.choices)}

        finalize = partial(embeddings.recompute_if_weights_changed, generation)
        return PreparedRequest(generation, None, respond, finalize=finalize)

    async def score(fields: Json, request_id: str) -> PreparedRequest:
        body = parse_with_aliases(fields, ScoreRequest, unsupported, _SCORE_ALIASES)
        return await prepared(body, _listed(body.queries), request_id, _score_fields)

    async def rerank(fields: Json, request_id: str) -> PreparedRequest:
        body = bodies.parse(fields, RerankRequest, unsupported)
        documents = _listed(body.documents) if body.return_documents else []
        request = await prepared(body, [body.query], request_id, partial(_rerank_fields, documents, body.top_n))
        return structs.replace(request, held_bytes=sum(map(len, documents)))

    route = partial(admission.route, "POST", errors=openai_error)
    score_doc = RouteDoc("Score pairs of a query and a document", [ScoreRequest])
    rerank_doc = RouteDoc("Sort documents by their relevance to a query", [RerankRequest])
    return [
        *(route(path, score, score_doc) for path in ("/score", "/v1/score")),
        *(route(path, rerank, rerank_doc) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
    ]


def _score_fields(scores: list[float]) -> Json:
    data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
    return {"object": "list", "created": int(time.time()), "data": data}


def _rerank_fields(documents: list[str], top_n: int, scores: list[float]) -> Json:
    """Without `documents`, the results have only their indexes."""
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: top_n or None]
    texts = [{"document": {"text": documents[index]}} if documents else {} for index in best]
    return {
        "results": [{"index": at, **text, "relevance_score": scores[at]} for at, text in zip(best, texts, strict=True)]
    }
