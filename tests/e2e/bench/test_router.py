import json
import subprocess

import pytest
import uvloop

from kvrelay.bench import router
from kvrelay.bench.router_harness import TokenScript
from kvrelay.bench.router_requests import APIS, COMPLETIONS, WITH_TOOL, Conversation
from kvrelay.checkpoint.files import find_model
from kvrelay.protocol.errors import StartupError
from tests.support.cluster import KVRELAY
from tests.support.models import SMOLLM


def test_each_trial_gives_a_measurement_unless_a_reply_is_wrong():
    async def measure():
        async with router.agent_router(TokenScript(find_model(SMOLLM, weights=False))) as rig:
            for api in APIS:
                assert await router.whole_streams(rig, api, WITH_TOOL, streams=8, tokens=20) > 0
                assert await router.short_requests(rig, api, requests=100) > 0
                for is_first in (True, False):
                    assert await router.agent_turns(rig, api, is_first=is_first, tools=3, turns=30, requests=1) > 0
                with pytest.raises(StartupError, match="status 400"):
                    await router.whole_streams(rig, api, Conversation(tools=WITH_TOOL.tools * 2), streams=1)
            assert await router.agent_turns(rig, COMPLETIONS, is_first=False, tools=3, turns=30, requests=1) > 0
            assert await router.open_streams(rig, streams=20, tokens_in_all=200) > 0
            rig.mocks.text = lambda tokens: rig.script.text(tokens[:-1])
            for api in APIS:
                with pytest.raises(StartupError, match="should be"):
                    await router.whole_streams(rig, api, streams=2, tokens=5)

    uvloop.run(measure())


@pytest.mark.long
@pytest.mark.parametrize(("workload", "last"), [("router", "an agent's next turn"), ("router-workers", "--workers")])
def test_the_command_runs(tmp_path, workload, last):
    flags = [f"--workloads={workload}", "--repeats=1", f"--json={tmp_path / 'run.json'}"]
    subprocess.run([*KVRELAY, "bench", *flags], check=True)
    figures = json.loads((tmp_path / "run.json").read_text())["figures"]
    assert figures[-1]["name"].startswith(last)
    assert all(figure["runs"]["kvrelay"][0] > 0 for figure in figures)
