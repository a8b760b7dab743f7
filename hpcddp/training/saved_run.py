"""What is recorded of the run behind some saved weights, and the options that evaluate them as it did."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcddp.checkpointing.checkpoints import Checkpoint
from hpcddp.config.files import Setting, recorded_settings
from hpcddp.config.options import DEFAULT_BATCH_SIZE, Options
from hpcddp.config.values import overlay
from hpcddp.errors import UsageError
from hpcddp.runs.folder import read_config
from hpcddp.storage.manifest import NAME, is_of_train, read_manifest, read_manifests

_LAYOUT = ("strategy", "stages", "balance", "shard_size", "tensor_parallel", "sequence_parallel")


@dataclass(frozen=True)
class SavedRun:
    """`options` are empty where `train` did not write the weights."""

    source: Path
    options: dict[str, Any] = field(default_factory=dict)  # with the layout and batch that they came to
    fields: dict[str, Any] = field(default_factory=dict)
    ranks: int = 0  # where it is not known
    checkpoint: Checkpoint | None = None  # the source itself, or its run's newest

    @classmethod
    def of(cls, source: Path) -> "SavedRun":
        """`source` is a checkpoint, or a file in a run's folder."""
        if (source / NAME).exists():
            manifest = read_manifest(source)
            if not is_of_train(manifest):
                return cls(source)
            run = manifest["extra"]["train"]
            settled = run.get("layout", {}).get("options", {}) | {"global_batch_size": run["global_batch_size"]}
            options = overlay(run["options"], settled)
            return cls(source, options, run["fields"], manifest["layout"][0], Checkpoint(source, manifest))
        folder = source.parent.parent if source.parent.name == "parity" else source.parent
        config = read_config(folder) if source.suffix == ".h5" else None
        if config is None or config["command"] != "train":
            return cls(source)
        checkpoints = [Checkpoint(*each) for each in read_manifests(folder / "checkpoints").items()]
        newest = next((each for each in reversed(checkpoints) if is_of_train(each.manifest)), None)
        options = overlay(config["options"], config.get("settled", {}))
        return cls(source, options, config["workload"], config["world_size"], newest)

    def workload_name(self) -> str:
        """As `--workload` takes it."""
        if not self.options:
            raise UsageError(f"{self.source} records no workload; name the one that builds its model with --workload.")
        return str(self.options["workload"])

    def fields_of(self, cls: type) -> list[Setting]:
        """The run's fields, unless this is another workload."""
        name = self.options.get("workload", "").rpartition(":")[2].casefold()
        same = name in (base.__name__.casefold() for base in cls.__mro__)
        return recorded_settings(self.fields, "workload", str(self.source)) if same else []

    def options_on(self, ranks: int, given: dict[str, Any]) -> Options:
        """On the run's own number of ranks it keeps its layout and batch, unless the command gives a layout."""
        saved, strategy = self.options, self.options.get("strategy")
        if given.get("strategy") == "auto":
            raise UsageError("--strategy auto plans for training; drop it, or name a strategy.")
        if saved.get("precision") == "fp8":  # which is a way to train, and which few devices have
            saved = {**saved, "precision": "bf16"}
        kept = ["workload", "seed", "precision", "deterministic"]
        if ranks == self.ranks and strategy != "auto" and not given.keys() & _LAYOUT:
            kept += [*_LAYOUT, "batch_size", "global_batch_size"]
            if not given.keys() & {"batch_size", "global_batch_size"}:
                kept.append("microbatches")
            return Options(**overlay({name: saved[name] for name in kept if name in saved}, given))
        share = -(-(saved.get("global_batch_size") or 0) // max(1, self.ranks))
        rows = -(-(saved.get("batch_size") or share or DEFAULT_BATCH_SIZE) // (saved.get("microbatches") or 1))
        fresh = {"strategy": "fsdp" if strategy == "fsdp" else "ddp", "batch_size": rows, "microbatches": 1}
        return Options(**overlay({name: saved[name] for name in kept if name in saved}, fresh, given))
