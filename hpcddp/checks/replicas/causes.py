"""From ranks that disagree to the likely cause."""

import json
from dataclasses import dataclass

from hpcddp.checks.interval import Moment
from hpcddp.checks.replicas.difference import Difference, measure
from hpcddp.checks.replicas.vote import Disagreement
from hpcddp.errors import Finding, counted, name_ranks, name_some
from hpcddp.launch.job import Job
from hpcddp.launch.topology import Topology
from hpcddp.tensors.placement import LocalTensor
from hpcddp.tensors.transfer import Wanted, stream

_MOST_FINDINGS = 8
_SAMPLES_PER_KIND = 4
_KINDS = {"grads": "gradient", "weights": "weight", "optimizer": "optimizer state tensor", "buffers": "buffer"}

# Each cause's code, its explanation, and what to try.
CAUSES = {
    "initial_weights_differ": (
        "The initial weights differ: the ranks built or loaded different models, and nothing made them equal.",
        "Seed every rank alike before building the model, or broadcast rank 0's weights. Load a checkpoint on every "
        "rank, or before wrapping the model. If you do, look for a layer that changes weights in its forward pass.",
    ),
    "never_reduced": (
        "The gradients were never reduced, so each rank is training a model of its own.",
        "Call the DistributedDataParallel wrapper itself, not its .module or the model that it wraps, and run the "
        "last backward before each step outside no_sync(). If you do, look for noise added to the gradients since. "
        "For a local SGD of your own making, give --ignore-tensors '*'.",
    ),
    "left_out_of_reduction": (
        "These tensors were left out of the reduction; the other gradients agree.",
        "Look for parameters that were added, replaced or unfrozen after the model was wrapped, or that the optimizer "
        "holds and the wrapper does not. If they are meant to differ by rank, name them in --ignore-tensors.",
    ),
    "wrong_clipping": (
        "Ranks scaled the same gradient by different factors: it was clipped by a local norm, not the global one.",
        "Clip after the reduction, over all of the model's parameters, with the same limit on every rank.",
    ),
    "learning_rate_differs": (
        "The learning rate or another optimizer setting differs between ranks.",
        "Step the scheduler on every rank, and give one that watches a metric the same reduced value everywhere.",
    ),
    "optimizer_state_differs": (
        "The optimizer state differs, so equal gradients give different updates.",
        "Load or reset the optimizer's state on every rank, and let all ranks take or skip each step together.",
    ),
    "bit_flip": (
        "An isolated bit flip: too few elements differ for a calculation to be the cause, so suspect the host's "
        "memory or device.",
        "Run again with that host excluded, from the last checkpoint if there is one, and run `hpcddp doctor` on it.",
    ),
    "host_differs": (
        "All ranks of one host agree with each other and differ from the rest, so that host has other software, "
        "settings, files or hardware, or reduces only within itself.",
        "Run `hpcddp doctor` on this allocation to compare versions and test the collectives; exclude the host.",
    ),
    "wrong_answer": (
        "The device got a computation with a known answer wrong, so its results cannot be trusted.",
        "Resume from the last checkpoint with that host excluded, and report the host.",
    ),
    "gradient_differs": (
        "The gradient differs on these ranks after the reduction. The evidence is ambiguous: code that runs on some "
        "ranks only changed it, or the collective delivered it wrong.",
        "Look for rank-dependent code between backward and the step. If there is none, run `hpcddp doctor`.",
    ),
    "weights_differ": (
        "The weights differ, with nothing in this step's gradients or optimizer to explain it. The evidence is "
        "ambiguous: some ranks changed them outside the optimizer, missed an update, or have bad memory.",
        "Look for code that writes weights on some ranks only, such as loading a checkpoint or swapping in an average. "
        "--parity-every 1 finds the first bad step.",
    ),
    "buffers_differ": (
        "These buffers differ and are not running statistics. The evidence is ambiguous: they were initialised "
        "differently, changed on some ranks only, or are meant to be local.",
        "Initialise them alike or broadcast them. If they are meant to differ by rank, name them in --ignore-tensors.",
    ),
}


def finding(
    topology: Topology,
    check: str,
    code: str,
    step: int,
    ranks: list[int],
    tensors: list[str],
    evidence: str,
    cause: tuple[str, str],
) -> Finding:
    """A finding with its ranks' hosts. `cause` is the explanation and the advice."""
    return Finding(check, code, step, ranks, topology.hosts_of(ranks), tensors, evidence, *cause)


def tensor_names(keys: list[str]) -> list[str]:
    """The parameters and buffers behind some pieces' keys."""
    pairs = [key.partition("/")[::2] for key in keys if not key.startswith("settings/")]
    return list(dict.fromkeys(name.rpartition(":")[0] if kind == "optimizer" else name for kind, name in pairs))


@dataclass
class _Case:
    """The disagreements that one set of ranks is behind."""

    ranks: list[int]
    parts: list[Disagreement]

    def keys(self, kind: str) -> list[str]:
        return list(dict.fromkeys(key for part in self.parts for key in part.tensors if key.startswith(kind + "/")))

    def samples(self) -> list[tuple[str, int, int]]:
        """A few tensors of each kind, with a rank that is off and one to compare it with."""
        found = []
        for kind in (*_KINDS, "settings"):
            pairs = [(key, part) for part in self.parts for key in part.tensors if key.startswith(kind + "/")]
            found += [(key, int(part.group(1)[0]), int(part.group(0)[0])) for key, part in pairs[:_SAMPLES_PER_KIND]]
        return found


def _cases(disagreements: list[Disagreement]) -> list[_Case]:
    cases: list[tuple[set[int], _Case]] = []
    for part in sorted(disagreements, key=lambda found: -len(found.culprits)):
        ranks = part.culprits.tolist()
        case = next((case for members, case in cases if members.issuperset(ranks)), None)
        if case is not None:
            case.parts.append(part)
        elif len(cases) < _MOST_FINDINGS:
            cases.append((set(ranks), _Case(ranks, [part])))
    return [case for _, case in cases]


def diagnose(
    job: Job,
    pieces: list[LocalTensor],
    disagreements: list[Disagreement],
    wrong: list[int],
    moment: Moment,
) -> list[Finding]:
    """Every rank must call it; rank 0 gives the disagreements and gets the findings.

    `wrong` are the ranks that failed the known answer.
    """
    # A gradient with one value throughout may be equal on all ranks without ever having been reduced.
    shared = [local for local in pieces if local.kind == "grads" and len(local.peers) > 1]
    varied = job.channel.gather([local.key for local in shared if local.peers[0] == job.rank and _varies(local)])
    differing = {key for part in disagreements for key in part.tensors}
    some_reduced = any(key not in differing for keys in varied for key in keys)
    cases = _cases(disagreements)
    samples = [case.samples() for case in cases]
    wanted: list[Wanted] = [(rank, key) for own in samples for key, *ranks in own for rank in ranks]
    incoming = stream(job, pieces, wanted)
    findings = []
    for case, own in zip(cases, samples):
        measured: dict[str, tuple[Difference, str]] = {}
        for key, odd, other in own:
            one, two = (None if piece is None else piece.tensor for piece in (next(incoming), next(incoming)))
            if key.startswith("settings/") and one is not None and two is not None:
                difference = Difference(
                    0, unlike=_settings_gap(*(json.loads(text.numpy().tobytes()) for text in (one, two)))
                )
            else:
                difference = measure(one, two)
            measured[key] = difference, f"{key} on rank {odd} against rank {other}: {difference}."
        findings.append(_explain(job.topology, case, measured, some_reduced, wrong, moment))
    for _ in incoming:
        pass
    return _merged(job.topology, findings)


def _merged(topology: Topology, findings: list[Finding]) -> list[Finding]:
    """One bug can put other ranks in the minority for each tensor. Separate bit flips stay separate."""
    first: dict[object, Finding] = {}
    for found in findings:
        kept = first.setdefault(id(found) if found.code == "bit_flip" else found.code, found)
        kept.ranks = sorted({*kept.ranks, *found.ranks})
        kept.hosts = topology.hosts_of(kept.ranks)
        kept.tensors = list(dict.fromkeys(kept.tensors + found.tensors))
    return list(first.values())


def _varies(piece: LocalTensor) -> bool:
    values = piece.host().view(-1)
    return bool((values != values[:1]).any())


def _settings_gap(one: list[dict[str, object]], other: list[dict[str, object]]) -> str:
    gaps = [
        f"{key} of group {number} is {mine.get(key)} against {theirs.get(key)}"
        for number, (mine, theirs) in enumerate(zip(one, other))
        for key in {**mine, **theirs}
        if mine.get(key) != theirs.get(key)
    ]
    return name_some(gaps, 3) or f"there are {len(one)} groups against {len(other)}"


def _whole_hosts(topology: Topology, part: Disagreement) -> bool:
    """Whether the groups that agree are made of whole hosts, which is a sign only where a host has several ranks."""
    label = dict(zip(part.table.ranks.tolist(), part.labels[part.table.variant].tolist()))
    by_node = [[label[rank] for rank in node if rank in label] for node in topology.nodes]
    hosts = [labels for labels in by_node if labels]
    return len(hosts) > 1 and all(len(set(labels)) == 1 and (len(labels) > 1 or labels[0] == 0) for labels in hosts)


def _classify(
    topology: Topology, case: _Case, measured: dict[str, Difference], some_reduced: bool, moment: Moment
) -> tuple[str, str]:
    """The cause's code, and the kind of tensor that shows it best."""
    if case.keys("settings"):
        return "learning_rate_differs", "settings"
    kind = next(kind for kind in ("grads", "optimizer", "weights", "buffers") if case.keys(kind))
    by_host = all(_whole_hosts(topology, part) for part in case.parts)
    few = len(tensor_names([key for part in case.parts for key in part.tensors])) <= 3
    if (
        few
        and not by_host
        and all(difference.isolated for difference in measured.values())
        and all(len(part.sizes) == 2 for part in case.parts)
    ):
        return "bit_flip", kind
    if moment.before_updates:
        if case.keys("weights") and kind != "grads":
            return "initial_weights_differ", "weights"
    elif by_host:
        return "host_differs", kind
    if kind == "grads":
        gradients = [found for key, found in measured.items() if key.startswith("grads/") and found.changed > 2]
        if gradients and all(found.factor is not None for found in gradients):
            return "wrong_clipping", kind
        # Unreduced gradients differ between every two ranks.
        if any(
            2 * len(part.sizes) > len(part.table.ranks) and part.tie
            for part in case.parts
            if any(key.startswith("grads/") for key in part.tensors)
        ):
            return "left_out_of_reduction" if some_reduced else "never_reduced", kind
        return "gradient_differs", kind
    codes = {"optimizer": "optimizer_state_differs", "weights": "weights_differ", "buffers": "buffers_differ"}
    return codes[kind], kind


def _when(moment: Moment) -> str:
    if moment.before_updates:
        return f"right after resuming from step {moment.step}" if moment.step else "before the first update"
    if moment.since is None:
        return "at the first check"
    return f"since step {moment.since}, when they last agreed" if moment.since else "since the start, when they agreed"


def _explain(
    topology: Topology,
    case: _Case,
    measured: dict[str, tuple[Difference, str]],
    some_reduced: bool,
    wrong: list[int],
    moment: Moment,
) -> Finding:
    differences = {key: difference for key, (difference, _) in measured.items()}
    code, kind = _classify(topology, case, differences, some_reduced, moment)
    ranks, first = case.ranks, case.parts[0]
    what = [counted(len(case.keys(sort)), noun) for sort, noun in _KINDS.items() if case.keys(sort)]
    if case.keys("settings"):
        what.append("the optimizer's settings")
    if not first.tie:
        who = f"on {name_ranks(ranks)} from the other {len(first.table.ranks) - len(first.culprits)}"
    elif len(first.sizes) == len(ranks) > 2:
        who = "between every two ranks"
    else:
        sides = " and ".join(name_ranks(group.tolist()) for group in first.groups[:3])
        who = f"between {sides}, with no majority to say which is right"
    evidence = f"Differing {who}, {_when(moment)}: {', '.join(what)}. "
    evidence += next(text for key, (_, text) in measured.items() if key.startswith(kind + "/"))
    guilty = sorted(set(wrong) & set(ranks))
    if guilty:
        code, ranks = "wrong_answer", guilty
        evidence += f" The known answer came out wrong on {name_ranks(guilty)}."
    keys = [key for sort in (kind, *_KINDS) for key in case.keys(sort)]
    return finding(topology, "replicas", code, moment.step, ranks, tensor_names(keys), evidence, CAUSES[code])
