"""Loads LoRA adapters into one rank's adapter slots."""

from functools import partial

from kvrelay.checkpoint.lora import SavedAdapter, find_adapter, read_adapter, startup_adapter_paths
from kvrelay.engine.layers.lora import LoRABackend, LoRABank
from kvrelay.engine.models import Model
from kvrelay.engine.weights.loaded import LoadedWeights
from kvrelay.node.control.reconciler import LoraReconciler
from kvrelay.node.rank_group import RankGroup
from kvrelay.protocol.commands import CheckAdapter, LoadAdapter
from kvrelay.protocol.desired_state import LoraAdapter
from kvrelay.protocol.errors import CheckpointError, CommandError, StartupError, blaming
from kvrelay.settings import NodeSettings


class LoraLoader:
    def __init__(self, settings: NodeSettings, model: Model, weights: LoadedWeights) -> None:
        self._weights = weights
        self._root, self._startup_paths = settings.lora_root, startup_adapter_paths(settings)
        self._bank = next(
            (builder.bank for builder in model.metadata_builders if isinstance(builder, LoRABackend)), None
        )
        if (settings.lora or settings.max_loras) and not self._bank:
            raise StartupError(f"--lora and --max-loras do not work with {model.config.model_type}")

    def load_initial(self, group: RankGroup) -> LoraReconciler:
        """Loads the adapters of `--lora`, and returns the scheduler's table of them."""
        loaded, bank = {}, self._bank
        if bank and group.parallel.pp > 1:
            for shapes in group.exchange_at_startup("adaptable", bank.shapes):
                bank.shapes |= {name: (outputs, inputs) for name, (outputs, inputs) in shapes.items()}
        for name, path in self._startup_paths.items():
            assert bank is not None
            with blaming(f"--lora {name}={path}"):
                saved = self._read(bank, path, None)
                if saved.digest not in bank.loaded:
                    bank.write(len(bank.loaded), saved)
            loaded[name] = LoraAdapter(path, saved.digest)
        if len(set(group.exchange_at_startup("adapters", str((bank and bank.capacity, loaded))))) > 1:
            raise StartupError("the ranks were given different adapters, or different room for them")
        return LoraReconciler(bank.capacity.slots if bank else 0, loaded)

    def execute(self, command: CheckAdapter | LoadAdapter) -> bytes:
        """Checks or loads an adapter, and returns its digest. It is slow, so not for the step loop's thread."""
        if not (bank := self._bank):
            raise CommandError("it was started without --lora or --max-loras")
        with blaming(f"the adapter at {command.path!r}"):
            if isinstance(command, CheckAdapter):
                bank.check(saved := self._read(bank, command.path, self._root, not (self._root or command.is_local)))
            else:
                saved = self._read(
                    bank, command.path, None if command.path in self._startup_paths.values() else self._root
                )
                if saved.digest != command.digest:
                    raise CommandError("it has changed since it was loaded into the cluster, or differs between hosts")
                bank.write(command.slot, saved)
        return saved.digest.encode()

    def clipped(self) -> list[str]:
        """The digests of the loaded adapters that the KV scales have no room for, now that the weights have changed."""
        if not (bank := self._bank):
            return []
        digests = []
        for digest, (slot, _) in bank.loaded.items():
            try:
                self._weights.check_adapter(partial(bank.loaded_matrices, slot))
            except CheckpointError:
                digests.append(digest)
        return digests

    def _read(self, bank: LoRABank, path: str, root: str | None, hub_only: bool = False) -> SavedAdapter:
        saved = read_adapter(find_adapter(path, root, hub_only), bank.shapes, bank.capacity.rank)
        self._weights.check_adapter(partial(bank.saved_matrices, saved))
        return saved
