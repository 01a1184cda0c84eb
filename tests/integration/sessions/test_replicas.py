"""Where the replicas of sessions are as nodes come and go, and what a turn costs."""

import asyncio

import pytest
from msgspec.structs import replace

from kvrelay.decode_node import session_store
from kvrelay.protocol.events import Received, Send
from kvrelay.protocol.sessions import ListReplicas, ReplicaList, Session, SessionTurn, SyncSession, SyncSessionReply
from kvrelay.router.generation import sessions
from tests.integration.sessions.cluster import simulate, status_of


def test_sessions_are_spread_and_stay_where_they_are_when_nodes_join():
    async def scenario(cluster):
        (router,) = cluster.routers
        names = [await router.open(str(number)) for number in range(20)]
        before = [tuple(cluster.holders(name)) for name in names]
        assert ({len(holders) for holders in before}, len(set(before))) == ({2}, 3)
        await cluster.add(nodes=4)
        for name in names:
            await router.turn("a", name=name)
        assert [tuple(cluster.holders(name)) for name in names] == before

    simulate(scenario)


def test_an_idle_session_is_replicated_again_each_time_that_a_holder_goes():
    async def scenario(cluster):
        (router,) = cluster.routers
        name = await router.open(None)
        await router.turn("a", output=[1], name=name)
        for _ in range(3):
            cluster.holders(name)[0].kill()
            await asyncio.sleep(2)
            assert len(cluster.holders(name)) == 2
        assert await router.turn("b", "a", name=name) == [1]

    simulate(scenario, nodes=5)


def test_a_session_on_nodes_that_only_the_router_cannot_reach_is_in_doubt_and_not_gone():
    async def scenario(cluster):
        (router,) = cluster.routers
        await router.open()
        cluster.cut([router], cluster.holders())
        assert [await status_of(call()) for call in (lambda: router.turn("a"), router.open, router.close)] == [503] * 3
        cluster.heal()
        await asyncio.sleep(1)
        assert await router.turn("a") == []

    simulate(scenario)


def test_turns_ask_only_the_holders_and_see_those_of_another_router():
    async def scenario(cluster):
        first, second = cluster.routers
        await first.open()
        await second.turn("a", output=[1])
        first.asked.clear()
        assert await first.turn("b", "a") == [1]
        assert {node for node, message in first.asked if isinstance(message, SyncSession)} == set(cluster.holders())

    simulate(scenario, nodes=8, routers=2)


def test_a_holder_that_was_away_catches_up():
    async def scenario(cluster):
        (router,) = cluster.routers
        await router.open()
        away, other = cluster.nodes
        away.freeze()
        await asyncio.sleep(12)
        await router.turn("a", output=[1])
        away.resume()
        await asyncio.sleep(5)
        other.kill()
        assert await router.turn("b", "a") == [1]

    simulate(scenario, nodes=2)


def test_a_cached_history_is_not_taken_for_that_of_a_later_session():
    async def scenario(cluster):
        first, second = cluster.routers
        for token in (1, 2):
            await second.close()
            await second.open()
            await second.turn("a", output=[token])
            assert await first.turn("b", "a") == [token]

    simulate(scenario, routers=2)


def test_the_cache_of_histories_is_bounded(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_CACHED_BYTES", 20_000)

    async def scenario(cluster):
        (router,) = cluster.routers
        for name in "abcde":
            await router.open(name)
            await router.turn("a", output=range(1000), name=name)
            await router.turn("b", "a", name=name)
        assert list(router.sessions._cache._histories) == list("cde")
        assert await router.turn("c", "b", name="a") == list(range(1000))

    simulate(scenario)


def test_holders_that_were_too_full_for_a_turn_do_not_hide_it():
    async def scenario(cluster):
        first, second = cluster.routers
        await first.open()
        await first.turn("a", output=[1])
        for node in cluster.holders():
            node.rpc_handler._store._bytes = session_store.MAX_BYTES
        await second.turn("b", output=[2], replace=True)
        assert (await status_of(first.turn("c", "a")), await first.turn("c", "b")) == (400, [2])

    simulate(scenario, nodes=4, routers=2)


SHAPES = {
    "chain": lambda number: (number - 1, {}),
    "star": lambda number: (0, {}),
    "comb": lambda number: (number - 2 + number % 2, {}),
    "retries": lambda number: (number - 2 + number % 2, {"replace": True}),
    "without outputs": lambda number: (number - 1, {"offset": -5}),
}


@pytest.mark.parametrize(
    ("shape", "nodes", "turns"),
    [("chain", 3, 1000), *((shape, 3, 200) for shape in SHAPES if shape != "chain"), ("chain", 1, 200)],
)
def test_a_late_turn_costs_what_an_early_one_does(shape, nodes, turns, monkeypatch):
    """The turns go through three routers in turn. The cost is in bytes, messages, and turns that are looked at."""

    async def scenario(cluster):
        def counted(turn):
            cluster.traffic["looks"] += 1
            return tokens.fget(turn)

        tokens, costs = SessionTurn.tokens, []
        monkeypatch.setattr(SessionTurn, "tokens", property(counted))
        cluster.latency = 0  # so that no time passes, and there are no messages but the turns'
        await cluster.routers[0].open()
        await cluster.routers[0].turn("0000", output=range(2000))
        for number in range(1, turns):
            parent, params = SHAPES[shape](number)
            before = cluster.traffic.copy()
            await cluster.routers[number % 3].turn(f"{number:04}", f"{parent:04}", range(10), **params)
            costs.append(cluster.traffic - before)
        for kind in ("bytes", "messages", "looks"):
            early, late = (sum(cost[kind] for cost in part) for part in (costs[12:36], costs[-24:]))
            assert 0 < late <= 1.05 * early, kind
        assert max(cost["bytes"] for cost in costs[12:]) < 1500

    simulate(scenario, nodes, routers=3)


def test_a_session_with_one_replica_is_not_sent_again_and_again_to_a_full_node():
    async def scenario(cluster):
        (router,) = cluster.routers
        cluster.nodes[0].rpc_handler._store._bytes = session_store.MAX_BYTES
        await router.open()
        await router.turn("a", output=range(10_000))
        await router.turn("b", "a")
        cluster.traffic.clear()
        await router.turn("c", "b")
        assert cluster.traffic["bytes"] < 2000

    simulate(scenario, nodes=2)


def speak_whole_sessions_only(node):
    """As a node that knows only the first fields of each message."""
    serve = node.rpc_handler.serve

    def serve_plainly(event, routers, now):
        match event.message:
            case SyncSession(call, name, session, seconds, is_use):
                plain = SyncSession(call, name, session, seconds, is_use)
            case ListReplicas(call):
                plain = ListReplicas(call)
        answer = serve(Received(event.sender, plain), routers, now)[0].message
        if isinstance(answer, ReplicaList):
            return [Send(event.sender, ReplicaList(call, answer.opened))]
        return [Send(event.sender, SyncSessionReply(call, answer.session, answer.seconds, answer.is_full))]

    node.rpc_handler.serve = serve_plainly


def test_a_session_lives_through_an_upgrade_of_its_nodes():
    async def scenario(cluster):
        (router,), old = cluster.routers, cluster.nodes
        for node in old:
            speak_whole_sessions_only(node)
        for name in "ts":
            await router.open(name)
        await router.turn("0", output=[0])
        await router.close("t")
        assert cluster.holders("t") == []
        for number, node in enumerate(old, 1):
            await cluster.add(nodes=1)
            node.kill()
            assert await router.turn(str(number), str(number - 1), [number]) == list(range(number))
            await asyncio.sleep(2)
        assert await router.turn("last", "2") == [0, 1, 2]

    simulate(scenario, nodes=2)


def test_a_router_that_sends_whole_sessions_shares_them_with_others():
    async def scenario(cluster):
        (router,), (node,) = cluster.routers, cluster.nodes

        def share(session=None):
            return node.rpc_handler.serve(Received("old", SyncSession(0, "s", session, 60)), [], node.clock())[
                0
            ].message.session

        share(Session(1, 60, turns={"a": SessionTurn(None, 0, b"\1\0\0\0", b"")}))
        assert await router.turn("b", "a", [2]) == [1]
        assert list(share().turns) == ["a", "b"]
        share(replace(share(), is_closed=True))
        assert await status_of(router.turn("c", "b")) == 400

    simulate(scenario, nodes=1)
