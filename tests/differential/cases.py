"""From a seed to a case: a model's traits, a layout, and the options of its run."""

import random
from dataclasses import dataclass, replace

from tests.differential.traits.averaging import DECAY
from tests.differential.traits.registry import TRAITS

STRATEGIES = ("ddp", "zero1", "fsdp", "pipeline")
STEPS = 4
WARMUP_STEPS = 3
CLIP_NORM = 0.3
# Each option's chance, and its flags. Each is drawn by itself, so a new one changes nothing else in a seed's case.
OPTIONS = {
    "blocks": (0.5, "--blocks"),
    "recompute": (0.3, "--activation-checkpointing"),
    "clip": (0.25, f"--clip-norm {CLIP_NORM}"),
    "evaluate": (0.4, "--eval-every 2"),
    "warmup": (0.15, f"--warmup-steps {WARMUP_STEPS}"),
    "replay": (0.2, "--replay 1"),
    "audit": (0.15, "--audit"),
    "reference": (0.15, "--reference 2"),
    "by_module": (0.25, ""),  # the reference check that runs unasked on an accelerator
    "snapshot": (0.1, ""),
    "resume": (0.35, ""),
    "average": (0.2, f"--ema {DECAY}"),
    "warm_start": (0.12, ""),
    "predict": (0.1, ""),
}


@dataclass(frozen=True)
class Layout:
    """How the ranks share the model. Each field is the flag of its name."""

    strategy: str
    shard_size: int | None = None
    stages: int | None = None
    pipeline_schedule: str | None = None
    tensor_parallel: int | None = None
    sequence_parallel: bool = False

    def flags(self):
        given = {f"--{name.replace('_', '-')}": value for name, value in vars(self).items() if value}
        return [flag if value is True else f"{flag} {value}" for flag, value in given.items()]

    def further_axes(self):
        """Those that the strategy does not bring by itself."""
        axes = vars(self) | {"stages": self.stages and self.strategy != "pipeline"}
        return [name for name in ("stages", "tensor_parallel", "sequence_parallel") if axes[name]]

    def without(self, names):
        layout = self
        if "stages" in names and self.strategy != "pipeline":
            layout = replace(layout, stages=None, pipeline_schedule=None)
        if "tensor_parallel" in names:
            layout = replace(layout, tensor_parallel=None, sequence_parallel=False)
        return replace(layout, sequence_parallel=False) if "sequence_parallel" in names else layout

    def data_ranks(self, ranks):
        return max(1, ranks // (self.stages or 1) // (self.tensor_parallel or 1))


def draw_layout(draw, strategy, ranks, replicas=True):
    divisors = [count for count in range(2, ranks + 1) if ranks % count == 0]
    if strategy == "fsdp":
        return Layout(strategy, shard_size=draw.choice([None, None, 1, *divisors]))
    if strategy == "pipeline":
        stages = draw.choice(divisors or [2, 3]) if replicas or ranks == 1 else ranks
        return Layout(strategy, stages=stages, pipeline_schedule=draw.choice([None, None, "gpipe"]))
    return Layout(strategy)


def add_axes(draw, layout, ranks):
    """On an even number of ranks, some layouts get tensor parallelism, stages under another strategy, or both."""
    if ranks % 2 or draw.random() < (0.4 if ranks == 4 else 0.65):
        return layout
    if layout.strategy == "pipeline":
        choices = [(2, 2)] if ranks == 4 else [(layout.stages, None)]
    else:
        choices = [(None, 2), (2, None), *([(2, 2), (None, 4), (None, 2), (2, None)] if ranks == 4 else [])]
    stages, tensor = draw.choice(choices)
    layout = replace(layout, stages=stages, tensor_parallel=tensor, shard_size=None)
    return replace(layout, sequence_parallel=bool(tensor) and draw.random() < 0.4)


def shapes_the_draw(name):
    return "one_replica" in TRAITS[name].tags or not TRAITS[name].clashes.isdisjoint([*OPTIONS, "sequence_parallel"])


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
    split_blocks: bool  # whether the model has the layers that tensor parallelism splits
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
        axes = dict.fromkeys(name for _, layout in self.legs() for name in layout.further_axes())
        return [
            *self.traits,
            *self.options,
            *axes,
            *["microbatches"] * (self.microbatches > 1),
            *["new_layout"] * moves,
        ]

    def without(self, *names):
        return replace(
            self,
            traits=tuple(name for name in self.traits if name not in names),
            options=tuple(name for name in self.options if name not in names),
            microbatches=1 if "microbatches" in names else self.microbatches,
            layout=self.layout.without(names),
            resumed_layout=(self.layout if "new_layout" in names else self.resumed_layout).without(names),
            dropped=(*self.dropped, *(name for name in self.parts() if name in names)),
        )

    def under(self, layout):
        """The same case, wholly under another layout."""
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
    options = [name for name, (chance, _) in OPTIONS.items() if random.Random(f"{name} {seed}").random() < chance]
    replicas = not any("one_replica" in trait.tags for trait in chosen)
    ranks = draw.choice([1, 2, 2, 2, 3, 3, 4, 4])
    if not replicas and strategy != "pipeline":
        ranks = 1
    layout = resumed_layout = draw_layout(draw, strategy, ranks, replicas)
    if replicas and draw.random() < 0.5:
        resumed_layout = draw_layout(draw, draw.choice(STRATEGIES), ranks)
    microbatches = draw.choice([1, 1, 2, 3, *([layout.stages] * 2 if layout.stages else [])])
    if replicas:
        axes, stays = random.Random(f"axes {seed}"), resumed_layout == layout
        layout = add_axes(axes, layout, ranks)
        resumed_layout = layout if stays else add_axes(axes, resumed_layout, ranks)
    clashes = {name for trait in chosen for name in trait.clashes}
    counts = {each.without(clashes).data_ranks(ranks) for each in (layout, resumed_layout)}
    if len(counts) > 1 and any("same_data_ranks" in trait.tags for trait in chosen):
        resumed_layout = layout
    return Case(
        seed=seed,
        ranks=ranks,
        traits=tuple(trait.name for trait in chosen),
        options=tuple(name for name in options if name not in clashes),
        layout=layout.without(clashes),
        resumed_layout=resumed_layout.without(clashes),
        split_blocks=bool(layout.tensor_parallel or resumed_layout.tensor_parallel),
        stop_at=draw.choice([1, 2, 3]),
        microbatches=microbatches,
        batch=ranks * microbatches + draw.randrange(6),
        drawn=tuple(trait.name for trait in chosen),
        held_out=draw.choice([2, 7, 10]),
    )
