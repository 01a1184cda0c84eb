"""The example, which asserts by itself that the cluster's logprobs follow the trainer's."""

import re
import subprocess
import sys

import pytest

from tests.e2e.client.helpers import marked, marked_environment
from tests.support.cluster import eventually
from tests.support.models import SMOLLM
from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples" / "reinforce.py"


@pytest.mark.parametrize("model", ["tiny", pytest.param(SMOLLM, marks=pytest.mark.long)])
def test_rollouts_alternate_with_steps_on_a_split_cluster(tiny, model):
    environment = marked_environment()
    flags = ["--model", tiny if model == "tiny" else model, "--favour=a", "--rounds=2", "--tokens=8"]
    output = subprocess.check_output([sys.executable, EXAMPLE, *flags], env=environment, text=True, timeout=380)
    gaps = re.findall(r"gap (\S+) before the push, (\S+) after", output)
    assert [float(after) < float(before) / 10 for before, after in gaps] == [True, True]
    assert re.search(r"decode-0 computed 0 prompt tokens and received [1-9]", output)
    eventually(lambda: not marked(environment))
