"""Starts a node: loads the model, warms up, registers, and steps until it has drained."""

import gc
import logging
import os
import signal
import socket

import torch

from kvrelay.checkpoint.config import read_config
from kvrelay.checkpoint.files import find_model, tokenizer_digest
from kvrelay.decode_node.role import DecodeRole
from kvrelay.engine.load import load_engine
from kvrelay.engine.sizing import choose_sizes
from kvrelay.kvcache.pool import PagePool
from kvrelay.net.sockets import Listener, new_incarnation
from kvrelay.node.loop import Role, StepLoop
from kvrelay.node.mailbox import Mailbox
from kvrelay.node.peers import Peers
from kvrelay.node.presence import Presence
from kvrelay.node.warm_up import warm_up
from kvrelay.prefill_node.role import PrefillRole
from kvrelay.protocol.addresses import is_wildcard, url
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, Region, RoleName
from kvrelay.scheduler.scheduler import Limits, Scheduler
from kvrelay.settings import NodeSettings
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import open_backend
from kvrelay.transfer.slot import SLOT_BYTES, SlotTable

log = logging.getLogger(__name__)


class Node:
    """All of a node that can be built without a socket."""

    def __init__(self, role: RoleName, settings: NodeSettings) -> None:
        dummy = settings.load_format == "dummy"
        folder = find_model(settings.model, weights=not dummy)
        config, tokenizer = read_config(folder), tokenizer_digest(folder)
        self.sizes = sizes = choose_sizes(settings, config)
        torch.set_num_threads(settings.threads or len(os.sched_getaffinity(0)))
        if sizes.device.type == "cuda":
            torch.cuda.set_device(sizes.device)

        self.backend = backend = open_backend(settings.transfer, BackendOptions(sizes.device))
        self.engine = engine = load_engine(folder, config, sizes, dummy, backend.allocate)
        limits = Limits(config.vocab_size, sizes.max_tokens, sizes.step_tokens, settings.reserved_decode_tokens)
        warm_up(engine.runner, sizes.pages, sizes.page_size, limits)

        slot_memory = backend.allocate(sizes.max_spans * SLOT_BYTES, torch.device("cpu"))
        slot_region = Region(slot_memory.data_ptr(), SLOT_BYTES, sizes.max_spans)
        self.rank = RankAddress(os.getpid(), backend.endpoint(), engine.regions, slot_region)
        dtype = str(sizes.dtype).removeprefix("torch.")
        self.fingerprint = Fingerprint(engine.weights_digest, tokenizer, dtype, sizes.page_size, backend.reach)

        self.scheduler = Scheduler(PagePool(sizes.pages, sizes.page_size, sizes.max_spans), limits)
        slots, page_bytes = SlotTable(slot_memory.numpy().data), sum(region.page_bytes for region in engine.regions)
        self.role: Role = (
            DecodeRole(self.scheduler, slots, page_bytes, settings.local_prefill_below)
            if role == "decode"
            else PrefillRole(self.scheduler, slots)
        )


def serve(
    role: RoleName,
    settings: NodeSettings,
    http: socket.socket,
    bootstrap_url: str,
    advertise_host: str | None,
    node_id: str | None,
) -> None:
    presence = Presence(http, bootstrap_url)
    node, incarnation = Node(role, settings), new_incarnation()
    host, http_port = http.getsockname()[:2]
    advertised = advertise_host or (socket.gethostname() if is_wildcard(host) else host)
    listener = Listener(incarnation, host)
    mailbox = Mailbox(incarnation, listener, node.backend, node.rank)
    record = NodeRecord(
        id=node_id or f"{role}-{incarnation[:6]}",
        incarnation=incarnation,
        role=role,
        address=url("tcp", advertised, listener.port),
        url=url("http", advertised, http_port),
        fingerprint=node.fingerprint,
        max_tokens=node.sizes.max_tokens,
        ranks=(node.rank,),
    )

    def drain(*_: object) -> None:
        node.role.draining = True
        mailbox.wake()

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    gc.freeze()  # a full collection over all that torch has imported would stall every stream
    presence.join(record, Peers(record, node.backend.has_exited, mailbox.post))
    pool_tokens = node.scheduler.pool.capacity
    log.info("ready on %s in %s, with KV for %d tokens", node.sizes.device, node.fingerprint.kv_dtype, pool_tokens)
    StepLoop(node.role, node.scheduler, node.engine.runner, mailbox).run()
    mailbox.close()
    presence.leave()
