"""`/v1/chat/completions`: from a body to a prompt and a grammar, and the choice of how to show the reply."""

from dataclasses import replace

from aiohttp import web

from kvrelay.router.api.bodies import Json
from kvrelay.router.api.chat_asks import begun_answer, begun_calls, chat_of, grammar_of
from kvrelay.router.api.chat_forms import Markup, PlainMessage, RichMessage
from kvrelay.router.api.chat_requests import ChatRequest, parse_chat
from kvrelay.router.api.errors import openai_error
from kvrelay.router.api.intake import Intake, Job
from kvrelay.router.api.model_names import choose_adapters, model_named
from kvrelay.router.api.openai import head_of, job_of
from kvrelay.router.api.replies import encode
from kvrelay.router.api.salts import salts_of
from kvrelay.router.markup import reasoning
from kvrelay.router.markup.habits import Habits
from kvrelay.router.markup.tools import Offer, offer_of
from kvrelay.router.requests.choice import Ask
from kvrelay.router.requests.service import Service
from kvrelay.router.text.chat import Chat

# The prompt's last tokens are searched for a reasoning tag: enough for a tag in pieces, and whitespace.
_END_TOKENS = 16


def routes(service: Service, intake: Intake, habits: Habits) -> list[web.RouteDef]:
    tokenizer = service.tokenizer

    def ask_of(body: ChatRequest, offer: Offer | None) -> tuple[Chat, Ask]:
        prompt = chat_of(body, offer, habits)
        grammar = grammar_of(body, offer, prompt, tokenizer, habits)
        ask = Ask(prompt, body, body.token_limit(default=None), grammar, body.wanted(), salt=salts_of(body, 1)[0])
        ask.media = body.media()
        if body.skip_special_tokens and (offer or habits.reasoning):
            ask.shown_ids = habits.shown_ids
        return prompt, ask

    async def chat(fields: Json, request_id: str) -> Job:
        body = parse_chat(fields)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        head = head_of(model_named(service, body.model), f"chatcmpl-{request_id}", kind)
        offer = offer_of(body.tools, body.tool_choice, body.parallel_tool_calls)
        if body.calls() or offer or body.constraint():  # Only these can take long to translate.
            prompt, ask = await service.off_loop(len(encode(body)), ask_of, body, offer)
        else:
            prompt, ask = ask_of(body, offer)
        choose_adapters(service, body, [ask])
        generation = await service.prepare([ask], body.priority)

        start: reasoning.Start = "after"
        hides_reasoning = bool(habits.reasoning and body.hiding_field())
        if habits.reasoning and (body.separate_reasoning or hides_reasoning):
            end = tokenizer.decode(generation.choices[0].prompt[-_END_TOKENS:])
            start = reasoning.start_of(prompt, end, habits.reasoning)
        if not (offer or ask.wanted) and start == "after" and body.n == 1:
            return job_of(generation, body, head, PlainMessage())
        functions = frozenset(function.name for function in offer.functions) if offer else frozenset()
        form = habits.call_format
        if offer and ask.grammar and not offer.is_required and body.constraint() == "response_format":
            form = replace(form, may_be_bare=False)  # an object at the start is the answer
        begun = begun_calls(begun_answer(prompt, habits), form) if offer else ""
        markup = Markup(form, functions, start, body.stream_reasoning, not hides_reasoning, begun)
        return job_of(generation, body, head, RichMessage(markup, tokenizer, generation.choices))

    return [web.post("/v1/chat/completions", intake.handler(chat, openai_error))]
