import asyncio
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from kvrelay.protocol.desired_state import LoraAdapter
from tests.support.bootstrap import Member, Replica
from tests.support.cluster import eventually
from tests.support.etcd import Etcd


def adding(name):
    return lambda desired_state: replace(
        desired_state, adapters=desired_state.adapters | {name: LoraAdapter("/path", name)}
    )


async def add(members, names):
    await asyncio.gather(
        *(each.client.change_desired_state(adding(name)) for each, name in zip(members, names, strict=True))
    )


@pytest.mark.parametrize("store", ["memory", pytest.param("etcd", marks=pytest.mark.long)])
def test_no_change_is_lost_to_another_or_with_the_store(store, tmp_path):
    def start(stack, ports):
        flags = {"etcd": stack.enter_context(Etcd(tmp_path / str(ports))).url} if store == "etcd" else {}
        return [stack.enter_context(Replica(port, **flags)).wait() for port in ports]

    with ExitStack() as outer:
        with ExitStack() as stack:
            replicas = start(stack, [None] * (2 if store == "etcd" else 1))
            members = [outer.enter_context(Member(replica.url)) for replica in (replicas[0], replicas[-1])]
            asyncio.run(add(members, "ab"))
            eventually(lambda: all(member.client.desired_state.adapters.keys() == {"a", "b"} for member in members))

        replicas = start(outer, [replica.port for replica in replicas])
        newcomer = outer.enter_context(Member(replicas[-1].url))
        asyncio.run(add([newcomer], "c"))
        eventually(lambda: all(each.client.desired_state.adapters.keys() == {*"abc"} for each in (*members, newcomer)))


@pytest.mark.parametrize("store", ["memory", pytest.param("etcd", marks=pytest.mark.long)])
def test_each_model_has_its_own_nodes_and_desired_state(store, tmp_path):
    def start(stack):
        return stack.enter_context(Replica(**flags)).wait()

    def join(stack, replica):
        return {model: stack.enter_context(Member(replica.url, f"of {model}", model)) for model in models}

    models = "", "a", "org/nodes"
    with ExitStack() as outer:
        etcd = store == "etcd" and outer.enter_context(Etcd(tmp_path / "etcd"))
        flags = {"etcd": etcd.url} if etcd else {"state_file": tmp_path / "state"}
        with ExitStack() as stack:
            members = join(stack, start(stack))
            asyncio.run(add(members.values(), "xyz"))
            for model, member in members.items():
                member.sees(f"of {model}")
                assert not member.dropped
            eventually(lambda: {card.name for card in members[""].client.cards} == {"a", "org/nodes"})
            members["a"].leave()
            eventually(lambda: {card.name for card in members[""].client.cards} == {"org/nodes"})

        members = join(outer, start(outer))  # no client is left that could restore a state
        eventually(
            lambda: [[*each.client.desired_state.adapters] for each in members.values()] == [["x"], ["y"], ["z"]]
        )
