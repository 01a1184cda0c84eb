"""`/v1/completions`"""

from typing import Any

from aiohttp import web

from kvrelay.router.api import bodies
from kvrelay.router.api.intake import Intake, Job
from kvrelay.router.api.openai import Form, Json, error_body, head_of, job_of
from kvrelay.router.api.openai_requests import UNSUPPORTED, Request
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.service import Service


class CompletionRequest(Request, kw_only=True):
    prompt: Any  # see `bodies.as_batch`


def routes(service: Service, intake: Intake) -> list[web.RouteDef]:
    async def complete(fields: Json, request_id: str) -> Job:
        body = bodies.parse(fields, CompletionRequest, UNSUPPORTED)
        head = head_of(body, service.model, f"cmpl-{request_id}", "text_completion")
        prompts, _ = bodies.as_batch(body.prompt, "prompt")
        asks = [Ask(prompt, body, body.token_limit(default=16), body.grammar()) for prompt in prompts]
        return job_of(await service.prepare(asks, body.priority), body, head, _Text())

    return [web.post("/v1/completions", intake.handler(complete, error_body))]


class _Text(Form):
    def whole(self, choice: Choice) -> Json:
        return {"text": choice.text}

    def step(self, choice: Choice, text: str) -> Json:
        return {"text": text}
