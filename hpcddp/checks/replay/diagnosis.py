"""From a vote on data ranks to findings that name ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from hpcddp.checks.replay.peers import Ring
from hpcddp.checks.replay.summaries import digests
from hpcddp.checks.replay.traces import Event, Trace, first_difference
from hpcddp.checks.replay.vote import Vote, WrongRun
from hpcddp.errors import Finding, name_ranks
from hpcddp.parallel.model import ParallelModel

_EXCLUDE = "Exclude the host and resume from the last checkpoint"
CAUSES = {
    "transient_fault": (
        "That device computed wrongly once. The batch is not the cause.",
        "--on-mismatch rollback goes on from the last checkpoint by itself. If it happens again, exclude the host.",
    ),
    "persistent_fault": (
        "That device computes wrongly again and again, unless the model or its loss acts on which rank it is on.",
        f"{_EXCLUDE} that is known to be good, and run `hpcddp doctor` on that host.",
    ),
    "peers_disagree": (
        "One side's devices compute wrongly, or the model or its loss acts on which rank it is on. Each side repeats "
        "its own bits and passes a test with a known answer, so two sides cannot show which is right.",
        "Run with three data ranks or more, on three hosts if you can, for a vote. If ranks are meant to compute "
        "differently, give --replay off.",
    ),
    "weights_differ": (
        "They did not hold the same weights, so memory is bad or something wrote to them.",
        f"{_EXCLUDE}.",
    ),
}


@dataclass
class Runs:
    """This rank's side of all runs of its data rank's batch."""

    shifts: list[int]
    traces: list[Trace]
    joined: bool = False  # all ranks computed together, as if they were one data rank


class Diagnosis:
    """Every rank must make each call, and gets the same."""

    def __init__(self, model: ParallelModel, ring: Ring) -> None:
        self._model, self._ring = model, ring

    def findings(self, step: int, vote: Vote, runs: Runs, tolerance: float) -> list[Finding]:
        """For a fault or a tie. The weights must be as the runs found them."""
        size = _size(vote.size, tolerance)
        if any(runs.shifts) and (ranks := self._with_other_weights()):
            return [self._finding("weights_differ", step, ranks, [], f"Their results for one batch differ {size}.")]
        if vote.kind == "tie":
            ranks, events = self.origins([self._disputed(runs)], runs, tolerance)
            ranks = sorted({self._ring.counterpart(rank, by) for rank in ranks for by in range(self._ring.size)})
            evidence = f"With the same batch, weights and seeds, these ranks' results differ {size}{_from(events)}."
            return [self._finding("peers_disagree", step, ranks, events, evidence)]
        by_code: dict[str, list[WrongRun]] = {}
        for wrong in vote.wrong.values():
            by_code.setdefault("persistent_fault" if len(wrong) > 1 else "transient_fault", []).append(wrong[0])
        return [self._fault(code, step, wrong, runs, tolerance, size) for code, wrong in by_code.items()]

    def _fault(self, code: str, step: int, wrong: list[WrongRun], runs: Runs, tolerance: float, size: str) -> Finding:
        ranks, events = self.origins(wrong, runs, tolerance)
        first, own = wrong[0], runs.shifts[wrong[0].run]
        others = [self._ring.counterpart(ranks[0], shift - own) for shift in set(runs.shifts) - {own}]
        work = "its own batch" if not own else f"the batch of rank {self._ring.counterpart(ranks[0], -own)}"
        compared = f"that of {name_ranks(others)}" if others else "those of three more runs"
        evidence = (
            f"For {work}, the result of rank {ranks[0]} differs {size} from {compared}, with the same weights and "
            f"seeds{_from(events)}. "
        )
        if code == "persistent_fault":
            evidence += "It was wrong again when it tried again."
        else:
            evidence += f"It was right in its other runs{'' if first.run == 0 else ', and in the first'}."
        if len(ranks) > len(wrong):
            evidence += " These ranks compute together, and it could not be narrowed down to one."
        return self._finding(code, step, ranks, events, evidence)

    def origins(self, wrong: Sequence[WrongRun], runs: Runs, tolerance: float) -> tuple[list[int], list[Event]]:
        """The ranks on which those runs went wrong, and not those that were only handed something wrong."""
        mesh, own = self._model.mesh, []
        for each in wrong:
            if runs.joined or each.batch == mesh.data_rank:
                event = first_difference(runs.traces[each.run], runs.traces[each.right], tolerance)
                own.append((each, self._ring.counterpart(mesh.rank, runs.shifts[each.run]), event))
        everyone = [entry for theirs in self._model.channel.allgather(own) for entry in theirs]
        found: dict[int, Event | None] = {}
        for run in dict.fromkeys(each for each, _, _ in everyone):
            events = {rank: event for each, rank, event in everyone if each == run}
            differing = {rank: event for rank, event in events.items() if event is not None}
            found |= (
                {rank: event for rank, event in differing.items() if event.kind != "received"} or differing or events
            )
        return sorted(found), [event for event in found.values() if event is not None]

    def _disputed(self, runs: Runs) -> WrongRun:
        """The peer's run of this data rank's batch, as if this data rank's last one were right."""
        last = max(run for run, shift in enumerate(runs.shifts) if not shift)
        peer = runs.shifts.index(next(filter(None, runs.shifts)))
        return WrongRun(self._model.mesh.data_rank, peer, last)

    def _with_other_weights(self) -> list[int]:
        model, mesh = self._model, self._model.mesh
        own = xxhash.xxh3_128_digest(b"".join(digests(model.backend, [local.tensor for local in model.weights()])))
        everyone, odd = model.channel.allgather(own), []
        for replicas in mesh.partition("replica"):
            held = [everyone[rank] for rank in replicas]
            usual = max(set(held), key=held.count)
            odd += [rank for rank in replicas if everyone[rank] != usual or 2 * held.count(usual) <= len(held)]
        return sorted(odd)

    def _finding(self, code: str, step: int, ranks: list[int], events: list[Event], evidence: str) -> Finding:
        tensors = list(dict.fromkeys(event.name for event in events if event.kind == "gradient"))
        hosts = self._model.job.topology.hosts_of(ranks)
        return Finding("replay", code, step, ranks, hosts, tensors, evidence, *CAUSES[code])


def _size(size: float, tolerance: float) -> str:
    if size > 1e9:
        return "wholly"
    noise = f", where noise explains {tolerance:.1g}," if tolerance else ""
    return "in the last bits" if size < 1e-6 and not tolerance else f"by {size:.2g} of its size{noise}"


def _from(events: list[Event]) -> str:
    if not events:
        return ""
    kind, name, forward, _ = events[0]
    if kind in ("loss", "gradient"):
        return ", first in the loss" if kind == "loss" else f", first in the gradient of {name}"
    if name.startswith("stage "):
        return f", first in what it {kind} {'to' if kind == 'sent' else 'from'} {name}"
    return f", first in what it {kind} in a collective of the {'forward' if forward else 'backward'} pass"
