"""The engine's methods that generate, embed and score."""

from collections.abc import Callable, Sequence
from typing import Any

from kvrelay.client.batches import ENCODE_FIELDS, GENERATE_FIELDS, Batch, cut, known
from kvrelay.client.connection import Connection, Json
from kvrelay.client.feeding import feed
from kvrelay.client.progress import progress
from kvrelay.client.scoring import ScoreResult, Scoring
from kvrelay.client.streams import async_events, events
from kvrelay.protocol.errors import RequestError

Prompts = str | Sequence[str] | None
Params = Json | Sequence[Json] | None


class Inference:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._background = connection, connection.background

    def generate(
        self,
        prompt: Prompts = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """What `/generate` answers, for a batch of any size; `options` are its other fields.

        With `stream`, an iterator over its events. That sends nothing until it is read, and aborts once it is dropped.
        """
        batch = _to_generate(prompt, sampling_params, input_ids, options)
        return events(self._connection, batch) if stream else self._answers("/generate", batch)

    async def async_generate(
        self,
        prompt: Prompts = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """As `generate`. Cancelling it aborts."""
        batch = _to_generate(prompt, sampling_params, input_ids, options)
        return async_events(self._connection, batch) if stream else await self._async_answers("/generate", batch)

    def encode(self, prompt: Prompts = None, **options: Any) -> Any:
        """What `/encode` answers; `options` are its other fields."""
        return self._answers("/encode", cut({"text": prompt} | known(options, ENCODE_FIELDS, "encode")))

    async def async_encode(self, prompt: Prompts = None, **options: Any) -> Any:
        return await self._async_answers("/encode", cut({"text": prompt} | known(options, ENCODE_FIELDS, "encode")))

    def score(
        self,
        query: Any,
        items: Any,
        label_token_ids: Any = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Any,
    ) -> ScoreResult:
        """For each item, the probability of each label token after the query and that item; or a classifier's logits.

        `options` are `temperature`, `return_token_logprobs` and `rid`.
        """
        scoring = Scoring(query, items, label_token_ids, apply_softmax, item_first, **options)
        return scoring.result(self._answers(*scoring.requests(self.get_model_info()["is_generation"])))

    async def async_score(
        self,
        query: Any,
        items: Any,
        label_token_ids: Any = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Any,
    ) -> ScoreResult:
        scoring = Scoring(query, items, label_token_ids, apply_softmax, item_first, **options)
        model = await self._background.awaited(self._connection.ask("/model_info"))
        return scoring.result(await self._async_answers(*scoring.requests(model["is_generation"])))

    def rerank(self, prompt: Sequence[Sequence[str]]) -> list[Json]:
        """A classifier's logits for each pair of a query and a document, as `encode` gives them."""
        if not all(len(pair) == 2 and not isinstance(pair, str) for pair in prompt):
            raise RequestError("`rerank` takes a list of pairs, each of a query and a document")
        if (model := self.get_model_info())["is_generation"]:
            raise RequestError(
                f"`rerank` needs a classification head, which {model['model_path']!r} lacks; try `score`"
            )

        async def send(index: int) -> Any:
            query, document = (await self._connection.infer("/tokenize", {"prompt": prompt[index]}))["tokens"]
            return await self._connection.infer("/classify", {"input_ids": query + document})

        with progress(len(prompt)) as advance:
            return self._background.run(feed(len(prompt), send, self._connection.timeout, advance))

    def open_session(
        self,
        capacity_of_str_len: int | None = None,
        session_id: str | None = None,
        streaming: bool = False,
        timeout: float | None = None,
    ) -> str:
        """Its id, for `session_params`."""
        body = {"capacity_of_str_len": capacity_of_str_len, "session_id": session_id, "streaming": streaming}
        return str(self._background.run(self._connection.ask("/open_session", body | {"timeout": timeout})))

    def close_session(self, session_id: str) -> None:
        self._background.run(self._connection.ask("/close_session", {"session_id": session_id}))

    def get_model_info(self) -> Json:
        return dict(self._background.run(self._connection.ask("/model_info")))

    def get_server_info(self) -> Json:
        return dict(self._background.run(self._connection.ask("/server_info")))

    def _answers(self, path: str, batch: Batch) -> Any:
        with progress(len(batch.bodies)) as advance:
            return batch.joined(self._background.run(self._fed(path, batch, advance)))

    async def _async_answers(self, path: str, batch: Batch) -> Any:
        with progress(len(batch.bodies)) as advance:
            return batch.joined(await self._background.awaited(self._fed(path, batch, advance)))

    async def _fed(self, path: str, batch: Batch, advance: Callable[[], None]) -> list[Any]:
        connection, bodies = self._connection, batch.bodies
        return await feed(len(bodies), lambda at: connection.infer(path, bodies[at]), connection.timeout, advance)


def _to_generate(prompt: Prompts, sampling_params: Params, input_ids: Any, options: Json) -> Batch:
    named = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids}
    return cut(known(options, GENERATE_FIELDS, "generate") | named)
