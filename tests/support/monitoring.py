"""The alert rules and the Grafana dashboard that ship with the chart."""

import json

import yaml

from tests.support.paths import ROOT

FILES = ROOT / "deploy/k8s/files"
RULES = [rule for group in yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"] for rule in group["rules"]]
GRAFANA = json.loads((FILES / "grafana.json").read_text())
TARGETS = [target for panel in GRAFANA["panels"] for target in panel["targets"]]
