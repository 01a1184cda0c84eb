"""The alerts, Grafana's panels and the manual name only what a real cluster's components export."""

import re

import pytest

from tests.support.metrics import families
from tests.support.monitoring import GRAFANA, RULES, TARGETS
from tests.support.paths import ROOT

MANUAL = ROOT / "docs/guides/monitoring.md"
OF_THE_TARGET = {"namespace", "instance"}  # Prometheus adds these


@pytest.fixture(scope="module")
def scraped(split_cluster):
    """As the chart's ServiceMonitor does it."""
    cluster = split_cluster.call("/cluster")[1]
    urls = [split_cluster.url, cluster["bootstrap"]["url"], *(node["url"] for node in cluster["nodes"])]
    return [family for url in urls for family in families(url, "?nodes=0") if family.samples]


def test_each_metric_label_and_value_in_a_query_exists(scraped):
    samples = [sample for family in scraped for sample in family.samples]
    queries = [(rule["expr"], re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) for rule in RULES]
    queries += [(target["expr"], re.findall(r"{{(\w+)}}", target["legendFormat"])) for target in TARGETS]
    queries += [(each["query"], []) for each in GRAFANA["templating"]["list"] if each["type"] == "query"]
    for query, shown in queries:
        grouped = {label for group in re.findall(r"(?:by|on) \((.*?)\)", query) for label in group.split(", ")}
        selectors = re.findall(r"(kvrelay_\w+)(?:{(.*?)})?", query)
        assert selectors, query
        for name, matchers in selectors:
            series = [sample.labels for sample in samples if sample.name == name]
            for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                series = [s for s in series if label in OF_THE_TARGET or re.fullmatch(pattern, s.get(label, ""))]
            assert series, f"nothing matches {name}{{{matchers}}}"
            assert grouped | set(shown) <= OF_THE_TARGET | set(series[0]), query
        assert not grouped or set(shown) <= grouped, query


def test_the_manual_lists_exactly_the_metrics_that_exist(scraped):
    def written(family):
        labels = [label for label in family.samples[0].labels if label not in ("node", "le")]
        labels = [label for label in labels if label != "role" or "node" not in family.samples[0].labels]
        name = family.name.removeprefix("kvrelay_") + "_total" * (family.type == "counter")
        return name + f"{{{','.join(sorted(labels))}}}" * bool(labels)

    symptoms, _, reference = MANUAL.read_text().partition("\n## Metrics\n")
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", reference, re.MULTILINE))
    existing = set(map(written, scraped))
    assert sorted(re.findall(r"`(.*?)`", first_cells)) == sorted(existing)

    second_cells = " ".join(re.findall(r"^\|.*?\|(.*?)\|.*\|$", symptoms, re.MULTILINE))
    assert (advised := set(re.findall(r"`([a-z]\w+)[`{]", second_cells)))
    assert advised <= {name.partition("{")[0] for name in existing}
    assert set(re.findall(r"Kvrelay[A-Z]\w+", symptoms)) == {rule["alert"] for rule in RULES}
