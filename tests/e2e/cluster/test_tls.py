"""Real components and clients over TLS."""

import ssl
import subprocess
from contextlib import ExitStack

import pytest

from kvrelay import Engine
from kvrelay.protocol.errors import StartupError
from tests.support.cluster import (
    KVRELAY,
    Client,
    Component,
    assert_fails_with_one_line,
    eventually,
    free_port,
    run_command,
)
from tests.support.etcd import Certificates
from tests.support.models import fresh_prompt, greedy

GREEDY = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.mark.long
def test_every_client_reaches_a_cluster_whose_servers_have_tls(tiny, chat_model, reference, certificates):
    (cert, key), ca = certificates.server, certificates.ca
    serves, bootstrap_port = {"tls_cert": cert, "tls_key": key}, free_port()
    joins = {"model": tiny, "cluster_secret": "sesame", "bootstrap": f"https://127.0.0.1:{bootstrap_port}"}
    router = Client(free_port(), tls=ssl.create_default_context(cafile=ca))
    routes = {"workers": 2, "tls_ca": ca, "chat_template": chat_model / "chat_template.jinja"}
    with ExitStack() as stack:
        stack.enter_context(Component("bootstrap", port=bootstrap_port, cluster_secret="sesame", **serves))
        stack.enter_context(Component("router", port=router.port, **routes, **serves, **joins))
        stack.enter_context(Component("decode", node_id="decode-0", kv_tokens=1024, threads=1, tls_ca=ca, **joins))
        distrustful = stack.enter_context(Component("router", port=0, **joins))
        eventually(lambda: router.status("/ready") == 200, seconds=300)
        eventually(lambda: "certificate verify failed" in distrustful.output())
        assert Client(router.port).status("/health") is None

        prompt = fresh_prompt(20)
        with Engine(url=router.url, tls_ca=ca) as engine:
            *_, last = engine.generate(input_ids=prompt, sampling_params=GREEDY, stream=True)
        assert last["output_ids"] == greedy(reference, prompt, 8)
        with pytest.raises(StartupError, match="certificate verify failed"):
            Engine(url=router.url)

        assert "decode-0" in run_command("status", url=router.url, tls_ca=ca).stdout
        assert_fails_with_one_line(run_command("status", url=router.url), "certificate verify failed")
        chat = [*KVRELAY, "chat", f"--url={router.url}", f"--tls-ca={ca}", "--max-tokens=2"]
        subprocess.run(chat, input=b"Hi\n", check=True)
        load = {"requests": 2, "prompt_tokens": 8, "output_tokens": 2, "prompt_format": "ids"}
        assert (bench := run_command("bench", url=router.url, tls_ca=ca, **load)).returncode == 0, bench.stderr


@pytest.mark.long
def test_an_engine_starts_a_cluster_with_a_certificate(tiny, reference, certificates):
    (cert, key), prompt = certificates.server, fresh_prompt(20)
    with Engine(model=tiny, prefill=0, kv_tokens=1024, threads=1, tls_cert=cert, tls_key=key) as engine:
        assert engine.url.startswith("https://")
        assert engine.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"] == greedy(reference, prompt, 8)
