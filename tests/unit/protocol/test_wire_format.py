"""Release 71d03c9 and this one must understand each other, so tags, field order and encoded names are fixed.

`wire_71d03c9.txt` has a line for each struct of that release: its name, its tag, its encoding, and its fields.
"""

import pkgutil
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

from kvrelay import protocol
from kvrelay.protocol.messages import RefusalStatus

RELEASED = [line.split() for line in Path(__file__).with_name("wire_71d03c9.txt").read_text().splitlines()]

# Names that are not on the wire: those of structs without a tag, and those of the fields of arrays.
RENAMED_STRUCTS = {
    "Adapter": "LoraAdapter",
    "Batch": "KvEventBatch",
    "Details": "AuxOutputs",
    "Extras": "SequenceOptions",
    "Guesses": "SpecStats",
    "Piece": "MediaPiece",
    "Profiled": "ProfileResult",
    "Queues": "QueueLengths",
    "Sampling": "SamplingParams",
    "Shaping": "LogitsProcessorParams",
    "Standing": "NodeStatus",
    "Taken": "WeightWriteResult",
    "Timing": "AttemptTiming",
    "Transfers": "TransferHistogram",
    "Turn": "SessionTurn",
    "Update": "SequenceUpdate",
    "Wanted": "OutputOptions",
    "Weights": "WeightsVersion",
    "Wishes": "DesiredState",
}
RENAMED_FIELDS = {
    "deed": "rank_command",
    "details": "aux_outputs",
    "extras": "options",
    "follows": "reconciles",
    "guesses": "spec_stats",
    "holds": "blocks_admission",
    "hopeless": "is_permanent",
    "if_spent": "only_if_needed",
    "spent": "needs_restart",
    "standing": "status",
    "tail": "state_pages",
    "ticket": "lock_id",
    "wishes": "desired_state",
}


@pytest.fixture(scope="module")
def structs():
    """By tag, or by name if there is none."""
    modules = [import_module(f"{protocol.__name__}.{each.name}") for each in pkgutil.iter_modules(protocol.__path__)]
    values = (value for module in modules for value in vars(module).values())
    found = {value for value in values if isinstance(value, type) and msgspec.Struct in value.__mro__[1:]}
    by_key = {struct.__struct_config__.tag or struct.__name__: struct for struct in found}
    assert len(by_key) == len(found), "two structs have one tag"
    return by_key


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line[0])
def test_a_released_struct_keeps_its_tag_and_fields_and_gains_only_optional_ones(structs, line):
    name, tag, encoding, *released = line
    struct = structs[RENAMED_STRUCTS.get(name, name) if tag == "-" else tag]
    config, fields = struct.__struct_config__, msgspec.structs.fields(struct)
    if encoding == "array":
        released = [RENAMED_FIELDS.get(field, field) for field in released]

    assert (config.tag or "-", "array" if config.array_like else "map") == (tag, encoding)
    assert [field.encode_name for field in fields[: len(released)]] == released
    assert not any(field.required for field in fields[len(released) :])


def test_refusals_keep_their_numbers():
    assert {status.name: msgspec.json.encode(status) for status in RefusalStatus} == {
        "INVALID": b"400",
        "HELD": b"423",
        "QUEUE_FULL": b"429",
        "FAILED": b"502",
        "LEAVING": b"503",
        "QUARANTINED": b"507",
    }
