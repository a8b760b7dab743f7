"""Cases that the generator found wrong, spelt out so that they stay the same whatever it comes to draw."""

import pytest

from tests.differential.cases import Case, Layout
from tests.differential.judging import judge
from tests.launching import FailedOnEveryRank

DDP, ZERO1, FSDP = Layout("ddp"), Layout("zero1"), Layout("fsdp")
PIPELINE = Layout("pipeline", stages=2)
STAGES = Layout("ddp", stages=2)
TENSOR = Layout("ddp", tensor_parallel=2)


def pinned(
    traits, options, layout, resumed=None, *, refused=False, ranks=2, seed=0, stop_at=1, microbatches=1, batch=7
):
    """With a second layout, the run stops and resumes under that."""
    options = [*options.split(), *["resume"] * (resumed is not None)]
    resumed = resumed or layout
    case = Case(
        seed=seed,
        ranks=ranks,
        traits=tuple(traits.split()),
        options=tuple(options),
        layout=layout,
        resumed_layout=resumed,
        stop_at=stop_at,
        microbatches=microbatches,
        batch=batch,
        held_out=7,
        split_blocks=bool(layout.tensor_parallel or resumed.tensor_parallel),
        drawn=tuple(traits.split()),
    )
    name = "-".join([*case.traits, *options, layout.strategy])
    return pytest.param(case, refused, id=name, marks=pytest.mark.ranks(ranks))


CASES = [
    pinned("attribute_that_views_a_weight scored", "average warm_start predict", DDP, DDP),
    pinned("merged_in_eval_mode scored", "average predict", PIPELINE),
    pinned("adafactor", "", PIPELINE, TENSOR, refused=True),
    pinned("state_in_containers", "", PIPELINE, TENSOR, refused=True),
    pinned("called_with_other_weights", "recompute", PIPELINE, seed=70159),
    pinned("activation_gradient_clamp batch_norm", "reference", ZERO1),
    pinned("activation_gradient_clamp rows_without_targets", "", DDP, refused=True, ranks=1, microbatches=7, seed=1),
    pinned("counts_in_an_attribute", "reference", ZERO1, FSDP),
    pinned("two_optimizers", "reference", DDP, DDP, ranks=1),
    pinned("cached_in_eval_mode replaced_buffer", "reference", DDP, ranks=1, microbatches=2),
    pinned("cached_in_eval_mode draws_from_torch", "reference", PIPELINE, microbatches=3),
    pinned("momentum_encoder draws_from_python", "reference recompute", PIPELINE, microbatches=3),
    pinned("two_optimizers stopped_gradient", "", PIPELINE, PIPELINE, refused=True),
    pinned("blocks_that_begin_in_place", "", FSDP, refused=True),
    pinned("blocks_that_begin_in_place", "recompute", DDP, refused=True),
    pinned("input_changed_in_place", "", Layout("fsdp", stages=2), ranks=4, seed=411850),
    pinned("batch_norm", "replay", PIPELINE, Layout("fsdp", stages=2), ranks=4, microbatches=2),
    pinned("weights_rescaled_on_step", "", Layout("ddp", stages=2, tensor_parallel=2), refused=True, ranks=4),
    pinned("same_tensor_twice", "by_module", FSDP),
    pinned("differentiates_in_forward", "by_module blocks recompute", ZERO1, ranks=1),
    pinned("routed_layers", "by_module", FSDP, seed=420102, batch=4),
    pinned("unfrozen_later", "audit", DDP),
    pinned("unfrozen_later", "blocks", FSDP, refused=True, ranks=3),
    pinned("tensor_attribute", "", TENSOR),
    pinned("drawn_into_containers", "", FSDP),
    pinned("drawn_into_a_closure", "by_module", TENSOR),
    pinned("drawn_into_containers", "by_module", PIPELINE),
    pinned("sparse_embedding_tied_to_dense", "by_module", PIPELINE),
    pinned("clamped_in_forward", "", TENSOR),
    pinned("borrowed_weight", "", TENSOR),
    pinned("mixture_of_experts", "by_module recompute clip", TENSOR, FSDP),
    pinned("added_to_the_optimizer_later", "evaluate predict", ZERO1),
    pinned("called_with_other_weights", "", FSDP, refused=True),
    pinned("block_entered_without_a_call", "", Layout("fsdp", stages=2), refused=True),
    pinned("clamped_in_forward adamw", "", PIPELINE, FSDP, refused=True, stop_at=3),
    pinned("averages_in_eval_mode overlapping_parameters", "", DDP, DDP),
    pinned("expanded_buffer", "reference recompute", DDP, PIPELINE),
    pinned("optimizers_on_one_gradient own_forward", "", FSDP),
    pinned("two_optimizers weights_clamped_in_train_step", "clip reference", FSDP),
    pinned("decays_to_initial_weights", "reference warm_start", ZERO1),
    pinned("added_to_the_optimizer_later backward_by_hand", "", DDP),
    pinned("two_optimizers copied_layer", "", STAGES, STAGES, refused=True, stop_at=2),
    pinned("frozen_first_layer clipped_in_a_step_hook adafactor", "", Layout("fsdp", stages=2), refused=True, seed=1),
]


@pytest.mark.timeout(240)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("case", "refused"), CASES)
def test_right_or_refused(case, refused, job, folder):
    verdict = judge(job, case, folder)
    if verdict.fault or bool(verdict.refusals) != refused:
        raise FailedOnEveryRank(f"{case}: {verdict}")
