"""What the chart renders, and what it refuses to."""

import json
import re
from typing import get_args

import pytest
import yaml

from kvrelay import __version__
from kvrelay.checkpoint.model_card import new_card
from kvrelay.protocol.desired_state import NodeState
from kvrelay.router.http.bodies import MAX_BODY_BYTES
from kvrelay.settings import NamedModelSettings, PairingPolicy, ReasoningParserChoice, ToolCallParserChoice
from tests.e2e.deploy.chart import CHART, EXAMPLES, WORKLOADS, HelmError, container_of, pod_of, render, selects
from tests.support.command_line import COMMANDS
from tests.support.monitoring import RULES

PARTS = "router", "bootstrap", "prefill", "decode"
SCHEMA = json.loads((CHART / "values.schema.json").read_text())
PROMETHEUS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
ETCD = {"urls": ["https://a:2379", "https://b:2379"], "caSecret": "ca", "clientSecret": "tls", "loginSecret": "login"}
STORE = {"storage.mooncake.master": "master:50051"}
INGRESS = {"ingress.enabled": True, "ingress.host": "llm.example"}
ROUTE = {"httpRoute.enabled": True, "httpRoute.parentRefs": [{"name": "public"}]}
KEDA = {"keda": {"enabled": True, "prometheusUrl": "http://prometheus:9090"}, "monitoring.serviceMonitor": True}
KEDA |= {"networkPolicy.metricsFrom": [PROMETHEUS]}
TLS = {"router.tls.secret": "public", "bootstrap.tls.secret": "private"}
MODEL = {"name": "org/a", "servedName": "a"}


def parsed(objects, part):
    """The settings that the real command line makes of a container's arguments. It must know the variables too."""
    container = container_of(objects, part)
    assert container["command"][-2:] == ["kvrelay", part.rpartition("-")[2]]
    command = COMMANDS[container["command"][-1]]
    variables = {variable["name"] for variable in container["env"] if variable["name"].startswith("KVRELAY_")}
    assert variables <= {f"KVRELAY_{option.name.upper()}" for option in command.params}
    return command.make_context(part, list(container["args"])).params


def parts_of(objects):
    workloads = (each for each in objects.values() if each["kind"] in WORKLOADS)
    return [each["metadata"]["name"].removeprefix("llm-") for each in workloads]


def secret_file(objects, part, path):
    """The Secret and the key that a part finds at a path, and all the keys that it is given if they are listed."""
    folder, _, name = path.rpartition("/")
    (mount,) = [each for each in container_of(objects, part)["volumeMounts"] if each["mountPath"] == folder]
    (secret,) = [each["secret"] for each in pod_of(objects, part)["spec"]["volumes"] if each["name"] == mount["name"]]
    return secret["secretName"], name, *(item["key"] for item in secret.get("items", ()))


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_commands_take_what_the_examples_give_them(example):
    objects = render(example=example)
    settings = {part: parsed(objects, part) for part in parts_of(objects)}
    prefill, decode, *_ = (part for part in settings if part not in ("router", "bootstrap"))
    assert settings["router"]["model"] == settings[prefill]["model"] == settings[decode]["model"]
    assert container_of(objects, decode)["image"] == f"kvrelay-node:{__version__}"


def test_each_model_has_its_own_pools_and_takes_the_rest_from_the_shared_values():
    other = {"name": "modelscope:org/b", "revision": "v2", "servedName": "b", "kvDtype": "auto"}
    other |= {"prefill": {"replicas": 0}, "decode": {"gpus": 0, "surge": False, "flags": {"threads": 2}}}
    other |= {"adapters": {"paths": {"x": "org/x"}}, "routerFlags": {"tool-call-parser": "hermes"}}
    shared = {"model": {"name": "org/m", "revision": "v1", "kvDtype": "fp8"}, "decode.flags.kv-tokens": 2_000_000}
    objects = render(shared | {"adapters.paths.y": "org/y", "models": [MODEL, other]})
    pools = {part: parsed(objects, part) for part in parts_of(objects) if part not in ("router", "bootstrap")}
    shown = "model", "model_name", "kv_dtype", "device", "kv_tokens", "threads"
    assert {part: (*map(flags.get, shown), *(flags["lora"] or ())) for part, flags in pools.items()} == {
        "prefill": ("org/m@v1", None, "fp8", "cuda", None, None, "y=org/y"),
        "decode": ("org/m@v1", None, "fp8", "cuda", 2_000_000, None, "y=org/y"),
        "a-prefill": ("org/a", "a", "fp8", "cuda", None, None),
        "a-decode": ("org/a", "a", "fp8", "cuda", 2_000_000, None),
        "b-decode": ("modelscope:org/b@v2", "b", "auto", "cpu", 2_000_000, 2, "x=org/x"),
    }
    card = new_card(NamedModelSettings("b", pools["b-decode"]["router_options"]), "org/b")
    assert json.loads(card.options) == {"tool_call_parser": "hermes"}
    assert objects["Deployment/llm-b-decode"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    labels = {part: pod_of(objects, part)["metadata"]["labels"] for part in parts_of(objects)}
    for part in pools:
        selectors = [
            objects[f"{kind}/llm-{part}"]["spec"]["selector"] for kind in ("Deployment", "PodDisruptionBudget")
        ]
        for selector in (*selectors, objects[f"NetworkPolicy/llm-{part}"]["spec"]["podSelector"]):
            assert [name for name in labels if selects(selector, labels[name])] == [part]


def test_a_node_of_several_pods_is_scaled_and_scraped_as_a_leader_worker_set():
    objects = render(KEDA | {"decode": {"tp": 4, "hosts": 2, "gpus": 2, "autoscaling": {"enabled": True}}})
    workload, scaler = objects["LeaderWorkerSet/llm-decode"], objects["ScaledObject/llm-decode"]["spec"]
    assert scaler["scaleTargetRef"] == {key: workload[key] for key in ("apiVersion", "kind")} | {"name": "llm-decode"}
    assert not {"Deployment/llm-decode", "Service/llm-decode"} & objects.keys()  # its controller makes that Service
    assert 'service="llm-decode-metrics"' in scaler["triggers"][0]["metadata"]["query"]
    for template in ("leaderTemplate", "workerTemplate"):
        labels = workload["spec"]["leaderWorkerTemplate"][template]["metadata"]["labels"]
        assert selects({"matchLabels": objects["Service/llm-decode-metrics"]["spec"]["selector"]}, labels)
        assert selects(objects["NetworkPolicy/llm-decode"]["spec"]["podSelector"], labels)


def test_a_list_alone_leaves_the_default_model_out():
    folder = {"name": "/models/b", "servedName": "b"}
    objects = render({"models": [MODEL, folder], "model.volume.hostPath.path": "/m", "prefill.replicas": 0})
    assert set(parts_of(objects)) == {"router", "bootstrap", "a-decode", "b-decode"}
    assert parsed(objects, "router").items() >= {"model": "org/a", "served_model_name": "a"}.items()
    assert {"name": "models", "hostPath": {"path": "/m"}} in pod_of(objects, "router")["spec"]["volumes"]


def test_any_served_name_gives_its_own_dns_label():
    names = "Org/Model.v1", "org/model-v1", "m" * 127 + "1", "m" * 127 + "2"
    objects = render({"models": [MODEL | {"servedName": name} for name in names]}, release="r" * 40)
    pools = [each["metadata"]["name"] for name, each in objects.items() if re.match("Deployment/.*prefill", name)]
    assert len(pools) == 4
    assert all(re.fullmatch("[a-z][-a-z0-9]{0,62}", name) for name in pools)


def test_pod_settings_reach_the_pod():
    copied = {"runtimeClassName": "nvidia", "schedulerName": "volcano", "serviceAccountName": "mine"}
    volume, mount = {"name": "data", "emptyDir": {}}, {"name": "data", "mountPath": "/data"}
    pod = copied | {"labels": {"team": "1"}, "volumes": [volume], "volumeMounts": [mount]}
    pod["initContainers"] = [{"name": "a", "image": "a"}, {"name": "b", "image": "b", "securityContext": {"x": 1}}]
    objects = render({f"{part}.pod": pod for part in PARTS})
    for part in PARTS:
        spec = pod_of(objects, part)["spec"]
        assert spec.items() >= copied.items()
        assert pod_of(objects, part)["metadata"]["labels"]["team"] == "1"
        assert volume in spec["volumes"] and mount in container_of(objects, part)["volumeMounts"]
        confined, own = (each["securityContext"] for each in spec["initContainers"])
        assert (confined["capabilities"], own) == ({"drop": ["ALL"]}, {"x": 1})


def test_every_pod_has_the_service_account_that_the_chart_makes():
    objects = render({"serviceAccount": {"create": True, "annotations": {"role": "reader"}}})
    assert objects["ServiceAccount/llm"]["metadata"]["annotations"] == {"role": "reader"}
    assert {pod_of(objects, part)["spec"]["serviceAccountName"] for part in PARTS} == {"llm"}


def test_servers_get_their_certificates_and_clients_only_the_authority():
    objects = render(TLS)
    for part, secret in (("router", "public"), ("bootstrap", "private")):
        settings = parsed(objects, part)
        files = [secret_file(objects, part, settings[flag]) for flag in ("tls_cert", "tls_key")]
        assert files == [(secret, "tls.crt"), (secret, "tls.key")]
    for part in ("router", "prefill", "decode"):
        settings = parsed(objects, part)
        assert settings["bootstrap"] == "https://llm-bootstrap:8998"
        assert secret_file(objects, part, settings["tls_ca"]) == ("private", "ca.crt", "ca.crt")
    schemes = [container_of(objects, part)["livenessProbe"]["httpGet"]["scheme"] for part in PARTS]
    assert schemes == ["HTTPS", "HTTPS", "HTTP", "HTTP"]


def test_a_key_file_replaces_the_api_key():
    objects = render({"keys.tenantsSecret": "teams"})
    assert secret_file(objects, "router", parsed(objects, "router")["key_file"]) == ("teams", "tenants.yaml")
    assert "KVRELAY_API_KEY" not in [each["name"] for each in container_of(objects, "router")["env"]]


def test_the_ingress_cuts_neither_a_large_body_nor_a_slow_reply():
    objects = render(INGRESS | TLS | {"ingress.annotations": {"nginx.org/proxy-read-timeout": "5s"}})
    ingress = objects["Ingress/llm-router"]
    notes = {
        name.removeprefix("nginx.ingress.kubernetes.io/"): text
        for name, text in ingress["metadata"]["annotations"].items()
    }
    assert int(notes["proxy-body-size"].removesuffix("m")) * 2**20 > MAX_BODY_BYTES
    assert (
        notes.items() >= {"proxy-read-timeout": "3600", "proxy-buffering": "off", "backend-protocol": "HTTPS"}.items()
    )
    assert notes["nginx.org/proxy-read-timeout"] == "5s"
    (port,) = objects["Service/llm-router"]["spec"]["ports"]
    assert ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["port"] == {"name": port["name"]}


def test_the_route_passes_what_the_ingress_does_without_a_timeout():
    objects = render(INGRESS | ROUTE)
    rules, (host,) = objects["HTTPRoute/llm-router"]["spec"]["rules"], objects["Ingress/llm-router"]["spec"]["rules"]
    paths = [match["path"]["value"] for rule in rules for match in rule["matches"]]
    assert paths == [each["path"] for each in host["http"]["paths"]]
    for rule in rules:
        assert (rule["timeouts"], rule["backendRefs"]) == ({"request": "0s"}, [{"name": "llm-router", "port": 8000}])


def test_keda_counts_a_data_parallel_node_once_however_many_of_its_pods_report():
    objects = render(KEDA | {"decode": {"dp": 4, "hosts": 2, "gpus": 2, "autoscaling": {"enabled": True}}})
    [nodes] = re.findall(
        r'node=~"(.*?)"', objects["ScaledObject/llm-decode"]["spec"]["triggers"][0]["metadata"]["query"]
    )
    assert [each for each in ("llm-decode-0.dp0", "llm-decode-0-1.dp2") if re.fullmatch(nodes, each)] == [
        "llm-decode-0.dp0"
    ]


def test_keda_takes_the_autoscalers_place_and_reads_its_own_pool():
    objects = render(KEDA | {"models": [MODEL | {"prefill": {"autoscaling": {"enabled": True}}}]})
    (scaler,) = [each for each in objects.values() if each["kind"] in ("ScaledObject", "HorizontalPodAutoscaler")]
    assert scaler["spec"]["scaleTargetRef"] == {"apiVersion": "apps/v1", "kind": "Deployment", "name": "llm-a-prefill"}
    assert "replicas" not in objects["Deployment/llm-a-prefill"]["spec"] and "Service/llm-a-prefill" in objects
    (trigger,) = [each["metadata"] for each in scaler["spec"]["triggers"]]
    assert trigger["query"] == 'sum(kvrelay_queued_tokens{namespace="default", service="llm-a-prefill"})'
    assert trigger["threshold"] == "8192"


def test_adapters_reach_both_pools():
    objects = render(
        {"adapters": {"paths": {"a": "/models/a", "b": "org/b"}, "max": 3, "maxRank": 8, "root": "/models"}}
    )
    for settings in (parsed(objects, "prefill"), parsed(objects, "decode")):
        assert list(settings["lora"]) == ["a=/models/a", "b=org/b"]
        assert (settings["max_loras"], settings["max_lora_rank"], settings["lora_root"]) == (3, 8, "/models")


@pytest.mark.parametrize("root", ["/models/runs", "s3://bucket/runs"])
def test_both_pools_update_their_weights_from_one_place(root):
    objects = render({"model.weightsRoot": root, "model.volume.persistentVolumeClaim.claimName": "models"})
    assert [parsed(objects, part)["weights_root"] for part in ("prefill", "decode")] == [root, root]


def test_every_flag_in_the_schema_reaches_its_command():
    def least(schema):
        rules = schema["properties"]
        some = {"string": "/models/dumps", "boolean": True}
        return {
            flag: rule.get("default")
            or some.get(rule.get("type"))
            or rule.get("enum", [max(rule.get("minimum", 0), 1)])[0]
            for flag, rule in rules.items()
        }

    decode = least(SCHEMA["definitions"]["pool"]["properties"]["flags"]) | {"kv-tokens": 2_000_000, "max-queued": 0}
    del decode["target-itl"]  # it cannot go with dp; the test of `nodes` gives it
    flags = {
        "router": least(SCHEMA["properties"]["router"]["properties"]["flags"]),
        "prefill": {
            f: decode[f] for f in SCHEMA["definitions"]["prefill"]["properties"]["flags"]["propertyNames"]["enum"]
        },
        "decode": decode,
    }
    volume = {"persistentVolumeClaim": {"claimName": "models"}}
    pools = {role: {"dp": 2, "gpus": 2} for role in ("prefill", "decode")}
    objects = render(pools | {f"{part}.flags": given for part, given in flags.items()} | {"model.volume": volume})
    assert {"name": "models"} | volume in pod_of(objects, "router")["spec"]["volumes"]  # for the flags that are paths
    for part, given in flags.items():
        settings = parsed(objects, part)
        assert {flag: settings[flag.replace("-", "_")] for flag in given} == given


def test_what_must_be_equal_reaches_both_pools():
    model = {"dtype": "float16", "pageSize": 64, "loadFormat": "dummy", "quantization": "none", "kvDtype": "fp8"}
    transfer = {"backend": "mooncake", "protocol": "rdma", "checksum": True}
    transfer["rdma"] = {"resources": {"rdma/hca": 1}, "devices": "0=mlx5_0,1=mlx5_1"}
    objects = render({"model": model, "transfer": transfer, "drainSeconds": 0, "decode": {"tp": 2, "gpus": 2}})
    wanted = {"dtype": "float16", "page_size": 64, "load_format": "dummy", "drain_seconds": 0, "kv_checksum": True}
    wanted |= {"transfer": "mooncake", "transfer_protocol": "rdma", "ib_device": "0=mlx5_0,1=mlx5_1", "device": "cuda"}
    wanted |= {"quantization": "none", "kv_dtype": "fp8"}
    for part, ranks in (("prefill", 1), ("decode", 2)):
        assert parsed(objects, part).items() >= (wanted | {"tp": ranks}).items()
        assert container_of(objects, part)["resources"]["limits"] == {"nvidia.com/gpu": ranks, "rdma/hca": 1}


@pytest.mark.parametrize("volume", [{}, {"persistentVolumeClaim": {"claimName": "pages"}}])
def test_the_disk_cache_lies_on_a_volume_with_room_for_it(volume):
    objects = render({"storage.disk": {"gib": 99.5, "volume": volume}})
    for part in ("prefill", "decode"):
        settings, mounts = parsed(objects, part), container_of(objects, part)["volumeMounts"]
        assert (settings["disk_cache_gib"], settings["mooncake_store"]) == (99.5, None)
        (name,) = [mount["name"] for mount in mounts if mount["mountPath"] == settings["disk_cache"]]
        source = volume or {"emptyDir": {"sizeLimit": "101Gi"}}
        assert {"name": name} | source in pod_of(objects, part)["spec"]["volumes"]


@pytest.mark.parametrize("limit", ["8193Mi", "9G", 9_000_000_000])
def test_both_pools_join_a_mooncake_store_that_fits_their_memory(limit):
    objects = render(STORE | {"storage.mooncake.gib": 8, "decode.pod.resources.limits.memory": limit})
    wanted = {"mooncake_store": "master:50051", "mooncake_store_gib": 8, "disk_cache": None}
    for part in ("prefill", "decode"):
        assert parsed(objects, part).items() >= wanted.items()


def test_the_ingress_does_not_pass_a_flush():
    (rule,) = render(INGRESS)["Ingress/llm-router"]["spec"]["rules"]
    paths = [each["path"] for each in rule["http"]["paths"]]
    assert "/v1" in paths
    assert not [path for path in paths if "/flush_cache".startswith(path)]


def test_null_empties_what_may_be_empty():
    names = [f"{part}.pod" for part in PARTS] + [f"{part}.flags" for part in ("router", "prefill", "decode")]
    objects = render(dict.fromkeys([*names, "transfer.rdma.resources"]))
    assert not container_of(objects, "router")["resources"]
    assert container_of(objects, "decode")["resources"] == {"limits": {"nvidia.com/gpu": 1}}


def test_logs_and_traces_are_set_up():
    objects = render({"logFormat": "json", "router.otlpEndpoint": "http://collector:4318"})
    assert parsed(objects, "router")["otlp_endpoint"] == "http://collector:4318"
    for part in PARTS:
        assert {"name": "KVRELAY_LOG_FORMAT", "value": "json"} in container_of(objects, part)["env"]


def test_nodes_replace_both_pools_of_the_models_that_have_them():
    models = {"model.name": "org/m", "models": [MODEL | {"nodes": 0}]}
    objects = render(models | {"nodes": 5, "decode.flags.target-itl": 35})
    pools = {part: parsed(objects, part) for part in parts_of(objects) if part not in ("router", "bootstrap")}
    roles = {part: flags["auto_role"] for part, flags in pools.items()}
    assert roles == {"decode": True, "a-prefill": False, "a-decode": False}
    assert (objects["Deployment/llm-decode"]["spec"]["replicas"], pools["decode"]["target_itl"]) == (5, 35)


def test_a_colocated_cluster_has_nothing_of_prefill():
    objects = render({"prefill.replicas": 0, "transfer.backend": "local"})
    assert not [name for name in objects if "prefill" in name]
    assert parsed(objects, "decode")["transfer_protocol"] is None


def test_parts_get_every_bootstrap_replica_and_replicas_get_their_files():
    objects = render({"bootstrap": {"replicas": 2, "etcd": ETCD}})
    assert objects["Service/llm-bootstraps"]["spec"]["clusterIP"] == "None"
    for part in ("router", "prefill", "decode"):
        replicas = parsed(objects, part)["bootstrap"].split(",")
        assert replicas == [f"http://llm-bootstrap-{index}.llm-bootstraps:8998" for index in (0, 1)]
    settings = parsed(objects, "bootstrap")
    for flag, secret, key in (("ca", "ca", "ca.crt"), ("cert", "tls", "tls.crt"), ("key", "tls", "tls.key")):
        assert secret_file(objects, "bootstrap", settings[f"etcd_{flag}"])[:2] == (secret, key)


def test_a_bootstrap_server_keeps_the_desired_state_on_its_volume():
    objects = render({"bootstrap.volume": (source := {"persistentVolumeClaim": {"claimName": "state"}})})
    folder = parsed(objects, "bootstrap")["state_file"].rpartition("/")[0]
    assert {"name": "state", "mountPath": folder} in container_of(objects, "bootstrap")["volumeMounts"]
    assert {"name": "state"} | source in pod_of(objects, "bootstrap")["spec"]["volumes"]


def test_the_grace_period_outlasts_the_pause_and_the_drain():
    objects = render({"drainSeconds": 900, "router.pauseSeconds": 60})
    for part, pause in (("router", 60), ("prefill", 0), ("decode", 0)):
        assert parsed(objects, part)["drain_seconds"] == 900
        assert pod_of(objects, part)["spec"]["terminationGracePeriodSeconds"] > pause + 900


def test_a_variable_replaces_the_charts_and_the_library_path_outlives_ipc_lock():
    given = [{"name": "HF_HOME", "value": "/models/hub"}, {"name": "HOME", "value": "/tmp/home"}]
    objects = render({f"{part}.pod.env": given for part in PARTS}, example="rdma")
    for part in PARTS:
        assert [each for each in container_of(objects, part)["env"] if "HOME" in each["name"]] == given
    node = container_of(objects, "decode")
    assert node["command"][3:5] == ["env", "LD_LIBRARY_PATH=$(LD_LIBRARY_PATH)"]
    (path,) = [each["value"] for each in node["env"] if each["name"] == "LD_LIBRARY_PATH"]
    assert f" LD_LIBRARY_PATH={path} " in (CHART.parent / "docker/node.Dockerfile").read_text()


def test_no_service_link_can_set_a_flag():
    objects = render()
    assert {pod_of(objects, part)["spec"]["enableServiceLinks"] for part in PARTS} == {False}


def test_policies_admit_only_the_cluster_itself_and_prometheus():
    objects = render({"networkPolicy.metricsFrom": [PROMETHEUS]})
    labels = {part: pod_of(objects, part)["metadata"]["labels"] for part in PARTS}
    labels["another release"] = labels["decode"] | {"app.kubernetes.io/instance": "other"}
    policies = [each["spec"] for each in objects.values() if each["kind"] == "NetworkPolicy"]
    for part in ("bootstrap", "prefill", "decode"):
        (policy,) = [each for each in policies if selects(each["podSelector"], labels[part])]
        members, metrics = policy["ingress"]
        (peer,) = members["from"]
        assert {name for name in labels if selects(peer["podSelector"], labels[name])} == {
            "router",
            "prefill",
            "decode",
        }
        assert metrics == {"from": [PROMETHEUS], "ports": [{"port": "http"}]}


def test_a_trainer_reaches_every_port_of_the_nodes_and_no_bootstrap_server():
    trainer = {"podSelector": {"matchLabels": {"app": "trainer"}}}
    objects = render({"networkPolicy.trainersFrom": [trainer]})
    further = {part: objects[f"NetworkPolicy/llm-{part}"]["spec"]["ingress"][1:] for part in PARTS[1:]}
    assert further == {"bootstrap": [], "prefill": [{"from": [trainer]}], "decode": [{"from": [trainer]}]}


def test_commands_reach_routers_that_are_not_ready():
    objects = render()
    control = objects["Service/llm-control"]["spec"]
    assert control["publishNotReadyAddresses"]
    assert control["selector"] == pod_of(objects, "router")["metadata"]["labels"]
    assert [port["port"] for port in control["ports"]] == [parsed(objects, "router")["port"]]
    assert "publishNotReadyAddresses" not in objects["Service/llm-router"]["spec"]


def test_a_node_need_not_be_ready_to_count_as_started():
    node = container_of(render(), "decode")
    assert [node[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "readiness")] == ["/started", "/ready"]


def test_a_node_that_is_not_ready_is_still_within_its_budget():
    objects = render()
    budgets = {part: objects[f"PodDisruptionBudget/llm-{part}"]["spec"] for part in PARTS}
    guarded = {part for part, spec in budgets.items() if spec["unhealthyPodEvictionPolicy"] == "IfHealthyBudget"}
    assert guarded == {"prefill", "decode"}


@pytest.mark.parametrize("alert", ["KvrelayNoDecodeNode", "KvrelayPrefillNodesGone"])
def test_a_state_that_was_asked_for_is_not_taken_for_a_missing_node(alert):
    (query,) = [rule["expr"] for rule in RULES if rule["alert"] == alert]
    (counted,) = re.findall(r'state=~?"([^"]*)"}\)? == 0', query)
    assert {state for state in get_args(NodeState) if not re.fullmatch(counted, state)} == {"out_of_service"}


@pytest.mark.parametrize("tls", [{}, TLS], ids=["plain", "tls"])
def test_each_part_is_scraped_once_in_its_own_scheme(tls):
    objects = render(tls | {"monitoring.serviceMonitor": True, "networkPolicy.metricsFrom": [PROMETHEUS]})
    monitor = objects["ServiceMonitor/llm-metrics"]["spec"]
    assert all(endpoint["params"] == {"nodes": ["0"]} for endpoint in monitor["endpoints"])
    scraped = [
        (part, endpoint["scheme"].upper())
        for endpoint in monitor["endpoints"]
        for service in objects.values()
        if service["kind"] == "Service" and selects(monitor["selector"], service["metadata"]["labels"])
        if endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
        for part in PARTS
        if selects({"matchLabels": service["spec"]["selector"]}, pod_of(objects, part)["metadata"]["labels"])
    ]
    probed = [(part, container_of(objects, part)["livenessProbe"]["httpGet"]["scheme"]) for part in PARTS]
    assert sorted(scraped) == sorted(probed)


def test_prometheus_sends_the_key_for_the_tenants_usage():
    values = {"keys.tenantsSecret": "a", "monitoring.serviceMonitor": True, "networkPolicy.metricsFrom": [PROMETHEUS]}
    objects = render(values)
    [endpoint] = objects["ServiceMonitor/llm-metrics"]["spec"]["endpoints"]
    [variable] = [each for each in container_of(objects, "router")["env"] if each["name"] == "KVRELAY_METRICS_KEY"]
    sent = endpoint["authorization"]["credentials"]
    assert sent == variable["valueFrom"]["secretKeyRef"] and sent["key"] in objects[f"Secret/{sent['name']}"]["data"]


@pytest.mark.parametrize("allowed", ["auto", False, True])
def test_new_pods_use_the_last_releases_token_only_if_they_are_told_to(allowed):
    objects = render({"keys.allowBearerToken": allowed})
    assert {"KVRELAY_ALLOW_BEARER_TOKEN" in str(container_of(objects, part)) for part in PARTS} == {allowed is True}


def test_the_alerts_and_the_dashboard_arrive_unchanged():
    objects = render({"monitoring": {"alerts": True, "dashboard": True, "labels": {"release": "prometheus"}}})
    rules, dashboard = objects["PrometheusRule/llm-alerts"], objects["ConfigMap/llm-dashboard"]
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert dashboard["data"] == {"kvrelay.json": (CHART / "files/grafana.json").read_text()}
    assert dashboard["metadata"]["labels"].items() >= {"release": "prometheus", "grafana_dashboard": "1"}.items()


def test_an_autoscaler_alone_sets_its_pools_size():
    objects = render({"decode": {"replicas": 2, "autoscaling": {"enabled": True}}})
    assert "replicas" not in objects["Deployment/llm-decode"]["spec"]
    assert objects["Deployment/llm-prefill"]["spec"]["replicas"] == 1
    (scaler,) = [each["spec"] for each in objects.values() if each["kind"] == "HorizontalPodAutoscaler"]
    assert (scaler["scaleTargetRef"]["name"], scaler["minReplicas"]) == ("llm-decode", 2)
    assert scaler["metrics"][0]["pods"]["metric"] == {"name": "kvrelay_token_usage"}


def test_nodes_with_automatic_roles_are_scaled_by_their_pages_and_by_their_queues():
    values = {"nodes": 4, "decode.autoscaling.enabled": True, "prefill.autoscaling.target": 5000}
    wanted = {"kvrelay_token_usage": "0.7", "kvrelay_queued_tokens": "5000"}
    metrics = [each["pods"] for each in render(values)["HorizontalPodAutoscaler/llm-decode"]["spec"]["metrics"]]
    assert {each["metric"]["name"]: each["target"]["averageValue"] for each in metrics} == wanted
    triggers = [each["metadata"] for each in render(KEDA | values)["ScaledObject/llm-decode"]["spec"]["triggers"]]
    assert {re.search(r"kvrelay_\w+", each["query"])[0]: each["threshold"] for each in triggers} == wanted


def test_your_own_keys_replace_the_charts():
    objects = render({"keys": {"existingSecret": "mine", "requireApiKey": False}})
    assert "llm-keys" not in json.dumps(objects)
    sources = {each["name"]: each.get("valueFrom") for each in container_of(objects, "router")["env"]}
    assert sources["KVRELAY_ADMIN_KEY"] == {"secretKeyRef": {"name": "mine", "key": "admin-key"}}
    assert "KVRELAY_API_KEY" not in sources


@pytest.mark.parametrize("flags", [{}, {"local-prefill-below": 0}, {"local-prefill-below": 2_000_000}])
def test_helm_test_knows_the_length_that_is_handed_off(flags):
    objects = render({"decode.flags": flags})
    (container,) = objects["Pod/llm-test"]["spec"]["containers"]
    length = parsed(objects, "decode")["local_prefill_below"]
    (lengths,) = [json.loads(each["value"]) for each in container["env"] if each["name"] == "HANDED_OFF_FROM"]
    assert lengths == {"": "measured" if length is None else str(length)}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"transfer.backend": "local"}, "cannot cross pods"),
        ({"transfer.backend": "local", "nodes": 2}, "nodes needs nixl or mooncake"),
        ({"prefill.autoscaling.enabled": True, "nodes": 2}, "no prefill pool to scale"),
        ({"decode": {"pp": 2, "gpus": 2}, "nodes": 2}, "keep no ITL target"),
        ({"decode": {"pp": 2, "gpus": 2, "flags": {"target-itl": 30}}}, "target-itl cannot go with"),
        ({"transfer.protocol": "ipc"}, "transfer.protocol"),
        ({"transfer.protocol": "rdma"}, "needs transfer.rdma.resources"),
        ({"transfer.rdma.ipcLock": True}, "KV would go over TCP"),
        ({"transfer.hostNetwork": True}, "no policy can close"),
        ({"model.name": "/models/mine"}, "with model.volume"),
        ({"model.name": "/data/mine", "model.volume.hostPath.path": "/data"}, "under /models"),
        ({"model.weightsRoot": "/models/runs"}, "each pod would have to itself"),
        ({"model.weightsRoot": "/runs"}, "model.weightsRoot"),
        ({"router.flags.chat-template": "/models/chat.jinja"}, "without model.volume.*router.flags.chat-template"),
        ({"router.flags.pairing": "round_robbin"}, "pairing.*must be one of 'cost', "),
        ({"decode.tp": 2}, "decode.gpus is 1 but .* give each pod 2"),
        ({"decode": {"tp": 2, "dp": 8, "hosts": 2, "gpus": 16}}, "decode.gpus is 16 but .* give each pod 8"),
        ({"prefill": {"pp": 3, "hosts": 2}}, "prefill.hosts is 2, which does not divide its 3 ranks"),
        ({"prefill": {"pp": 2, "dp": 2, "gpus": 4}}, "prefill.dp or prefill.pp, not both"),
        ({"models": [MODEL | {"servedName": "m" * 40, "decode": {"tp": 2, "hosts": 2}}]}, "48 characters"),
        ({"decode.flags.spare-experts": 8}, "decode.flags.spare-experts needs decode.dp above 1"),
        ({"prefill.gpus": 2}, "prefill.gpus is 2 but .* give each pod 1"),
        ({"decode.gpus": 0, "prefill.gpus": 0, "decode.flags.tp-backend": "nccl"}, "nccl needs decode.gpus"),
        ({"prefill.gpus": 0}, "set model.dtype"),
        ({"prefill.replicas": 0, "prefill.autoscaling.enabled": True}, "between 1 and maxReplicas"),
        ({"decode.replicas": 5, "decode.autoscaling.enabled": True}, "between 1 and maxReplicas"),
        ({"decode.autoscaling.target": 70}, "decode.autoscaling.target"),
        ({"decode.replicas": 0}, "decode.replicas"),
        ({"bootstrap.replicas": 2}, "set bootstrap.etcd.urls"),
        ({"bootstrap.etcd.loginSecret": "login"}, "has no urls"),
        ({"bootstrap.etcd": ETCD | {"urls": ["http://a:2379"]}}, "need https://"),
        ({"bootstrap": {"etcd": ETCD, "volume": {"emptyDir": {}}}}, "remove bootstrap.volume"),
        ({"monitoring.serviceMonitor": True}, "keep Prometheus out"),
        ({"ingress.enabled": True}, "needs ingress.host"),
        (INGRESS | {"ingress.paths": ["/v1", "/"]}, "would expose /flush_cache"),
        (INGRESS | {"ingress.paths": ["/flush_cache"]}, "would expose /flush_cache"),
        (STORE | {"storage.disk.gib": 1}, "not both"),
        (STORE | {"decode": {"tp": 2, "gpus": 2, "pod": {"resources": {"limits": {"memory": "8Gi"}}}}}, "the 8 GiB"),
        ({"storage.mooncake.master": "master"}, "storage.mooncake.master"),
        ({"storage.disk.volume.hostPath.path": "/nvme"}, "needs storage.disk.gib"),
        ({"models": [{"name": "org/a"}]}, "missing property 'servedName'"),
        ({"models": [MODEL, MODEL]}, r"models\[1\].servedName is a, which is another model's"),
        ({"models": [MODEL | {"decode": {"tp": 2}}]}, r"models\[0\].decode.gpus is 1 but"),
        ({"models": [MODEL | {"routerFlags": {"workers": 2}}]}, "workers"),
        ({"models": [MODEL | {"routerFlags": {"chat-template": "/models/t"}}]}, r"without model.volume.*models\[0\]"),
        ({"models": [MODEL], "adapters.paths.x": "org/x"}, "need model.name"),
        ({"model": {"name": "org/m@v1", "revision": "v2"}}, "model.revision needs a name on a hub"),
        ({"decode.pod.labels": {"app.kubernetes.io/component": "x"}}, "app.kubernetes.io/component"),
        ({"decode.pod.volumes": [{"name": "models"}]}, "decode/pod/volumes/0/name"),
        ({"serviceAccount.annotations.a": "b"}, "need serviceAccount.create"),
        ({"keys": {"tenantsSecret": "teams", "requireApiKey": False}}, "every request needs a key"),
        ({"bootstrap.tls.prepare": True}, "needs bootstrap.tls.secret"),
        ({"httpRoute.enabled": True}, "needs httpRoute.parentRefs"),
        (ROUTE | TLS, "the certificate's name first"),
        (ROUTE | {"ingress.paths": ["/"]}, "would expose /flush_cache"),
        ({"keda.enabled": True}, "needs keda.prometheusUrl"),
        (KEDA | {"keda.authentication": "token"}, "need each other"),
        ({"prefill": None}, "missing property 'prefill'"),
        ({"decode.autoscaling": None}, "missing property 'autoscaling'"),
        ({"decode.replica": 2}, "'replica' not allowed"),
        ({"decode.flags.page-size": 32}, "'page-size' not allowed"),
        ({"prefill.flags.local-prefill-below": 0}, "local-prefill-below"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_work_is_refused(values, cause):
    with pytest.raises(HelmError, match=cause):
        render(values)


@pytest.mark.parametrize(
    ("flag", "choices"),
    [
        ("pairing", PairingPolicy),
        ("reasoning-parser", ReasoningParserChoice),
        ("tool-call-parser", ToolCallParserChoice),
    ],
)
def test_the_schema_lists_the_packages_policies_and_parsers(flag, choices):
    listed = SCHEMA["properties"]["router"]["properties"]["flags"]["properties"][flag]["enum"]
    assert sorted(listed) == sorted(get_args(choices)), f"update `{flag}` in deploy/k8s/values.schema.json"


def test_a_release_name_that_no_service_can_have_is_refused():
    with pytest.raises(HelmError, match="begin it with a letter"):
        render(release="8b")
