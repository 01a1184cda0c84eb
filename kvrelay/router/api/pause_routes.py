"""SGLang's routes that pause a cluster, and that release its memory."""

from typing import Annotated, get_args

from aiohttp import web
from msgspec import Meta

from kvrelay.protocol.wishes import PauseMode, Tag
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.commands import Commands, Timed
from kvrelay.router.commands.pausing import occupy, pause
from kvrelay.router.commands.turns import Turn


class Pause(Timed):
    mode: PauseMode = "abort"


class Memory(Timed):
    tags: Annotated[frozenset[Tag], Meta(min_length=1)] = frozenset(get_args(Tag))


def routes(commands: Commands) -> list[web.RouteDef]:
    async def switch(turn: Turn, body: Timed) -> Json:
        await pause(turn, body.mode if isinstance(body, Pause) else None)
        return {"status": "error" if turn.has_failed else "ok"}

    async def release(turn: Turn, body: Memory) -> None:
        await occupy(turn, turn.wishes.released | body.tags)

    async def resume(turn: Turn, body: Memory) -> None:
        await occupy(turn, turn.wishes.released - body.tags)

    return [
        *commands.routes("POST", "/pause_generation", Pause, switch),
        *commands.routes("POST", "/continue_generation", Timed, switch),
        *commands.routes("GET POST", "/release_memory_occupation", Memory, release),
        *commands.routes("GET POST", "/resume_memory_occupation", Memory, resume),
    ]
