"""Sends a trainer's tensors as one version, a bucket at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from kvrelay.client.connection import GRACE_SECONDS, Connection, ControlError, Json
from kvrelay.client.opening import abandon, begin
from kvrelay.client.tensors import Bucket, buckets, is_sharded, outline, whole
from kvrelay.client.trainers import Trainers, all_ranks

Deliver = Callable[[Bucket, Json], Any]  # given whole tensors, and the update's options

_OF_THE_WHOLE = "weight_version", "abort_all_requests"


def push(connection: Connection, tensors: Bucket, bucket_bytes: float, deliver: Deliver, options: Json) -> Any:
    """Sends tensors as one weight version, a bucket at a time.

    With DTensors every rank of the trainer calls this. All of them gather, and only rank 0 keeps and sends the result.
    """

    def send(bucket: Bucket, fields: Json) -> Any:
        gathered = [(name, each) for name, tensor in bucket for each in [whole(tensor)] if trainers.is_first]
        return trainers.first(partial(deliver, gathered, fields))

    if bucket_bytes <= 0:
        raise ControlError(f"`bucket_bytes` must be above 0, not {bucket_bytes}")
    run = connection.background.run
    parts, seconds = buckets(tensors, bucket_bytes), connection.control_seconds(options) + GRACE_SECONDS
    with all_ranks(seconds) if is_sharded(tensors) else nullcontext(Trainers()) as trainers:
        update_id = trainers.first(lambda: options["update_id"])  # only rank 0 knows of an open update
        if update_id or len(parts) == 1:
            return [send(bucket, options) for bucket in parts][-1]
        update_id = trainers.first(lambda: run(begin(connection, options | outline(tensors))))["update_id"]
        begun = {"update_id": update_id}
        try:
            for bucket in parts:
                send(bucket, {name: value for name, value in options.items() if name not in _OF_THE_WHOLE} | begun)
        except BaseException:
            if trainers.is_first:
                run(abandon(connection, update_id))
            raise
        return trainers.first(lambda: run(connection.control("/end_weight_update", begun)))
