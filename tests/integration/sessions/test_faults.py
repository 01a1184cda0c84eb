"""A closed session never returns, and an open one is not lost without need, whatever happens to the parts."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from kvrelay.bootstrap import store
from kvrelay.protocol import sessions
from kvrelay.protocol.errors import RequestError
from kvrelay.router.generation.sessions import SessionParams
from tests.integration.sessions.cluster import Node, Router, simulate, status_of

LONG = 12  # seconds, after which a silent node has left the directory and is forgotten


async def begin(cluster, name="s"):
    router = cluster.routers[0]
    await router.open(name)
    await router.turn("a", output=[1], name=name)
    return router, cluster.holders(name)


def each(parts, action):
    for part in parts:
        getattr(part, action)()


async def restart_routers(cluster):
    each(cluster.routers, "kill")
    return (await cluster.add(routers=1))[0]


@pytest.mark.parametrize("restarts", ["", "router", "bootstrap", "router bootstrap"])
@pytest.mark.parametrize("seconds_before_the_kill", [0, 4])
@pytest.mark.parametrize("nodes", [1, 3])
def test_frozen_holders_do_not_bring_a_closed_session_back(nodes, seconds_before_the_kill, restarts):
    async def scenario(cluster):
        router, holders = await begin(cluster)
        each(holders, "freeze")
        (other,) = [node for node in cluster.nodes if node not in holders] or await cluster.add(nodes=1)
        await asyncio.sleep(LONG)
        await router.close()
        if "bootstrap" in restarts:
            cluster.restart_bootstrap()
        if "router" in restarts:
            router = await restart_routers(cluster)
        each(holders, "resume")
        await asyncio.sleep(seconds_before_the_kill)
        other.kill()
        assert await status_of(router.turn("b", "a")) in (400, 503)
        await asyncio.sleep(LONG)
        assert await status_of(router.turn("b", "a")) == 400
        await router.open()
        assert (await status_of(router.turn("b", "a")), await router.turn("a")) == (400, [])

    simulate(scenario, nodes)


@pytest.mark.parametrize("close_first", [False, True])
def test_a_new_owner_gets_no_old_history_though_its_own_holders_die(close_first):
    async def scenario(cluster):
        router, holders = await begin(cluster)
        router.wall_clock_error -= 10**15
        cluster.cut(holders, set(cluster.parts).difference(holders))
        await asyncio.sleep(LONG)
        if close_first:
            await router.close()
        await router.open()
        each(set(cluster.nodes).difference(holders), "kill")
        cluster.heal()
        await asyncio.sleep(2 * LONG)
        assert await status_of(router.turn("b", "a")) == 400

    simulate(scenario, nodes=4)


def test_a_router_that_is_cut_off_with_the_holders_serves_no_closed_session():
    async def scenario(cluster):
        first, holders = await begin(cluster)
        second = cluster.routers[1]
        cluster.cut([first, *holders], set(cluster.parts).difference([first, *holders]))
        await second.close()
        assert [await status_of(call()) for call in (lambda: first.turn("b", "a"), first.open)] == [503, 503]
        cluster.heal()
        await asyncio.sleep(LONG)
        assert await status_of(first.turn("b", "a")) == 400

    simulate(scenario, routers=2)


def test_a_close_waits_for_the_leases_that_an_earlier_bootstrap_server_gave():
    async def scenario(cluster):
        first, holders = await begin(cluster)
        cluster.restart_bootstrap()
        second = Router(cluster)
        cluster.cut(holders, [second, cluster.bootstrap])
        await second.close()
        assert await status_of(first.turn("b", "a")) != 200

    simulate(scenario)


def test_a_router_that_alone_has_lost_the_bootstrap_server_closes_nothing():
    async def scenario(cluster):
        blind = cluster.routers[1]
        cluster.cut([blind], [cluster.bootstrap])
        await cluster.add(nodes=2)
        await begin(cluster)
        assert await status_of(blind.close()) == 503

    simulate(scenario, nodes=1, routers=2)


def test_a_close_whose_router_freezes_halfway_starts_again():
    async def scenario(cluster):
        router, _ = await begin(cluster)
        closing = router.close()
        await asyncio.sleep(0)
        router.freeze()
        await asyncio.sleep(2 * sessions.CLOSE_SECONDS)
        router.asked.clear()
        router.resume()
        await closing
        told = {node for node, message in router.asked if getattr(message, "survivor", None) is not None}
        assert told == set(cluster.nodes)

    simulate(scenario)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_router_that_was_away_with_all_of_its_nodes_does_not_vouch_for_them(is_frozen):
    async def scenario(cluster):
        first, holders = await begin(cluster)
        second, other = Router(cluster), Node(cluster)
        if is_frozen:
            each([first, *holders], "freeze")
        else:
            cluster.cut([first, *holders], [second, other, cluster.bootstrap])
        await asyncio.sleep(LONG)
        await second.close()
        await asyncio.sleep(5 * LONG)
        each([second, other], "kill")
        if is_frozen:
            cluster.restart_bootstrap()
        cluster.heal()
        cluster.cut([first], [cluster.bootstrap])  # the node is back in the directory before the router is
        each(cluster.parts, "resume")
        await asyncio.sleep(LONG)
        cluster.heal()
        await asyncio.sleep(LONG)
        assert await status_of(first.turn("b", "a")) == 400

    simulate(scenario, nodes=1)


def test_a_close_is_not_forgotten_among_many(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_TOMBSTONES", 4)

    async def scenario(cluster):
        router, holders = await begin(cluster)
        each(holders, "freeze")
        await asyncio.sleep(LONG)
        for name in "s12345":
            await router.close(name)
        each(holders, "resume")
        await asyncio.sleep(LONG)
        assert (await status_of(router.turn("b", "a")), cluster.holders()) == (400, [])

    simulate(scenario)


def test_a_purge_reaches_holders_that_are_away():
    async def scenario(cluster):
        router, holders = await begin(cluster)
        cluster.cut(holders, set(cluster.parts).difference(holders))
        await router.start(router.sessions.close_all())
        cluster.heal()
        await asyncio.sleep(LONG)
        assert (await status_of(router.turn("b", "a")), cluster.holders()) == (400, [])

    simulate(scenario)


@pytest.mark.parametrize("seed", range(3))
def test_of_routers_that_open_one_id_at_once_one_succeeds(seed):
    async def scenario(cluster):
        calls = [router.open() for router in cluster.routers]
        assert sorted([await status_of(call) for call in calls]) == [200, 400, 400]
        await cluster.routers[0].turn("a", output=[1])
        assert await cluster.routers[1].turn("b", "a") == [1]

    simulate(scenario, nodes=4, routers=3, seed=seed)


@pytest.mark.parametrize("deaths", [1, 2, 3])
def test_sessions_are_closed_and_opened_right_after_nodes_have_died(deaths):
    async def scenario(cluster):
        router, _ = await begin(cluster)
        each(cluster.nodes[:deaths], "kill")
        Node(cluster)
        await router.close()
        await router.open()
        assert await router.turn("a") == []

    simulate(scenario)


async def holders_freeze_while_another_session_closes(cluster):
    each(holders := cluster.holders(), "freeze")
    await asyncio.sleep(LONG)
    await cluster.routers[0].close("other")
    each(holders, "resume")


async def every_node_freezes_and_the_router_restarts(cluster):
    each(cluster.nodes, "freeze")
    await asyncio.sleep(LONG)
    await restart_routers(cluster)
    each(cluster.nodes, "resume")


async def every_part_freezes(cluster):
    each(cluster.parts, "freeze")
    await asyncio.sleep(LONG)
    each(cluster.parts, "resume")


async def the_bootstrap_server_is_down_for_long(cluster):
    cluster.bootstrap.kill()
    await asyncio.sleep(5 * LONG)
    cluster.restart_bootstrap()


async def a_holder_dies_while_no_router_runs(cluster):
    each([*cluster.routers, cluster.holders()[0]], "kill")
    await asyncio.sleep(LONG)
    await cluster.add(routers=1)


async def memory_is_released_and_resumed(cluster):
    for _ in range(2):
        each(cluster.nodes, "release_memory")
        await asyncio.sleep(1.5)


async def both_holders_drain_at_once(cluster):
    for node in (holders := cluster.holders()):
        node.is_draining = True
    await asyncio.sleep(6)
    assert all(node.is_dead for node in holders)


@pytest.mark.parametrize(
    "event",
    [
        holders_freeze_while_another_session_closes,
        every_node_freezes_and_the_router_restarts,
        every_part_freezes,
        the_bootstrap_server_is_down_for_long,
        a_holder_dies_while_no_router_runs,
        memory_is_released_and_resumed,
        both_holders_drain_at_once,
    ],
)
def test_an_open_session_survives(event):
    async def scenario(cluster):
        await begin(cluster)
        await event(cluster)
        for rid, seconds in [("b", 2), ("c", 2 * LONG)]:
            await asyncio.sleep(seconds)
            assert await cluster.routers[0].turn(rid, "a") == [1]

    simulate(scenario)


@pytest.mark.parametrize("leaving", ["holder dies", "holder drains", "other dies"])
@pytest.mark.parametrize(("ending", "seconds"), [("stop", -1), ("stop", 0), ("stop", LONG), ("kill", 8)])
def test_a_node_may_go_while_the_bootstrap_server_is_away(ending, seconds, leaving):
    """`seconds` pass from the server's end to the node's."""

    async def scenario(cluster):
        router, holders = await begin(cluster)
        await begin(cluster, "closed")
        await router.close("closed")
        node = holders[0] if "holder" in leaving else next(each for each in cluster.nodes if each not in holders)
        leave = node.kill if "dies" in leaving else partial(setattr, node, "is_draining", True)
        cluster.loop.call_later(1 + seconds, leave)
        cluster.loop.call_later(1, getattr(cluster.bootstrap, ending))
        await asyncio.sleep(5 * LONG)
        assert node.is_dead
        cluster.restart_bootstrap()
        await cluster.add(routers=1)
        await asyncio.sleep(LONG)
        assert [await each.turn(each.name, "a") for each in cluster.routers] == [[1], [1]]
        assert await status_of(router.turn("b", "a", name="closed")) == 400

    simulate(scenario)


@pytest.mark.parametrize("is_seen_again", [False, True])
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_close_after_an_outage_holds_though_its_only_node_and_the_server_then_die(ending, is_seen_again):
    async def scenario(cluster):
        first, holders = await begin(cluster)
        second, (other,) = cluster.routers[1], set(cluster.nodes).difference(holders)
        getattr(cluster.bootstrap, ending)()
        await asyncio.sleep(LONG)
        cluster.restart_bootstrap()
        cluster.cut(holders, [second, cluster.bootstrap])
        cluster.cut([first], [other if is_seen_again else cluster.bootstrap])
        await asyncio.sleep(LONG)
        await second.close()
        each([second, other, cluster.bootstrap], "kill")
        await asyncio.sleep(LONG)
        cluster.restart_bootstrap()
        await asyncio.sleep(2 * LONG)
        assert await status_of(first.turn("b", "a")) == 400

    simulate(scenario, routers=2)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_close_just_before_an_outage_holds_though_its_only_node_dies_in_it(ending):
    async def scenario(cluster):
        first, holders = await begin(cluster)
        second, (other,) = cluster.routers[1], set(cluster.nodes).difference(holders)
        cluster.cut(holders, [second, cluster.bootstrap])
        await second.close()
        second.kill()
        getattr(cluster.bootstrap, ending)()
        await asyncio.sleep(7)
        other.kill()
        await asyncio.sleep(LONG)
        cluster.restart_bootstrap()
        await asyncio.sleep(2 * LONG)
        assert await status_of(first.turn("b", "a")) == 400

    simulate(scenario, routers=2)


def test_sessions_work_while_the_bootstrap_server_is_down():
    async def scenario(cluster):
        router, _ = await begin(cluster)
        cluster.bootstrap.kill()
        await begin(cluster, "new")
        await asyncio.sleep(LONG)
        assert [await router.turn("b", "a", name=name) for name in ("s", "new")] == [[1], [1]]
        await router.close()
        assert await status_of(router.turn("c", "a")) == 400
        await begin(cluster)

    simulate(scenario)


class RandomRun:
    """Clients use two ids through any router, while parts freeze, die, start and are cut off."""

    def __init__(self, cluster):
        self.cluster, self.rng, self.tally, self.numbers = cluster, cluster.rng, Counter(), count(1)
        self.seen, self.ended = defaultdict(set), defaultdict(set)  # generations, by id
        self.opening = Counter()  # calls under way, by id and router
        self.histories = defaultdict(dict)  # by id and rid
        self.is_split, self.wrong = False, []

    async def run(self, steps):
        cluster, rng = self.cluster, self.rng
        cluster.latency = rng.choice([0.001, 0.3, 1])
        watching = asyncio.create_task(self._watch_for_a_split())
        for _ in range(steps):
            if rng.random() < 0.45:
                self._disturb()
            for _ in range(rng.randrange(3)):
                if routers := [router for router in cluster.routers if not router.is_frozen]:
                    router = rng.choice(routers)
                    router.start(self._call(router, rng.choice("st")))
            await asyncio.sleep(rng.choice([0, 0.1, 0.5, 2, 7]))
        cluster.latency = 0.001
        self._recover()
        await asyncio.sleep(LONG)
        for name in "st":
            for router in cluster.routers:
                await router.start(self._turn(router, name))
        await asyncio.sleep(2 * LONG)
        watching.cancel()
        assert not self.wrong
        router = cluster.routers[0]
        await router.close()
        await router.open()
        assert await router.turn("a") == []
        return self.tally + Counter(splits=self.is_split)

    def _disturb(self):
        cluster, rng = self.cluster, self.rng
        parts = [part for part in cluster.parts if not part.is_dead]
        holders, some = cluster.holders(rng.choice("st")), rng.sample(parts, min(len(parts), rng.randint(1, 2)))
        others = [node for node in cluster.nodes if node not in holders]
        match rng.randrange(13):
            case 0 | 1:
                each(rng.choice([holders, holders, some]), "freeze")
            case 2:
                side = holders + rng.choice([[], some])
                cluster.cut(side, [part for part in parts if part not in side])
            case 3:
                cluster.cut(rng.choice([holders, some]), rng.sample(parts, len(parts) // 2))
            case 4 | 5:
                each(rng.choice([others, some[:1], holders[:1]]), "kill")
            case 6:
                cluster.restart_bootstrap()
            case 7:
                each(cluster.routers[:-1], "kill")
                Router(cluster)
            case 8 if len(cluster.nodes) < 5:
                Node(cluster)
            case 9 if running := [node for node in cluster.nodes if not node.is_frozen]:
                node = rng.choice(running)
                node.is_draining = rng.random() < 0.5
                node.release_memory()
            case 10:
                each([cluster.bootstrap], rng.choice(["stop", "kill"]))
            case _:
                self._recover()

    def _recover(self):
        cluster = self.cluster
        cluster.heal()
        each(cluster.parts, "resume")
        if cluster.bootstrap.is_dead:
            cluster.restart_bootstrap()
        if all(node.is_draining for node in cluster.nodes):
            Node(cluster)
        if not cluster.routers:
            Router(cluster)

    async def _watch_for_a_split(self):
        """A router without the directory, which knows none of the nodes that are in it, has a cluster of its own."""
        cluster = self.cluster
        while True:
            await asyncio.sleep(0.25)
            if not cluster.bootstrap.is_frozen and (listed := cluster.bootstrap.records.keys()):
                for router in cluster.routers:
                    known = router.registry.nodes
                    is_serving = known and not router.is_frozen and not any(node.lost for node in known.values())
                    if is_serving and not cluster.reaches_bootstrap(router) and listed.isdisjoint(known):
                        self.is_split = True

    async def _call(self, router, name):
        call = self.rng.choices(["turn", "open", "close", "purge"], [8, 5, 3, 0.3])[0]
        if call == "turn":
            return await self._turn(router, name)
        names = "st" if call == "purge" else name
        earlier = {each: self._opened_so_far(each) for each in names}
        self.opening[name, router] += call == "open"
        try:
            with suppress(RequestError):
                if call == "open":
                    await router.sessions.open(name, self.rng.choice([3, 600, 600]))
                else:
                    await (router.sessions.close([name]) if call == "close" else router.sessions.close_all())
                self.tally[call] += 1
                for each, generations in earlier.items():
                    self.ended[each] |= generations
                    self.tally["missed"] += bool(generations & self._generations(each))
        finally:
            self.opening[name, router] -= call == "open"

    def _opened_so_far(self, name):
        """A session that is still being opened may count as opened later."""
        if not any(self.opening[name, router] for router in self.cluster.routers):
            self.seen[name] |= self._generations(name)
        return set(self.seen[name])

    def _generations(self, name):
        copies = (node.rpc_handler._store._open.get(name) for node in self.cluster.nodes)
        return {copy.tree.opened for copy in copies if copy}

    async def _turn(self, router, name):
        ended, histories, token = set(self.ended[name]), self.histories[name], next(self.numbers)
        after = self.rng.choice([None, *list(histories)[-2:]])
        with suppress(RequestError):
            branch = await router.sessions.branch(SessionParams(name, after), [str(token)])
            if branch.history != histories.get(after, []) or (branch.change.opened in ended and not self.is_split):
                self.wrong.append((self.cluster.loop.time(), router, name, branch))
            self.tally["turn"] += 1
            await asyncio.sleep(self.rng.choice([0, 0, 3]))
            histories[str(token)] = [*branch.history, token]
            await router.prepare_commit(branch, str(token), [token])()


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 600), marks=pytest.mark.long)])
def test_no_order_of_events_brings_a_closed_session_back(seeds, monkeypatch):
    tally = Counter()
    for seed in seeds:
        print(f"seed {seed}")
        monkeypatch.setattr(sessions, "MAX_TOMBSTONES", [1, 100][seed % 2])
        monkeypatch.setattr(store, "MAX_DEPARTURES", [1, 100, 100][seed % 3])
        tally += simulate(lambda cluster: RandomRun(cluster).run(50), 1 + seed % 5, 2, seed)
    assert min(tally["turn"], tally["open"], tally["close"]) > 2 * len(seeds), tally
    assert tally["missed"] > len(seeds) / 8 > tally["splits"], tally
