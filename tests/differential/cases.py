"""From a seed to a case: a model's traits, a layout, and the options of its run."""

import random
from dataclasses import dataclass, replace

from tests.differential.traits.registry import TRAITS

STRATEGIES = ("ddp", "zero1", "fsdp", "pipeline")
STEPS = 4
WARMUP_STEPS = 3
CLIP_NORM = 0.3
# Each option's chance, and its flags.
OPTIONS = {
    "blocks": (0.5, "--blocks"),
    "recompute": (0.3, "--activation-checkpointing"),
    "clip": (0.25, f"--clip-norm {CLIP_NORM}"),
    "evaluate": (0.4, "--eval-every 2"),
    "warmup": (0.15, f"--warmup-steps {WARMUP_STEPS}"),
    "audit": (0.15, "--audit"),
    "reference": (0.15, "--reference 2"),
    "snapshot": (0.1, ""),
    "resume": (0.35, ""),
}


@dataclass(frozen=True)
class Layout:
    """How the ranks share the model. Another way to split it is a field here, and a line in each function below."""

    strategy: str
    shard_size: int | None = None
    stages: int | None = None
    pipeline_schedule: str | None = None

    def flags(self):
        return [f"--{name.replace('_', '-')} {value}" for name, value in vars(self).items() if value is not None]

    def data_ranks(self, ranks):
        return max(1, ranks // (self.stages or 1))


def draw_layout(draw, strategy, ranks, replicas=True):
    divisors = [count for count in range(2, ranks + 1) if ranks % count == 0]
    if strategy == "fsdp":
        return Layout(strategy, shard_size=draw.choice([None, None, 1, *divisors]))
    if strategy == "pipeline":
        stages = draw.choice(divisors or [2, 3]) if replicas or ranks == 1 else ranks
        return Layout(strategy, stages=stages, pipeline_schedule=draw.choice([None, None, "gpipe"]))
    return Layout(strategy)


def shapes_the_draw(name):
    return "one_replica" in TRAITS[name].tags or not TRAITS[name].clashes.isdisjoint(OPTIONS)


@dataclass(frozen=True)
class Case:
    seed: int
    ranks: int
    traits: tuple[str, ...]
    options: tuple[str, ...]
    layout: Layout
    resumed_layout: Layout
    stop_at: int  # with the option `resume`
    microbatches: int
    batch: int
    held_out: int
    drawn: tuple[str, ...]  # the traits, before any was dropped
    dropped: tuple[str, ...] = ()

    def legs(self):
        """The last step and the layout of each command."""
        if "resume" in self.options:
            return [(self.stop_at, self.layout), (STEPS, self.resumed_layout)]
        return [(STEPS, self.layout)]

    def parts(self):
        """The names that `without` takes, where they would change something."""
        moves = "resume" in self.options and self.resumed_layout != self.layout
        return [*self.traits, *self.options, *["microbatches"] * (self.microbatches > 1), *["new_layout"] * moves]

    def without(self, *names):
        return replace(
            self,
            traits=tuple(name for name in self.traits if name not in names),
            options=tuple(name for name in self.options if name not in names),
            microbatches=1 if "microbatches" in names else self.microbatches,
            resumed_layout=self.layout if "new_layout" in names else self.resumed_layout,
            dropped=(*self.dropped, *(name for name in self.parts() if name in names)),
        )

    def under(self, strategy):
        """The same case, wholly under another strategy."""
        layout = draw_layout(random.Random(self.seed), strategy, self.ranks)
        moved = replace(self, layout=layout, resumed_layout=layout)
        if layout.data_ranks(self.ranks) == 1:
            return moved
        return moved.without(*(name for name in self.traits if "one_replica" in TRAITS[name].tags))

    def repeat_command(self):
        """Traits that were dropped stay listed where they shaped what else was drawn."""
        listed = [name for name in self.drawn if name in self.traits or shapes_the_draw(name)]
        dropped = [name for name in self.dropped if name in listed or name not in TRAITS]
        without = f" WITHOUT={','.join(dropped)}" if dropped else ""
        return f"make test-differential N=1 SEED={self.seed} TRAITS={','.join(listed) or 'none'}{without}"

    def __str__(self):
        legs = ", then ".join(f"{' '.join(layout.flags())} to step {last}" for last, layout in self.legs())
        return (
            f"[{' '.join(self.traits)}] with [{' '.join(self.options)}] on {self.ranks} ranks, batch {self.batch} in "
            f"{self.microbatches} microbatches, {legs}"
        )


def draw_traits(seed):
    """Consecutive seeds lead with each trait in turn. The round has an odd length, so four put each under every
    strategy."""
    draw, traits = random.Random(f"traits {seed}"), list(TRAITS.values())
    chosen = [traits[seed % (len(traits) | 1) % len(traits)]]
    for trait in draw.sample(traits, draw.choice([1, 2, 3, 4])):
        if "one_replica" not in trait.tags and all(trait.fits(other) for other in chosen):
            chosen.append(trait)
    draw.shuffle(chosen)
    return chosen


def draw_case(seed, traits=None):
    """With `traits` named, a seed gives the same case however many traits are added later."""
    chosen = draw_traits(seed) if traits is None else [TRAITS[name] for name in traits if name != "none"]
    draw, strategy = random.Random(seed), STRATEGIES[seed % len(STRATEGIES)]
    options = [name for name, (chance, _) in OPTIONS.items() if draw.random() < chance]
    replicas = not any("one_replica" in trait.tags for trait in chosen)
    ranks = draw.choice([1, 2, 2, 2, 3, 3, 4, 4])
    if not replicas and strategy != "pipeline":
        ranks = 1
    layout = resumed_layout = draw_layout(draw, strategy, ranks, replicas)
    if replicas and draw.random() < 0.5:
        resumed_layout = draw_layout(draw, draw.choice(STRATEGIES), ranks)
    microbatches = draw.choice([1, 1, 2, 3, *([layout.stages] * 2 if layout.stages else [])])
    return Case(
        seed=seed,
        ranks=ranks,
        traits=tuple(trait.name for trait in chosen),
        options=tuple(name for name in options if not any(name in trait.clashes for trait in chosen)),
        layout=layout,
        resumed_layout=resumed_layout,
        stop_at=draw.choice([1, 2, 3]),
        microbatches=microbatches,
        batch=ranks * microbatches + draw.randrange(6),
        drawn=tuple(trait.name for trait in chosen),
        held_out=draw.choice([2, 7, 10]),
    )
