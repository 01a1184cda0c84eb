"""Which part of a rank carries out which command. A new command is one more line here."""

import gc

from kvrelay.checkpoint.saved import Saved
from kvrelay.node.commands.adapters import AdapterLoader
from kvrelay.node.commands.broadcasts import Broadcasts
from kvrelay.node.commands.deeds import Doer
from kvrelay.node.commands.dials import Dials
from kvrelay.node.commands.expert_record import ExpertRecord
from kvrelay.node.commands.methods import Methods, RankContext
from kvrelay.node.commands.profiles import Profiles
from kvrelay.node.commands.sources import Sources
from kvrelay.node.commands.updater import Updater
from kvrelay.node.quarters import Quarters
from kvrelay.protocol import commands, tuning
from kvrelay.settings import NodeSettings


def doers(
    settings: NodeSettings,
    checkpoints: tuple[Saved, Saved | None],
    host: str,
    quarters: Quarters,
    adapters: AdapterLoader,
    profiler: Profiles,
    knobs: Dials,
) -> list[Doer]:
    """The handler of each admin command. A new command is one more line here."""
    models, group, device = quarters.models, quarters.group, quarters.sizes.device
    broadcasts = Broadcasts(group, device, host)
    sources = Sources(settings, broadcasts, device, group.shard.rank)
    on_new_digest = quarters.copier.rename if quarters.copier else lambda _: None
    updater = Updater(models.resident, group, sources, broadcasts, on_new_digest)
    context = RankContext(group.shard.rank, group.shard.ranks, device, models.resident)
    return [
        Doer(commands.RecordExperts, ExpertRecord(models.model, quarters).do),
        Doer(commands.CheckAdapter | commands.LoadAdapter, later=adapters.carry_out),
        Doer(commands.OfWeights, later=updater.carry_out),
        Doer(commands.OfGroups, later=broadcasts.carry_out),
        Doer(commands.Occupy, profiler.stop, quarters.carry_out),
        Doer(tuning.PrepareProfile, later=profiler.prepare),
        Doer(tuning.StartProfile, profiler.start),
        Doer(tuning.StopProfile, profiler.stop, profiler.carry_out),
        Doer(tuning.ReadShare | tuning.AddToMerged, later=profiler.carry_out),
        Doer(tuning.SlowDown, knobs.slow_down),
        Doer(tuning.Adjust, knobs.adjust),
        Doer(tuning.Call, later=Methods(context, group, *checkpoints, settings.weights_root).call),
        Doer(tuning.FreezeGc, lambda _: gc.freeze()),
    ]
