"""`/v1/chat/completions`"""

from aiohttp import web

from kvrelay.router.api import bodies
from kvrelay.router.api.chat_requests import UNSUPPORTED, ChatRequest
from kvrelay.router.api.intake import Intake, Job
from kvrelay.router.api.openai import Form, Json, error_body, head_of, job_of
from kvrelay.router.choice import Ask, Choice
from kvrelay.router.service import Service
from kvrelay.router.text.chat import Chat


def routes(service: Service, intake: Intake) -> list[web.RouteDef]:
    async def chat(fields: Json, request_id: str) -> Job:
        body = bodies.parse(fields, ChatRequest, UNSUPPORTED)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        head = head_of(body, service.model, f"chatcmpl-{request_id}", kind)
        prompt = Chat([message.for_template() for message in body.messages])
        ask = Ask(prompt, body, body.token_limit(default=None), body.grammar())
        return job_of(await service.prepare([ask], body.priority), body, head, _Message())

    return [web.post("/v1/chat/completions", intake.handler(chat, error_body))]


class _Message(Form):
    def whole(self, choice: Choice) -> Json:
        return {"message": {"role": "assistant", "content": choice.text}}

    def step(self, choice: Choice, text: str) -> Json:
        is_first = len(text) == choice.characters
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}
