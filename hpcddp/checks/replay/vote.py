"""Who is wrong, given several runs of each data rank's batch. Numbers only."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np


class WrongRun(NamedTuple):
    batch: int  # the data rank whose batch it is
    run: int
    right: int  # a run that shows what it should have given


@dataclass
class Vote:
    """`noise`: runs differ wherever they are. `tie`: two sides differ, each steadily. `by_rank`: no two agree."""

    kind: Literal["agreed", "fault", "tie", "noise", "by_rank"] = "agreed"
    size: float = 0.0  # of the largest difference that it rests on
    wrong: dict[int, list[WrongRun]] = field(default_factory=dict)  # by the data rank that ran them

    @property
    def lasting(self) -> bool:
        return self.kind != "fault" or any(len(runs) > 1 for runs in self.wrong.values())


def count_votes(shifts: Sequence[int], gaps: np.ndarray, tolerance: float) -> Vote:
    """`gaps[batch, one, other]` is between two runs of a batch, and `shifts` says how far on each run's data rank is.

    Run 0 may be a trace of norms, which seems to agree with too much, so it never counts toward a majority.
    """
    data_ranks, same = len(gaps), gaps <= tolerance
    wrong: dict[int, list[WrongRun]] = defaultdict(list)
    undecided: dict[str, float] = {}
    for batch in np.flatnonzero(~same.all((1, 2))).tolist():
        right = _right_run(shifts, same[batch])
        if isinstance(right, str):
            undecided[right] = max(undecided.get(right, 0.0), float(gaps[batch].max()))
            continue
        for run in np.flatnonzero(~same[batch, right]).tolist():
            wrong[(batch + shifts[run]) % data_ranks].append(WrongRun(batch, run, right))
    if "noise" in undecided:
        return Vote("noise", undecided["noise"])
    if wrong:
        vote = Vote("fault", max(float(gaps[each]) for runs in wrong.values() for each in runs), dict(wrong))
        if data_ranks > 1 and 2 * len(wrong) > data_ranks:  # most devices do not fail at once
            return Vote("tie" if vote.lasting and any(shifts) else "noise", vote.size)
        return vote
    if "tie" in undecided:
        return Vote("tie", undecided["tie"])
    return Vote("by_rank", undecided["by_rank"]) if undecided else Vote()


def _right_run(shifts: Sequence[int], same: np.ndarray) -> int | str:
    """A run of one batch that is right, or else the kind of vote that the batch asks for."""
    runs = range(len(shifts))
    by_shift = {shift: [run for run in runs if shifts[run] == shift] for shift in shifts}
    if len(by_shift) == 1:
        return next((run for run in runs[:0:-1] if same[run].sum() >= len(shifts) - 1), "noise")
    steady = [own for own in by_shift.values() if same[np.ix_(own, own)].all()]
    if len(by_shift) - len(steady) > 1:
        return "noise"
    for run in runs[:0:-1]:
        if len({shifts[other] for other in runs[1:] if same[run, other]}) > 1:
            return run
    if len(by_shift) > 2:
        return "by_rank"
    return "tie" if len(steady) == 2 else steady[0][-1]


def typical_noise(shifts: Sequence[int], gaps: np.ndarray) -> float:
    """How far a data rank's runs of one batch usually lie apart. One faulty data rank or run does not move it."""
    closest: list[float] = []
    for shift in set(shifts):
        own = [run for run in range(1, len(shifts)) if shifts[run] == shift]
        pairs = [gaps[:, one, other] for one in own for other in own if one < other]
        closest += np.min(pairs, 0).tolist() if pairs else []
    return sorted(closest)[(len(closest) - 1) // 2] if closest else 0.0
