"""Reads a part's `/metrics` as Prometheus would."""

from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import Client


def families(url, query=""):
    with Client(urlsplit(url).port).open(f"/metrics{query}") as reply:
        assert reply.status == 200
        return list(text_string_to_metric_families(reply.read().decode()))


def samples(url, query=""):
    return [sample for family in families(url, query) for sample in family.samples]
