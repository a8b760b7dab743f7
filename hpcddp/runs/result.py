"""What result.json holds. docs/formats.md describes the fields, and `Record` makes every change to them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal

from hpcddp.errors import EXIT_PARITY, EXIT_STALL, EXIT_STOPPED, Finding
from hpcddp.runs.coverage import Coverage
from hpcddp.runs.folder import FORMAT

STATUSES = {0: "ok", EXIT_PARITY: "parity_failed", EXIT_STALL: "stalled", EXIT_STOPPED: "stopped"}
_ALWAYS_LISTED = ("replicas", "finite", "reduction", "reference")  # any other check is listed once it is turned on


@dataclass(frozen=True)
class CheckStatus:
    """How one check has fared, and how much it compared at its last step."""

    status: Literal["off", "not_applicable", "passed", "warned", "failed"] = "off"
    steps: int = 0
    tensors: int = 0
    bytes: int = 0
    note: str | None = None
    coverage: Coverage | None = None


@dataclass(frozen=True)
class RankError:
    """The first failure of a run that ended with an error."""

    rank: int | None
    host: str | None
    message: str


@dataclass(frozen=True)
class Kernels:
    """What computed a language model's attention, its loss and its experts."""

    attention: str
    loss: str
    not_used: Mapping[str, str]  # the kernels that the backend would have preferred, each with the reason
    experts: str | None = None
    compiled: tuple[str, ...] | None = None  # under --compile: the classes of the blocks, and "the loss"
    products: str | None = None  # of the blocks' linear layers, under --precision fp8


@dataclass(frozen=True, kw_only=True)
class Result:
    """A run's verdict at one moment. It never changes, so any thread may read it."""

    format: int = FORMAT
    status: str | None = None
    exit_status: int | None = None
    attempt: int = 1
    steps: int = 0
    world_size: int
    nodes: int
    backend: str
    strategy: str
    checks: Mapping[str, CheckStatus] = field(default_factory=lambda: dict.fromkeys(_ALWAYS_LISTED, CheckStatus()))
    last_verified_step: int | None = None
    parity_every: int | None = None
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    transient: tuple[Finding, ...] = ()
    suspect_hosts: tuple[str, ...] = ()
    error: RankError | None = None
    resumed_from: str | None = None
    skipped_steps: tuple[tuple[int, int], ...] = ()
    checkpoint: int | None = None
    kernels: Kernels | None = None

    def to_dict(self, *names: str) -> dict[str, Any]:
        """The named fields, or all of them, as result.json has them."""
        names = names or tuple(spec.name for spec in fields(self))
        return {name: _plain(getattr(self, name)) for name in names if name != "kernels" or self.kernels}


def _plain(value: Any) -> Any:
    if isinstance(value, CheckStatus | Coverage | Kernels):
        return {name: _plain(item) for name, item in vars(value).items() if item is not None}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value
