"""The reference check where no process repeats the whole step, and what it says of a wrong module."""

import math
from contextlib import nullcontext
from dataclasses import replace

from hpcddp.checks.base import Check, CheckOutcome
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.reference.modules.comparison import Findings, ModuleComparison
from hpcddp.checks.reference.modules.taps import is_inside
from hpcddp.config.settings import CheckConfig
from hpcddp.errors import Finding, UsageError, name_some
from hpcddp.launch.logs import log
from hpcddp.runs.coverage import Coverage

UNASKED_SECONDS = 60
ASKED_SECONDS = 3600
CLAIM = "equal to plain PyTorch's, within rounding"


class ModuleCheck(Check):
    """It runs once, after the first step. Where nobody `asked` for it, it is brief and only warns."""

    name = "reference"
    claim = CLAIM
    in_budget = False

    def __init__(self, subject: EngineSubject, config: CheckConfig, comparison: ModuleComparison, asked: bool) -> None:
        super().__init__(subject, config)
        self._comparison = comparison
        self._asked, self._done = asked, False
        self._parallel = subject.engine.parallel

    def demands(self, step: int) -> bool:
        return not self._done

    def after_step(self, step: int) -> CheckOutcome:
        if self._done:
            return CheckOutcome()
        self._done = True
        if not self._asked:
            log.info(f"comparing the modules with a CPU's, for up to {UNASKED_SECONDS} s; --reference 0 skips this")
        with nullcontext() if self._asked else self._parallel.compiler.without_blocks():
            found = self._comparison.run(ASKED_SECONDS if self._asked else UNASKED_SECONDS, thorough=self._asked)
        verdict = found.verdict
        if verdict.wrong is not None:
            finding = self._finding(step, found)
            return CheckOutcome(findings=[finding]) if self._asked else CheckOutcome(warnings=[finding])
        sizes = {name: math.prod(shape) for name, shape in self.subject.names.shapes.items()}
        covered = verdict.weights | {name for name in sizes if name.rpartition(".")[0] in verdict.modules}
        compared = sum(sizes[name] for name in covered)
        left_out = _left_out(found)
        if not (compared or left_out):
            left_out = ("the model: no module with a weight was seen to run",)
        if not compared and self._asked:
            raise UsageError(
                f"--reference could compare no module ({left_out[0]}). Give the job more memory, try it with a smaller "
                "model, or drop the option."
            ).on_every_rank()
        if not compared:
            return CheckOutcome(note="; ".join(left_out))
        share = found.data_ranks / self._parallel.mesh.data_size
        coverage = Coverage(compared / (sum(sizes.values()) or 1), share, not_compared=left_out)
        note = "module by module on one microbatch, without dropout; the reduction and the update are not compared"
        if self._parallel.compiler.used and not self._asked:
            note += "; the blocks ran uncompiled, and the compiled ones were compared with those at the start"
        return CheckOutcome(tensors=verdict.tensors, bytes=verdict.bytes, note=note, coverage=coverage)

    def with_module(self, finding: Finding) -> Finding:
        """A finding about a whole step, with the module that is to blame if there is one."""
        if self._parallel.compiled_whole:
            return finding
        found = self._comparison.run(ASKED_SECONDS, thorough=True)
        if found.verdict.wrong is None:
            return finding
        own = self._finding(finding.step, found)
        return replace(own, tensors=finding.tensors, evidence=f"{finding.evidence}\n{own.evidence}")

    def _finding(self, step: int, found: Findings) -> Finding:
        wrong = found.verdict.wrong
        assert wrong is not None and wrong.module is not None
        key, scale = wrong.key, wrong.norm or 1.0
        tensor = "its" if key.path == wrong.module else f"{key.path}'s"
        tensor = key.path if key.side == "weight" else f"{tensor} {key.side}"
        direction = "backward" if key.backward else "forward"
        evidence = (
            f"Given the same inputs, a plain CPU copy of {wrong.module or 'the model'} ({found.verdict.kind}) differs "
            f"in {direction}: {'the gradient of ' if key.backward else ''}{tensor} is off by {wrong.error / scale:.3g} "
            f"of its size, where rounding explains {wrong.tolerance / scale:.2g}. The inputs were taken in an extra "
            "pass without dropout"
        )
        evidence += ", whose graph has them as outputs and so is not the one that trains." if self._lazy else "."
        children = any(is_inside(other, wrong.module) for other in found.verdict.modules - {wrong.module})
        cause = (
            f"The {direction} pass of this module's own code{', outside its children,' if children else ''} computes "
            "something else than plain PyTorch does: a device kernel, the compiler, the way that it is split, or code "
            "that depends on the rank."
        )
        advice = (
            "Look in its code for what depends on the rank or the device. If there is nothing, write its operators in "
            "another way, and send this finding to the device's vendor."
        )
        finding = self.finding(
            "wrong_gradient", step, found.ranks, [key.path] if key.side == "weight" else [], evidence, cause, advice
        )
        return replace(finding, module=wrong.module or type(self._parallel.module).__name__)

    @property
    def _lazy(self) -> bool:
        return self._parallel.backend.lazy


def _left_out(found: Findings) -> tuple[str, ...]:
    by_reason: dict[str, list[str]] = {}
    for path, reason in found.verdict.left_out.items():
        by_reason.setdefault(reason, []).append(path or "the model")
    return tuple(f"{name_some(sorted(paths), 3)}: {reason}" for reason, paths in by_reason.items())
