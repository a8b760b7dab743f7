"""Weights that do not move: in no optimizer, without a gradient, or too coarse for their updates."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpcddp.checks.health.loop import Loop
from hpcddp.checks.health.mistakes import Mistake
from hpcddp.checks.subject import Subject
from hpcddp.errors import counted
from hpcddp.tensors.digests import digests_of
from hpcddp.tensors.host import dtype_name, to_host

_SAMPLE = 4096  # elements of each 16-bit weight
_FEW = 4  # so few elements may well have a gradient of exactly zero, as a bias before a softmax does
# peft's rows for a few tokens. An embedding's get no gradient while those tokens are padding, come last or are absent.
_TOKEN_ROWS = ".trainable_tokens_delta."


@dataclass
class _Still:
    """A weight that has not changed on this rank, and what the checked steps showed of it."""

    digest: bytes
    optimized: bool = False
    rate: bool = False  # above zero
    gradient: bool = False
    nonzero: bool = False


@dataclass
class _Narrow:
    """A sample of a 16-bit weight."""

    first: Tensor
    elements: int
    pushed: Tensor  # where it has had a gradient
    moved: Tensor


def _values(tensor: Tensor) -> Tensor:
    """Where any operator may read them: on XLA each would be a new graph."""
    return tensor.detach() if tensor.is_cuda and tensor.layout is torch.strided else to_host(tensor)


def _sample(tensor: Tensor) -> Tensor:
    return _values(tensor).reshape(-1)[:: tensor.numel() // _SAMPLE | 1].to("cpu", copy=True)


def _updates_in_place(optimizer: Optimizer) -> bool:
    """Another's step may keep what rounding loses, in a master copy or a compensation."""
    return getattr(optimizer, "optim", optimizer).step.__module__.startswith("torch.optim.")  # ZeRO has an inner one


class WeightProgress:
    """Make it before an update. A weight is read again only for as long as it has not changed."""

    def __init__(self, subject: Subject, loop: Loop) -> None:
        self._subject, self._loop = subject, loop
        parameters, others = loop.parameters(), loop.other_weights()
        weights = {
            name: each for name, each in self._weights().items() if name in others or parameters[name].requires_grad
        }
        self.tensors, self.bytes = (
            len(weights),
            sum(weight.numel() * weight.element_size() for weight in weights.values()),
        )
        digests = digests_of(list(weights.values()))
        self._still = {name: _Still(digest, gradient=name in others) for name, digest in zip(weights, digests)}
        self._narrow: dict[str, _Narrow] = {}
        for name, weight in weights.items():
            if weight.dtype in (torch.bfloat16, torch.float16) and weight.numel() and name not in others:
                first = _sample(weight)
                never = torch.zeros_like(first, dtype=torch.bool)
                self._narrow[name] = _Narrow(first, weight.numel(), never, never.clone())
        self._any_moved = False
        self._rate = self._rate_before = max(self._rates().values(), default=0.0)

    def _weights(self) -> dict[str, Tensor]:
        return {
            **self._loop.other_weights(),
            **{local.name: local.tensor for local in self._subject.tensors("weights")},
        }

    def _rates(self, in_place: bool = False) -> dict[str, float]:
        """The learning rate of each parameter that an optimizer holds."""
        rates: dict[int, float] = {}
        for optimizer in self._loop.optimizers():
            for group in optimizer.param_groups if not in_place or _updates_in_place(optimizer) else ():
                rate = group.get("lr")
                rates |= dict.fromkeys(map(id, group["params"]), 1.0 if rate is None else float(rate))
        return {name: rates[id(own)] for name, own in self._loop.parameters().items() if id(own) in rates}

    def see_gradients(self) -> None:
        """Call at a checked step."""
        if not (self._still or self._narrow):
            return
        gradients = {local.name: local.tensor for local in self._subject.tensors("grads")}
        rates, parameters = self._rates(), self._loop.parameters()
        self._rate = max(rates.values(), default=0.0)
        for name, still in self._still.items():
            still.rate |= rates.get(name, 0) > 0
            still.gradient |= name in gradients or (name in parameters and parameters[name].grad is not None)
            still.nonzero = still.nonzero or (name in gradients and bool(_values(gradients[name]).any()))
        in_place = self._rates(in_place=True) if self._narrow else {}
        for name, narrow in self._narrow.items():
            if name in gradients and in_place.get(name, 0) > 0:
                whole = gradients[name].numel() == narrow.elements  # and not ZeRO's rows of it
                narrow.pushed |= _sample(gradients[name]) != 0 if whole else True

    def see_weights(self) -> None:
        """Call after an update."""
        if not (self._still or self._narrow):
            return
        weights = self._weights()
        names = [name for name in self._still if name in weights]
        digests = digests_of([weights[name] for name in names])
        still = {name: self._still[name] for name, digest in zip(names, digests) if digest == self._still[name].digest}
        self._any_moved |= len(still) < len(self._still)
        self._still = still
        for name, narrow in self._narrow.items():
            if name in weights and weights[name].numel() == narrow.elements:
                narrow.moved |= _sample(weights[name]) != narrow.first

    def judge(self, steps: int, patient: bool, at_end: bool) -> list[Mistake]:
        """Every rank must call it, and gets the same. While `patient`, a weight may just not have been needed yet."""
        self.see_weights()
        warming_up, self._rate_before = self._rate > self._rate_before and not at_end, self._rate
        rounding = self._lost_to_rounding(steps, warming_up)
        still, any_moved = self._still_everywhere()
        strays = [name for name, seen in still.items() if seen.gradient and not seen.optimized]
        mistakes = []
        if strays:
            evidence = f"{counted(len(strays), 'parameter')} with a gradient did not change in {steps} steps."
            mistakes.append(Mistake("not_in_optimizer", evidence, strays))
        explained = any_moved or warming_up or bool(rounding)
        reasons = {name: self._why_still(name, seen, explained) for name, seen in still.items()}
        stuck = {name: reason for name, reason in reasons.items() if reason}
        if stuck and not (patient and any_moved):
            name, reason = next(iter(stuck.items()))
            evidence = f"{counted(len(stuck), 'parameter')} did not change by a bit in {steps} steps. {name} {reason}."
            mistakes.append(Mistake("never_updated", evidence, list(stuck)))
        return mistakes + rounding

    def _still_everywhere(self) -> tuple[dict[str, _Still], bool]:
        """The weights of which no rank's part has changed, and whether any other has."""
        channel, rates, parameters = self._subject.job.channel, self._rates(), self._loop.parameters()
        for name in self._loop.optimized_elsewhere([name for name in self._still if name not in rates]):
            del self._still[name]
        for name, seen in list(self._still.items()):
            seen.optimized = name in rates
            if name in parameters and not parameters[name].requires_grad:  # frozen since
                del self._still[name]
        reports = channel.allgather((self._still, self._any_moved))
        merged: dict[str, _Still] = {}
        for name, seen in (item for still, _ in reports for item in still.items()):
            kept = merged.setdefault(name, _Still(b""))
            for fact in ("optimized", "rate", "gradient", "nonzero"):
                setattr(kept, fact, getattr(kept, fact) or getattr(seen, fact))
        if merged:
            moved = channel.allgather([name for name in merged if name in parameters and name not in self._still])
            for name in {name for names in moved for name in names}:
                del merged[name]
                self._still.pop(name, None)
        return merged, any(any_moved for _, any_moved in reports)

    def _why_still(self, name: str, seen: _Still, explained: bool) -> str | None:
        """A gradient too small to show, as that of a bias before a normalisation, is no mistake by itself."""
        if not seen.optimized:
            return None
        if not seen.gradient:
            return "had no gradient at any checked step"
        if not seen.rate:
            return "had a learning rate of 0 at every checked step"
        if not seen.nonzero:
            large = torch.Size(self._subject.names.shapes.get(name, ())).numel() > _FEW
            return "had a gradient of zeros at every checked step" if large and _TOKEN_ROWS not in name else None
        return None if explained else "has a gradient and a learning rate, but no weight of the model has changed"

    def _lost_to_rounding(self, steps: int, warming_up: bool) -> list[Mistake]:
        own = {name: _estimate(narrow) for name, narrow in self._narrow.items()}
        reports = self._subject.job.channel.allgather((own, warming_up))
        totals: dict[str, tuple[float, float, str]] = {}
        for name, (pushed, lost, dtype) in (item for estimates, _ in reports for item in estimates.items()):
            before = totals.get(name, (0.0, 0.0))
            totals[name] = before[0] + pushed, before[1] + lost, dtype
        pushed, lost = sum(total[0] for total in totals.values()), sum(total[1] for total in totals.values())
        if not pushed or any(rising for _, rising in reports):
            return []
        self._narrow.clear()
        if 2 * lost <= pushed:
            return []
        names = sorted((name for name in totals if 2 * totals[name][1] > totals[name][0]), key=lambda n: -totals[n][1])
        evidence = (
            f"{lost / pushed:.0%} of the {totals[names[0]][2]} weights that had a gradient have not changed in {steps} "
            "steps."
        )
        return [Mistake("updates_rounded_away", evidence, names)]


def _estimate(narrow: _Narrow) -> tuple[float, float, str]:
    """How many elements had a gradient, how many of those never moved, and their type."""
    scale = narrow.elements / len(narrow.first)
    pushed, lost = int(narrow.pushed.sum()), int((narrow.pushed & ~narrow.moved).sum())
    return scale * pushed, scale * lost, dtype_name(narrow.first.dtype)
