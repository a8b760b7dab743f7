"""`--monitor` and `--patience`: which evaluation is the best so far, and when to give up on a better one."""

import difflib
import math
import re
from collections.abc import Mapping
from typing import Any

from hpcddp.config.options import Options, parse_monitor
from hpcddp.errors import HpcddpError, UsageError
from hpcddp.launch.logs import log
from hpcddp.storage.manifest import Manifest, monitored

_USUALLY_RISES = re.compile(r"(^|[^a-z])(acc|accuracy|auc|auroc|f1|precision|recall|r2|iou|dice|bleu|rouge)($|[^a-z])")


class Best:
    """It counts only the evaluations that --eval-every asks for, so a run is the same wherever it was cut in two."""

    def __init__(self, options: Options) -> None:
        self.name, self.mode = parse_monitor(options.monitor)
        self._patience = options.patience
        self.value: float | None = None
        self.step: int | None = None
        self.without_gain = 0
        if options.monitor == self.name and _USUALLY_RISES.search(self.name.lower()):
            log.warning(f"--monitor {self.name} takes the lowest for the best; write {self.name}:max, or :min.")

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self.without_gain >= self._patience

    def observe(self, step: int, value: float) -> None:
        """Count an evaluation. Of equals the earliest is the best, and a value that is not finite never is."""
        gain = self.value is None or (value < self.value if self.mode == "min" else value > self.value)
        if gain and math.isfinite(value):
            self.value, self.step, self.without_gain = value, step, 0
        else:
            self.without_gain += 1

    def entries(self, evaluation: Mapping[str, float] | None) -> Manifest:
        """For the manifest of a checkpoint whose step had this evaluation, or none."""
        value = (evaluation or {}).get(self.name, math.nan)
        entry: dict[str, Any] = {"name": self.name, "mode": self.mode, "value": value if math.isfinite(value) else None}
        return {"monitor": entry | {"best": self.value, "best_step": self.step, "without_gain": self.without_gain}}

    def load(self, manifest: Manifest) -> None:
        """The count starts afresh where the checkpoint's run went by another metric."""
        entry = manifest.get("monitor", {}) if monitored(manifest)[:2] == (self.name, self.mode) else {}
        self.value, self.step = entry.get("best"), entry.get("best_step")
        self.without_gain = entry.get("without_gain", 0)


def unknown_metric(name: str, names: list[str]) -> HpcddpError:
    """The refusal of a --monitor that is none of these names."""
    names = [each for each in names if each != "samples"]
    # The averaged weights' names have a prefix, which would make them the nearest to val_auc.
    close = difflib.get_close_matches(name, [each for each in names if each[:4] != "ema_" or "ema" in name], 1)
    guess = f"did you mean {close[0]}? There are" if close else "use one of"
    return UsageError(
        f"--monitor {name} is no held-out metric; {guess} {', '.join(names)}. Then go on with --resume, and "
        "the best is sought among the later evaluations; or start anew."
    ).on_every_rank()
