"""Network namespaces that stand in for hosts. A test that needs one is skipped where it may not make one."""

from contextlib import contextmanager

import pytest

from chaos.live import hosts as namespaces


@contextmanager
def skipped_without_namespaces():
    try:
        yield
    except namespaces.NoNamespaces as error:
        pytest.skip(str(error))


@contextmanager
def private_network():
    with skipped_without_namespaces(), namespaces.private_network() as network:
        yield network


@contextmanager
def hosts(count):
    with skipped_without_namespaces(), namespaces.hosts(count) as made:
        yield made
