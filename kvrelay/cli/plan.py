"""`kvrelay plan`"""

from typing import get_args

from kvrelay import host
from kvrelay.bench.settings import OutputSettings, Targets
from kvrelay.cli.flags import log_as
from kvrelay.cli.given import at_home, given, refuse
from kvrelay.launch.child import process_pool
from kvrelay.plan.settings import CheckSettings, PlanSettings, ScalingSettings
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import PairingPolicy

_HIGHEST_LOAD = 4


def plan(settings: PlanSettings, scaling: ScalingSettings, output: OutputSettings, validation: CheckSettings) -> None:
    """Find the best split of GPUs between prefill and decode.

    It replays a trace through the real routing and scheduling code on virtual time, with step times that
    `kvrelay bench` has measured.
    """
    log_as("plan")
    from kvrelay.bench.output import check as check_files
    from kvrelay.bench.results import write_json
    from kvrelay.plan import check, inputs, report, search
    from kvrelay.plan.runs import Study
    from kvrelay.sim.replay import Layout

    settings, output, validation = at_home(settings), at_home(output), at_home(validation)
    check_files(output)
    if validation.check:
        refuse([*given(settings, scaling), *given(output).keys() & {"plot"}], "with --check")
        check.show(differences := check.differences(validation.check))
        if output.json:
            write_json(differences, output.json)
        return
    if not (settings.trace and settings.gpus):
        raise StartupError("give --trace and --gpus, or --check")
    if settings.as_recorded:
        refuse([*given(scaling), *given(output).keys() & {"plot"}], "with --as-recorded")
        refuse(
            given(settings).keys() & {"step_tokens"} if settings.prefill else (), "with --as-recorded and prefill nodes"
        )
    _check_split(settings.gpus, settings.prefill, settings.as_recorded)
    policies, loads = _policies(settings.pairing, settings.as_recorded), _loads(scaling.loads)
    profile = inputs.profile_in(settings.profile, settings.link_speed, is_split=settings.prefill != 0)
    study = Study(inputs.trace_in(settings.trace), profile, Targets(settings.target_ttft, settings.target_tpot))

    processes = process_pool(settings.processes or host.cores(), "fork")
    try:
        if settings.as_recorded:
            prefill = settings.prefill or 0
            layouts = [Layout(prefill, settings.gpus - prefill, settings.step_tokens, policy) for policy in policies]
            found = search.replay(study, layouts, processes)
        else:
            searching = search.Search(study, settings.gpus, scaling.seconds, processes)
            found = searching.plan(loads, settings.prefill, settings.step_tokens, policies[0])
    finally:
        processes.shutdown(cancel_futures=True)
    report.show(found)
    if output.json:
        write_json(found, output.json)
    if output.plot:
        report.draw(found, output.plot)


def _check_split(gpus: int, prefill: int | None, as_recorded: bool) -> None:
    if as_recorded and prefill is None:
        raise StartupError("--as-recorded needs --prefill; 0 is colocated")
    if not as_recorded and (gpus < 2 or prefill == 0):
        raise StartupError("a split needs --gpus 2 and --prefill 1 at the least; --as-recorded plays any one cluster")
    if (prefill or 0) >= gpus:
        raise StartupError(f"--prefill {prefill} leaves none of --gpus {gpus} to decode")


def _policies(text: str, several: bool) -> list[PairingPolicy]:
    known: dict[str, PairingPolicy] = {name: name for name in get_args(PairingPolicy)}
    names = text.replace(",", " ").split()
    if not names or not known.keys() >= set(names):
        raise StartupError(f"--pairing takes {', '.join(known)}, not {text!r}")
    if len(names) > 1 and not several:
        raise StartupError("several --pairing policies need --as-recorded")
    return [known[name] for name in names]


def _loads(text: str) -> list[float]:
    from kvrelay.bench.points import levels

    if (loads := sorted(set(levels(text, "--loads", float))))[-1] > _HIGHEST_LOAD:
        raise StartupError(f"--loads are shares, as in 0.5,0.8, and at most {_HIGHEST_LOAD}")
    return loads
