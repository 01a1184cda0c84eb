"""The gauges that the endpoint picker of the Gateway API inference extension reads from each pod.

It reads one series of each, and by default looks for vLLM's names. So these have those names, and sum up the decode
nodes, as every sequence is on one of those from its arrival.
"""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from kvrelay.router.catalog import ModelCatalog
from kvrelay.router.served_model import ServedModel


def gateway_metrics(catalog: ModelCatalog, models: list[ServedModel]) -> Iterator[Metric]:
    """From the nodes' last reports. It asks no node, as the picker comes twenty times a second."""
    nodes = [node for model in models for node in model.answering if node.role != "prefill" and node.available]
    reports = [(node.report, node.record.fingerprint.page_size) for node in nodes if node.report]
    running = sum(report.queues.running for report, _ in reports)
    waiting = sum(report.sequences for report, _ in reports) - running
    tokens = sum(report.pages.total * size for report, size in reports)
    used = sum((report.pages.held + report.pages.quarantined) * size for report, size in reports)
    yield GaugeMetricFamily("vllm:num_requests_waiting", "Sequences that wait, also in a hand-off.", max(0, waiting))
    yield GaugeMetricFamily("vllm:num_requests_running", "Sequences that decode nodes are computing.", running)
    yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "The used share of their KV pools.", used / max(1, tokens))

    page_size = min((size for _, size in reports), default=1)
    sizes = {"block_size": str(page_size), "num_gpu_blocks": str(tokens // page_size)}
    yield _info("vllm:cache_config_info", "The size of those pools.", sizes, 1)
    adapters = {
        "max_lora": str(sum(max((node.adapters.slots for node in model.answering), default=0) for model in models)),
        "running_lora_adapters": ",".join(name for model in models for name in catalog.names_of(model)[1:]),
        "waiting_lora_adapters": "",
    }
    yield _info("vllm:lora_requests_info", "The loaded LoRA adapters, as of this time.", adapters, time.time())


def _info(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
