"""The alert rules and Grafana's queries, as Prometheus's own `promtool` evaluates them on made-up series."""

import shutil
import subprocess

import pytest
import yaml

from tests.support.monitoring import FILES, RULES, TARGETS

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")

DECODE, PREFILL = 'node="d",role="decode"', 'node="p",role="prefill"'
ON, OFF, BUSY, SOME = "1x120", "0x120", "0+600x120", "0+100x120"  # a value for each minute
BURST, ENDS = "0x17 500x103", "1x10 0x110"
READY_PREFILL = 'nodes{role="prefill",state="ready"}'
FAILED, QUARANTINED = f"num_transfer_failed_reqs_total{{{DECODE}}}", f'pages{{{DECODE},state="quarantined"}}'
COLOCATED = {
    'nodes{role="decode",state="ready"}': ON,
    'nodes{role="decode",state="lost"}': OFF,
    READY_PREFILL: OFF,
    'num_requests_total{status="200"}': BUSY,
    'num_requests_total{status="400"}': SOME,
    'per_stage_req_latency_seconds_count{stage="queue"}': BUSY,
    "local_retries_total{}": OFF,
    "rested_total{}": OFF,
    "directory_ready{}": ON,
    f"partners{{{DECODE}}}": OFF,
    f"fallbacks_total{{{DECODE}}}": OFF,
    f"kv_transfer_latency_ms_count{{{DECODE}}}": OFF,
    f'fault_injection{{{DECODE},faults=""}}': OFF,
    FAILED: OFF,
    QUARANTINED: OFF,
}
SPLIT = COLOCATED | {
    READY_PREFILL: ON,
    f"partners{{{DECODE}}}": ON,
    f"partners{{{PREFILL}}}": ON,
    f"kv_transfer_latency_ms_count{{{DECODE}}}": BUSY,
}
CASES = {  # the series, and the one alert that fires after 20 minutes
    "split": (SPLIT, None),
    "colocated": (COLOCATED | {"local_retries_total{}": SOME}, None),
    "colocated beside a split cluster": (COLOCATED | {f'partners{{{PREFILL},namespace="other"}}': ON}, None),
    "a burst": (SPLIT | dict.fromkeys([FAILED, "rested_total{}", 'num_requests_total{status="503"}'], BURST), None),
    "a short quarantine": (SPLIT | {QUARANTINED: "0x17 1x4 0x100"}, None),
    "no decode node": (SPLIT | {'nodes{role="decode",state="ready"}': ENDS}, "NoDecodeNode"),
    "no router": (SPLIT | {each: "0x10 stale" for each in SPLIT if each.startswith("nodes")}, "NoRouter"),
    "503s": (SPLIT | {'num_requests_total{status="503"}': SOME}, "RequestsFailing"),
    "429s": (SPLIT | {'num_requests_total{status="429"}': SOME}, "Overloaded"),
    "another fingerprint": (SPLIT | {f"partners{{{PREFILL}}}": OFF}, "NodeUnpaired"),
    "prefill nodes leave": (COLOCATED | {READY_PREFILL: ENDS}, "PrefillNodesGone"),
    "fallbacks": (SPLIT | {f"fallbacks_total{{{DECODE}}}": SOME}, "SustainedFallback"),
    "local retries": (SPLIT | {"local_retries_total{}": SOME}, "SustainedFallback"),
    "an open circuit breaker": (SPLIT | {"rested_total{}": SOME}, "SustainedFallback"),
    "failed hand-offs": (SPLIT | {FAILED: SOME}, "TransfersFailing"),
    "a long quarantine": (SPLIT | {QUARANTINED: ON}, "QuarantineStuck"),
    "a silent node": (SPLIT | {'nodes{role="decode",state="lost"}': ON}, "NodeLost"),
    "a node without weights": (SPLIT | {'nodes{role="prefill",state="out_of_service"}': ON}, "NodeOutOfService"),
    "no etcd": (SPLIT | {"directory_ready{}": ENDS}, "DirectoryAway"),
    "no bootstrap server": (SPLIT | {"directory_ready{}": "1x10 stale"}, "DirectoryAway"),
    "faults": (SPLIT | {f'fault_injection{{{PREFILL},faults="fail_job=1"}}': ON}, "FaultInjectionOn"),
}


def promtool(folder, command, content):
    (folder / "input.yaml").write_text(yaml.safe_dump(content))
    result = subprocess.run(["promtool", *command.split(), folder / "input.yaml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def scene(name, series, alert, minute=20):
    firing = [{"labels": f'{{alertname="Kvrelay{alert}"}}', "value": 1}] if alert else []
    query = 'group by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "name": name,
        "interval": "1m",
        "input_series": [{"series": f"kvrelay_{each}", "values": values} for each, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minute}m", "exp_samples": firing}],
    }


def test_each_problem_fires_its_own_alert_and_no_other(tmp_path):
    assert {f"Kvrelay{alert}" for _, alert in CASES.values() if alert} == {rule["alert"] for rule in RULES}
    scenes = [scene(name, *case) for name, case in CASES.items()]
    scenes.append(scene("colocated from now on", COLOCATED | {READY_PREFILL: ENDS}, None, minute=75))
    promtool(tmp_path, "test rules", {"rule_files": [str(FILES / "alerts.yaml")], "tests": scenes})


def test_the_rules_and_grafanas_queries_are_well_formed(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    panels = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    promtool(tmp_path, "check rules", {"groups": [{"name": "all", "rules": RULES + panels}]})
