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
