"""SGLang's native routes, `/generate` and `/generate_from_file`."""

from functools import partial

from aiohttp import web
from msgspec import Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import bodies
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.errors import sglang_error
from kvrelay.router.api.generate_requests import UNSUPPORTED, GenerateRequest, with_top_level_options
from kvrelay.router.api.generate_results import Results
from kvrelay.router.api.intake import Intake, Job
from kvrelay.router.api.methods import routes_for
from kvrelay.router.api.model_names import choose_adapters
from kvrelay.router.api.pacing import CumulativePacer, paced
from kvrelay.router.api.replies import encode
from kvrelay.router.api.salts import salts_of
from kvrelay.router.api.streams import Events
from kvrelay.router.media.prompts import media_of
from kvrelay.router.requests.choice import Ask
from kvrelay.router.requests.service import Service
from kvrelay.router.requests.sessions import Sessions
from kvrelay.router.text.embeds import Embeds
from kvrelay.router.text.ids import Ids
from kvrelay.router.text.tokenizer import Prompt, Tokenizer

_FILE_PARAMS = {"temperature": 0, "max_new_tokens": 512}  # as SGLang fixes them


def routes(service: Service, intake: Intake, sessions: Sessions) -> list[web.RouteDef]:
    async def from_file(fields: Json, request_id: str) -> Job:
        return await _generate(service, sessions, fields | {"sampling_params": _FILE_PARAMS}, request_id)

    return [
        *routes_for("POST PUT", "/generate", intake.handler(partial(_generate, service, sessions), sglang_error)),
        web.post("/generate_from_file", intake.handler(from_file, sglang_error, file_as="input_embeds")),
    ]


async def _generate(service: Service, sessions: Sessions, fields: Json, request_id: str) -> Job:
    body, tokenizer = bodies.parse(with_top_level_options(fields), GenerateRequest, UNSUPPORTED), service.tokenizer
    prompts, is_batch = body.prompts()
    params, returns = body.params(len(prompts)), body.shown(len(prompts))
    if body.return_text_in_logprobs:
        tokenizer.require_text("`return_text_in_logprobs`")
    media = [*map(media_of, body.media(len(prompts), is_batch))]
    if (given := next(filter(None, media), None)) and (body.session_params or body.input_embeds is not None):
        raise RequestError(f"{given.field} cannot go with `session_params` or `input_embeds`")
    is_list = is_batch or params[0].n > 1
    rids = body.rids(request_id, len(prompts), params[0].n, is_list)
    branch = await sessions.branch(body.session_params, rids) if body.session_params else None
    history = branch.context if branch else []
    if history:
        prompts = [await service.off_loop(len(each), _continuation, each, tokenizer) for each in prompts]
    grammars = {key: await service.grammar_of(each) for key, each in {id(each): each for each in params}.items()}
    inputs = [
        Ask(prompt, options, options.max_new_tokens, grammars[id(options)], each.wanted(), history, salt=salt)
        for prompt, options, each, salt in zip(prompts, params, returns, salts_of(body, len(prompts)), strict=True)
    ]
    for each_input, prompt_media in zip(inputs, media, strict=True):
        each_input.media = prompt_media
    choose_adapters(service, body, inputs)
    generation = await service.prepare(inputs, body.priority)

    choices = generation.choices
    results = Results(
        tokenizer, choices, rids, returns, is_list, body.return_text_in_logprobs, body.return_prompt_token_ids
    )
    events = _sse_format(results, service.settings.incremental_streaming_output) if body.stream else None
    return Job(generation, events, results.whole, rids, sessions.keeper(branch, choices, rids) if branch else None)


def _sse_format(results: Results, in_deltas: bool) -> Events:
    if in_deltas:
        return Events(paced(results.delta, results.choices))
    results.check_repeated()
    pacer = CumulativePacer(results.so_far)
    return Events(pacer.event, pacer=pacer)


def _continuation(prompt: Prompt | Embeds, tokenizer: Tokenizer) -> Ids:
    """Tokenizes a session's next turn without a BOS token, as its history already has one."""
    assert not isinstance(prompt, Embeds)
    limit = tokenizer.context_length
    ids = tokenizer.encode(prompt, limit, add_special_tokens=False)
    if tokenizer.has_text:
        marked, bare = (tokenizer.encode("a", limit, add_special_tokens=adds)[:1] for adds in (True, False))
        if ids[:1] == marked != bare:
            del ids[0]
    return Ids(Raw(encode(ids)), "input_ids")
