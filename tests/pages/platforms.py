"""docs/platforms.md: AWS's instance types and the backends' refusals, from the tables and rules that jobs obey."""

from collections import defaultdict

from hpcddp.backends.choice import BACKENDS, BackendChoice, check_supported
from hpcddp.backends.hardware import Hardware
from hpcddp.backends.routing import Nodes, Routing
from hpcddp.config.options import flag
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError
from hpcddp.instances import GIB, GPU_INSTANCES, INSTANCES
from hpcddp.mesh import Mesh
from hpcddp.parallel.memory import memory_needed
from tests.pages.markdown import page, prose, table

RANKS = 8
LAYOUTS = [
    *({"strategy": name, "tensor_parallel": degree} for name in ("ddp", "zero1", "fsdp") for degree in (1, 2)),
    {"strategy": "fsdp", "shard_size": 2},
    {"strategy": "fsdp", "audit": True},
    {"stages": 2},
    {"compile": True},
    {"keep_activations": "narrow"},
]


def largest_model(instance, strategy):
    """In billions of parameters, each with a weight, a gradient and Adam's two moments in fp32."""
    mesh = EngineConfig(strategy).mesh(instance.ranks)
    return f"{instance.rank_memory / memory_needed(4 * 10**9, 4 * 10**9, 8 * 10**9, mesh, strategy):.1f}B"


def trainium_row(instance):
    ranks = instance.ranks
    meshes = [Mesh(ranks // degree, 1, 1, degree, 0) for degree in range(2, ranks + 1) if ranks % degree == 0]
    degrees = [str(mesh.tensor) for mesh in meshes if Nodes(instance, ranks).route(mesh) == Routing()]
    sizes = [largest_model(instance, strategy) for strategy in ("ddp", "zero1", "fsdp")]
    facts = ranks, instance.rank_memory // GIB, instance.efas, ", ".join(degrees), ", ".join(sizes)
    return f"`{instance.name}`", f"`{instance.backend}`", *facts


def gpu_rows():
    families = defaultdict(list)
    for name, instance in GPU_INSTANCES.items():
        families[name.partition(".")[0]].append(instance)
    for sizes in families.values():
        yield ", ".join(f"`{each.name}` ({each.gpus})" for each in sizes), round(sizes[0].gpu_memory / GIB)


def refusals():
    for backend in BACKENDS[1:]:
        for layout in LAYOUTS:
            choice = BackendChoice(backend, "", Hardware("", 0, 0, efas=0))
            config = EngineConfig(**{name: value for name, value in layout.items() if name != "audit"})
            try:
                check_supported(choice, RANKS, config, audit="audit" in layout)
            except UsageError as refusal:
                words = (flag(name) + ("" if value is True else f" {value}") for name, value in layout.items())
                yield f"`{backend}`", f"`{' '.join(words)}`", prose(str(refusal))


def text():
    header = ["Type", "Backend", "Ranks", "GiB a rank", "EFAs", "`--tensor-parallel`", "Largest model"]
    return page(
        "Instance types and backends",
        "the rules that a job obeys. [None of these types has been tried](hardware.md#what-has-run)",
        "## Trainium",
        table(header, map(trainium_row, INSTANCES.values())),
        "The largest models are for one node under `ddp`, `zero1` and `fsdp`, in fp32 with Adam and no activations.",
        "## GPUs",
        table(["Types, with their GPUs", "GiB a GPU"], gpu_rows()),
        "## Layouts that a backend refuses",
        table(["Backend", f"Options, on {RANKS} ranks", "Message"], refusals()),
    )
