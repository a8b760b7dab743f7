"""What each planted fault must be reported as. docs/faults.md shows this table, and a test keeps the two equal."""

from dataclasses import dataclass

ALL = [0, 1, 2]
BODY, HEAD = ["body.weight", "body.bias"], ["head.weight", "head.bias"]


@dataclass
class Fault:
    name: str
    story: str
    check: str
    code: str
    step: int
    ranks: list
    tensors: list | None  # None: whichever the fault happens to reach
    hashing: str  # what hashing each rank's weights against rank 0's makes of it


MISSED, RIGHT, WRONG, NO_CAUSE = "missed", "caught, right rank", "caught, wrong rank", "caught, no rank to blame"

SCRIPTS = [
    Fault(
        "seed_by_rank",
        "Model seeded by rank, never broadcast",
        "replicas",
        "initial_weights_differ",
        0,
        ALL,
        BODY + HEAD,
        NO_CAUSE,
    ),
    Fault(
        "checkpoint_on_rank_0",
        "Checkpoint loaded on rank 0 after wrapping",
        "replicas",
        "initial_weights_differ",
        0,
        [0],
        BODY + HEAD,
        WRONG,
    ),
    Fault(
        "random_buffer", "Random buffer never broadcast", "replicas", "buffers_differ", 0, ALL, ["projection"], MISSED
    ),
    Fault("wrapper_bypassed", "Forward through `.module`", "replicas", "never_reduced", 1, ALL, BODY + HEAD, NO_CAUSE),
    Fault(
        "always_no_sync",
        "Every backward inside `no_sync()`",
        "replicas",
        "never_reduced",
        1,
        ALL,
        BODY + HEAD,
        NO_CAUSE,
    ),
    Fault(
        "unfrozen_after_wrapping",
        "Layer unfrozen after wrapping",
        "replicas",
        "left_out_of_reduction",
        3,
        ALL,
        BODY,
        NO_CAUSE,
    ),
    Fault(
        "temperature_outside_wrapper",
        "Parameter outside the wrapper",
        "replicas",
        "left_out_of_reduction",
        1,
        ALL,
        ["param_groups.0.4"],
        NO_CAUSE,
    ),
    Fault(
        "scheduler_on_rank_0",
        "Scheduler stepped on rank 0 only",
        "replicas",
        "learning_rate_differs",
        3,
        [0],
        BODY + HEAD,
        WRONG,
    ),
    Fault(
        "optimizer_reset_on_one_rank",
        "Optimizer state lost on one rank",
        "replicas",
        "optimizer_state_differs",
        3,
        [2],
        BODY + HEAD,
        RIGHT,
    ),
    Fault(
        "average_swapped_in_on_rank_0",
        "Averaged weights left in on rank 0",
        "replicas",
        "weights_differ",
        4,
        [0],
        BODY + HEAD,
        WRONG,
    ),
    Fault("clipping_on_rank_0", "Clipping on rank 0 only", "replicas", "wrong_clipping", 1, [0], BODY + HEAD, WRONG),
    Fault(
        "zero_clips_own_shard",
        "ZeRO clips only what each rank owns",
        "replicas",
        "wrong_clipping",
        1,
        ALL,
        BODY + HEAD,
        MISSED,
    ),
    Fault(
        "fsdp_clips_own_shard",
        "FSDP clips by each shard's norm",
        "reduction",
        "wrong_clipping",
        1,
        ALL,
        BODY + HEAD,
        MISSED,
    ),
    Fault(
        "clipping_before_reduction",
        "Clipping before the reduction",
        "reduction",
        "wrong_reduction",
        1,
        ALL,
        BODY + HEAD,
        MISSED,
    ),
    Fault("sum_for_mean", "Sum in place of a mean", "reduction", "world_size_factor", 1, ALL, BODY + HEAD, MISSED),
    Fault(
        "averaged_twice",
        "Divided by the world size twice",
        "reduction",
        "world_size_factor",
        1,
        ALL,
        BODY + HEAD,
        MISSED,
    ),
    Fault(
        "optimizer_of_another_model",
        "Optimizer built before the model was copied",
        "reduction",
        "no_gradients",
        1,
        ALL,
        BODY + HEAD,
        MISSED,
    ),
    Fault("nan_in_the_data", "NaN in one sample", "finite", "nan_input", 3, [1], BODY + HEAD, MISSED),
    Fault(
        "slope_of_sqrt_at_0",
        "Finite loss with a NaN gradient on one rank",
        "finite",
        "nan_origin",
        3,
        [1],
        BODY + HEAD,
        MISSED,
    ),
    Fault(
        "bit_flip_in_a_weight", "Bit flip in a weight on rank 0", "replicas", "bit_flip", 3, [0], ["body.weight"], WRONG
    ),
    Fault(
        "bit_flip_in_a_gradient",
        "Bit flip in a reduced gradient",
        "replicas",
        "bit_flip",
        3,
        [1],
        ["head.weight"],
        MISSED,
    ),
    Fault(
        "bit_flip_in_adam_state", "Bit flip in Adam's state", "replicas", "bit_flip", 3, [2], ["head.weight"], MISSED
    ),
    Fault(
        "contribution_lost",
        "All-reduce drops one rank's share",
        "reduction",
        "corrupt_contribution",
        3,
        [1],
        ["head.weight"],
        MISSED,
    ),
    Fault(
        "corrupted_in_transit",
        "Bit flip inside the all-reduce",
        "reduction",
        "wrong_reduction",
        3,
        ALL,
        ["body.weight"],
        MISSED,
    ),
]
WARNINGS = [
    Fault(
        "same_data_everywhere", "No distributed sampler (a warning)", "reduction", "identical_data", 1, ALL, [], MISSED
    ),
    Fault(
        "unscaled_shard_of_data",
        "One rank's data is not scaled (a warning)",
        "reduction",
        "gradient_outlier",
        1,
        [2],
        [],
        MISSED,
    ),
]
HOST = Fault(
    "other_kernels_on_one_host",
    "One host of two rounds its update differently",
    "replicas",
    "host_differs",
    1,
    [0, 1, 2, 3],
    BODY + HEAD,
    NO_CAUSE,
)
SKIPPED_STEP = Fault("step_skipped_on_one_rank", "One rank skips a step", "replicas", "skipped_step", 3, [1], [], RIGHT)
WORKLOADS = [
    Fault(
        "mean_of_means",
        "Mean over padded tokens, averaged over ranks",
        "reference",
        "split_dependent_loss",
        1,
        ALL,
        None,
        MISSED,
    ),
    Fault(
        "one_percent",
        "One layer's gradient is 1% off on every rank",
        "reference",
        "wrong_gradient",
        1,
        ALL,
        ["1.0.weight"],
        MISSED,
    ),
    Fault(
        "loss_times_ranks",
        "Loss scaled by the world size in backward",
        "reference",
        "world_size_factor",
        1,
        ALL,
        None,
        MISSED,
    ),
    Fault("local_norm", "Engine clips by the local norm", "reference", "wrong_clipping", 1, ALL, None, MISSED),
    Fault(
        "wrong_rate",
        "Engine steps with another learning rate",
        "reference",
        "wrong_update",
        1,
        ALL,
        None,
        MISSED,
    ),
]
UNCAUGHT = ["bit_flip_in_an_activation", "unequal_batches", "bit_flip_in_an_only_shard"]
EVERY_FAULT = [*SCRIPTS, *WARNINGS, HOST, SKIPPED_STEP, *WORKLOADS]


def row(fault):
    return f"| {fault.story} | `{fault.check}` | `{fault.code}` | {fault.hashing} |"
