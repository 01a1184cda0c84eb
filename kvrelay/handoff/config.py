"""The settings of a node's hand-offs."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class HandoffConfig:
    checksum: bool
    silence_seconds: float  # for a peer to answer
    quarantine_seconds: float  # after which pages count as stuck
    quarantine_limit: float  # the share of the pages, or of the slots, that may be stuck
    fetches: bool = True  # whether the node offers its cached prefixes to prefill nodes, and takes such offers
