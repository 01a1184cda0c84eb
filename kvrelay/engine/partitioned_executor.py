"""The executor of a shared node that divides the GPU's SMs between its phases, with CUDA green contexts.

For each partition, decode steps have a stream and CUDA graphs of their own, as a graph keeps the SMs of the stream that
it was captured on. The prefill lane's chunks are launched eagerly on the other stream, by another thread.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.engine.batch import StagedStep
from kvrelay.engine.cuda_graphs import CudaGraphRunner, decode_graph_sizes, warm_up_eager_steps
from kvrelay.engine.devices import confined_to, sm_count
from kvrelay.engine.executor import GpuExecutor, init_launcher_thread, launch_on
from kvrelay.engine.kernels.attention.backend import TritonAttention
from kvrelay.engine.layers.decoder import Decoder
from kvrelay.engine.layers.moe import ExpertLoadCounter
from kvrelay.engine.model_forward import BandCallback
from kvrelay.engine.model_runner import ModelRunner, PendingResult
from kvrelay.engine.models import Model
from kvrelay.engine.sizing import MIN_DECODE_SMS
from kvrelay.scheduler.prefill_lane import MAX_PARTITION_ROWS, lane_tokens
from kvrelay.scheduler.step import SmPartition, StepPlan, StepResult, is_for_lane

log = logging.getLogger(__name__)

_SM_GROUP = 8  # Hopper hands out its SMs in multiples of this


class GreenStreams(NamedTuple):
    decode: torch.cuda.Stream
    prefill: torch.cuda.Stream


def suits_prefill_lane(model: Model) -> bool:
    """Whether a chunk and a decode step can run at once. Other kinds of layer have buffers that both would write."""
    has_plain_layers = {type(each) for each in model.metadata_builders} <= {TritonAttention, ExpertLoadCounter}
    return has_plain_layers and type(model).forward is Decoder.forward and model.config.head == "tokens"


class PartitionedExecutor(GpuExecutor):
    """A `GpuExecutor` that also takes steps with a `Span.partition`. A lane's chunks keep their order among themselves.

    `partitions` is empty if the driver or a kernel refuses them.
    """

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        device, self._last_stream = runner.sizes.device, self._stream
        self._lane_runner = runner.for_prefill_lane()
        self._lane_launcher = ThreadPoolExecutor(1, "lane", init_launcher_thread, (device, torch.get_num_threads()))
        self._lane_waiter = ThreadPoolExecutor(1, "lane-step", torch.cuda.set_device, (device,))
        self._replays: dict[SmPartition | None, Callable[[StagedStep], Tensor | None]] = {
            None: runner.forwards[0].replay_graph
        }
        torch.cuda.synchronize()  # the lane's buffers have been filled on the default stream
        try:
            self._streams = green_streams(device)
            for partition in self._streams:
                self._launcher.submit(self._capture_decode_steps, partition).result()
                self._lane_launcher.submit(self._warm_up_lane, partition).result()
        except (ImportError, RuntimeError) as error:
            log.warning("cannot partition the SMs, so prompts get only chunks of mixed steps: %s", error)
            self._streams = {}
        self.partitions = tuple(self._streams)

    def launch(self, plan: StepPlan, on_bands: BandCallback | None = None) -> Future[StepResult]:
        if not (is_for_lane(plan) and (partition := plan[0].partition)):
            return super().launch(plan, on_bands)
        done, stream = Future[StepResult](), partial(self._after_host_copies, self._streams[partition].prefill)
        self._lane_launcher.submit(
            launch_on, stream, partial(self._run_chunks, plan, partition), self._lane_waiter, done
        )
        return done

    def _next_stream(self, plan: StepPlan | None) -> torch.cuda.Stream:
        """Work between steps stays on the stream of the step before it."""
        stream = self._last_stream
        if plan:
            partition = plan[0].partition
            stream = self._streams[partition].decode if partition else self._stream
            self._runner.forwards[0].replay_graph = self._replays[partition]
        if stream is not self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        return self._after_host_copies(stream)

    def _after_host_copies(self, stream: torch.cuda.Stream) -> torch.cuda.Stream:
        """Leaves an idle default stream alone, as it may share a hardware queue with the lane's long chunks."""
        if not self._default_stream.query():
            stream.wait_stream(self._default_stream)
        return stream

    def _run_chunks(self, plan: StepPlan, partition: SmPartition) -> PendingResult:
        with confined_to(partition.prefill_sms):
            return self._lane_runner.run_step(plan, None)

    @torch.inference_mode()
    def _capture_decode_steps(self, partition: SmPartition) -> None:
        [forward], sizes, stream = self._runner.forwards, self._runner.sizes, self._streams[partition].decode
        graph_sizes = decode_graph_sizes(range(1, min(MAX_PARTITION_ROWS, sizes.max_spans) + 1))
        with torch.cuda.stream(stream):
            self._replays[partition] = CudaGraphRunner(forward.forward, forward.packer, sizes, graph_sizes).replay
        stream.synchronize()

    @torch.inference_mode()
    def _warm_up_lane(self, partition: SmPartition) -> None:
        sizes = replace(self._runner.sizes, step_tokens=lane_tokens(self._runner.sizes.step_tokens))
        stream = self._streams[partition].prefill
        with torch.cuda.stream(stream), confined_to(partition.prefill_sms):
            warm_up_eager_steps(self._lane_runner.forwards[0], sizes)
        stream.synchronize()


@cache
def green_streams(device: torch.device) -> dict[SmPartition, GreenStreams]:
    """The streams of each partition, from the fewest SMs for decode. They last as long as the process.

    Prefill gets whole groups of SMs, in which cuBLAS can launch its clusters, and decode gets the rest.
    """
    from cuda.bindings import driver  # it comes with torch's CUDA build

    handle = _call(driver.cuDeviceGet, device.index)[0]
    [all_sms] = _call(driver.cuDeviceGetDevResource, handle, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)

    def stream_on(sms: Any) -> torch.cuda.Stream:
        [description] = _call(driver.cuDevResourceGenerateDesc, [sms], 1)
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM.value
        [context] = _call(driver.cuGreenCtxCreate, description, handle, flags)
        [stream] = _call(driver.cuGreenCtxStreamCreate, context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value, 0)
        return torch.cuda.ExternalStream(int(stream), device)

    split, streams = partial(_call, driver.cuDevSmResourceSplitByCount, 1, all_sms, 0), {}
    for least in MIN_DECODE_SMS:
        [prefill], _, decode = split((sm_count(device) - least) // _SM_GROUP * _SM_GROUP)
        partition = SmPartition(int(decode.sm.smCount), int(prefill.sm.smCount))
        streams[partition] = GreenStreams(stream_on(decode), stream_on(prefill))
    return streams


def _call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Calls the CUDA driver, and returns the results that follow its status."""
    status, *results = function(*arguments)
    if status.value:
        raise RuntimeError(f"{function.__name__} has failed with {status.name}")
    return list(results)
