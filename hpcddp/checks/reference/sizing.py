"""Whether a whole step fits in one process, and takes less than hours there."""

import psutil

from hpcddp.backends.base import host_memory
from hpcddp.checks.reference.plain import Traits
from hpcddp.errors import UsageError, format_bytes
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log

_COPIES = 9  # of the weights: the model, its start, three sets of gradients, the run's result, and optimizer state
_PASSES = 3  # the step itself and one pair of nudged ones
_MOST_SECONDS = 3600
_INSTEAD = "so it compares module by module, which leaves out the reduction and the update. To compare those too,"


class TooLarge(UsageError):
    """The message says what is compared instead, and how to have a whole step compared."""


def free_memory(job: Job) -> int:
    """Bytes that rank 0 may still take, within Slurm's or the cgroup's limit too. Every rank must call it."""
    memory = psutil.Process().memory_full_info()
    used = job.channel.allgather(getattr(memory, "pss", memory.rss))  # ranks share the pages of torch's libraries
    neighbours = next(node for node in job.topology.nodes if 0 in node)
    return max(1, min(psutil.virtual_memory().available, host_memory() - sum(used[rank] for rank in neighbours)))


def check_weights_fit(weight_bytes: int, free: int) -> None:
    """Before the model is built."""
    needed = _COPIES * weight_bytes
    if needed > free:
        raise TooLarge(
            f"--reference needs about {format_bytes(needed)} on rank 0 for a whole step, and the job has "
            f"{format_bytes(free)} free on that node, {_INSTEAD} run the same command once with the workload's size "
            f"fields cut to about 1/{needed // free + 1} of the parameters."
        )


def check_steps_fit(
    traits: Traits, weight_bytes: int, free: int, *, steps: int, batch: int, parts: int, by_rank: bool
) -> None:
    """Before the first step. A global batch has `parts` microbatches, which `by_rank` computes one at a time."""
    fixed, per_sample = _COPIES * weight_bytes, 2 * traits.bytes_per_sample
    memory = fixed + per_sample * (batch / parts if by_rank else batch)
    seconds = _PASSES * traits.seconds_per_sample * batch * steps
    cost = f"about {seconds / 60:,.0f} min and {format_bytes(memory)}"
    if memory > free or seconds / steps > _MOST_SECONDS:
        fits = min((free - fixed) / (per_sample + 1), 600 / (_PASSES * traits.seconds_per_sample))
        smaller = max(parts, min(batch, int(fits)) // parts * parts)
        raise TooLarge(
            f"--reference {steps} would take {cost} on one CPU process, and the job has {format_bytes(free)} free on "
            f"that node, {_INSTEAD} run the same command once with --reference 1 --steps 1 --global-batch-size "
            f"{smaller}."
        )
    if seconds > _MOST_SECONDS:
        raise UsageError(
            f"--reference {steps} would take {cost} on one CPU process, and the limit is an hour; give --reference "
            f"{int(steps * _MOST_SECONDS / seconds)} or less. A few steps show most faults."
        )
    if seconds > 60:
        log.info(f"the reference will take {cost} on rank 0")
