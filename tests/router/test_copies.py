"""Where the copies of sessions are, as nodes come and go. The nodes' desks are real."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.decode_node.desk import Desk
from kvrelay.decode_node.shelf import MAX_BYTES
from kvrelay.protocol.errands import Census
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.figures import Counters, PageCounts
from kvrelay.protocol.messages import Report, Sampling
from kvrelay.router.desks import Desks
from kvrelay.router.requests import copies
from kvrelay.router.requests.sessions import SessionParams, Sessions
from kvrelay.router.routing.roster import Roster
from tests.support.fakes import record


class Nodes:
    def __init__(self, names):
        self.roster, self.alive, self.asked = Roster(self), {}, []
        self.desks = Desks(self.roster, "t", print)
        self.copies = copies.Copies(self.desks)
        self.sessions = Sessions(self.copies)
        self.join(names)

    def dial(self, node):
        pass

    def send(self, node, message):
        self.asked.append(node)
        answers = self.alive[node].serve(Received("router", message), [], 0) if node in self.alive else None
        for event in [Disconnected(node)] if answers is None else [Received(node, each.message) for each in answers]:
            asyncio.get_running_loop().call_soon(self.desks.handle, event)

    def join(self, names):
        for name in names:
            self.alive[name] = Desk()
            self.list(self.alive)
            self.roster.nodes[name].note(Report(False, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters()))

    def list(self, names):
        self.roster.follow({name: record(name, "decode") for name in names})

    def holders(self, session):
        held = {name: desk.serve(Received("", Census(0)), [], 0)[0].message for name, desk in self.alive.items()}
        return [name for name, answer in held.items() if session in answer.opened]


def test_sessions_are_spread_and_stay_where_they_are_when_nodes_join():
    async def run():
        nodes = Nodes("abc")
        names = [await nodes.sessions.open(str(number), 60) for number in range(20)]
        before = [nodes.holders(name) for name in names]
        assert {"".join(holders) for holders in before} == {"ab", "ac", "bc"}
        nodes.join("defg")
        for name in names:
            await nodes.sessions.keeper(await nodes.sessions.branch(SessionParams(name)), [], [])()
        assert [nodes.holders(name) for name in names] == before

    asyncio.run(run())


def test_an_idle_session_is_copied_again_each_time_that_a_holder_goes(monkeypatch):
    monkeypatch.setattr(copies, "PROBE_SECONDS", 0)

    async def run():
        nodes = Nodes("abcde")
        name, mending = await nodes.sessions.open(None, 60), asyncio.create_task(nodes.copies.mend())
        for _ in range(3):
            gone = nodes.holders(name)[0]
            del nodes.alive[gone], nodes.roster.nodes[gone]
            for _ in range(50):
                await asyncio.sleep(0)
            assert len(nodes.holders(name)) == 2
        mending.cancel()

    asyncio.run(run())


def test_a_session_on_silent_nodes_is_in_doubt_and_not_gone():
    async def run():
        nodes = Nodes("abc")
        sessions, name = nodes.sessions, await nodes.sessions.open("s", 60)
        away = {holder: nodes.alive.pop(holder) for holder in nodes.holders(name)}
        for call in (sessions.branch(SessionParams(name)), sessions.open(name, 60), sessions.close(name)):
            with pytest.raises(RequestError) as refusal:
                await call
            assert refusal.value.status == 503
        nodes.alive |= away
        assert (await sessions.branch(SessionParams(name))).context == []

    asyncio.run(run())


async def take_turn(sessions, rid, after, token, replace=None):
    """In the session "s". Returns the history that it continued."""
    branch = await sessions.branch(SessionParams("s", after, replace=replace))
    choice = SimpleNamespace(prompt=branch.context, tokens=[token], sampling=Sampling(1))
    await sessions.keeper(branch, [choice], [rid])()
    return branch.context


def test_turns_ask_only_the_holders_and_see_those_of_another_router():
    async def run():
        nodes = Nodes("abcdefgh")
        await nodes.sessions.open("s", 60)
        await take_turn(Sessions(copies.Copies(nodes.desks)), "first", None, 1)
        nodes.asked.clear()
        assert await take_turn(nodes.sessions, "second", "first", 2) == [1]
        assert set(nodes.asked) == set(nodes.holders("s"))

    asyncio.run(run())


@pytest.mark.parametrize("is_reopened", [False, True])
def test_holders_that_were_cut_off_do_not_hide_what_has_happened_meanwhile(is_reopened):
    async def run():
        nodes = Nodes("abcd")
        await nodes.sessions.open("s", 60)
        await take_turn(nodes.sessions, "first", None, 1)
        holders = nodes.holders("s")
        theirs = Nodes(nodes.alive.keys() - holders)  # as another router sees the cluster
        theirs.alive = nodes.alive
        if is_reopened:
            nodes.list(theirs.roster.nodes)
            await theirs.sessions.open("s", 60)
            nodes.list(nodes.alive)
        else:
            await theirs.copies.store("s", (await nodes.copies.find("s")).session, 60, [])
        await take_turn(theirs.sessions, rid := "first" if is_reopened else "second", None, 2)
        assert await take_turn(nodes.sessions, "last", rid, 3) == [2]

    asyncio.run(run())


@pytest.mark.parametrize(("cut_off", "others"), [("ab", "cd"), ("a", "cd"), ("a", "c")])
def test_holders_that_come_back_lose_an_old_session_though_the_new_one_is_idle(cut_off, others, monkeypatch):
    monkeypatch.setattr(copies, "PROBE_SECONDS", 0)

    async def run():
        nodes = Nodes(cut_off + others)
        for token, names in enumerate([cut_off, others], 1):
            side = Nodes(names)
            side.alive = nodes.alive
            await side.sessions.open("s", 600 if names == cut_off else 60)
            await take_turn(side.sessions, "first", None, token)
        mending = asyncio.create_task(nodes.copies.mend())
        for _ in range(50):
            await asyncio.sleep(0)
        mending.cancel()
        assert {desk._shelf.get("s", 0)[1] for desk in nodes.alive.values()} <= {0, 60}
        for name in others:
            del nodes.alive[name]
        assert await take_turn(nodes.sessions, "last", "first", 3) == [2]

    asyncio.run(run())


def test_holders_that_were_too_full_for_a_turn_do_not_hide_it():
    async def run():
        nodes = Nodes("abcd")
        await nodes.sessions.open("s", 60)
        await take_turn(nodes.sessions, "first", None, 1)
        for name in nodes.holders("s"):
            nodes.alive[name]._shelf._bytes = MAX_BYTES
        await take_turn(Sessions(copies.Copies(nodes.desks)), "second", None, 2, replace=True)
        with pytest.raises(RequestError, match="'first' is not a finished turn"):
            await nodes.sessions.branch(SessionParams("s", "first"))

    asyncio.run(run())
