"""Telling the failures that come from FSDP's shards from the user's own."""

import traceback

from torch import nn

from hpcddp import compat
from hpcddp.errors import UsageError
from hpcddp.tensors.nested import tensors_in


def failed_on_a_shard(error: Exception) -> bool:
    """Whether DTensor raised it, or the innermost frame had one in hand: torch may refuse one without a frame."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    values = list(frame.f_locals.values())
    values += [list(value.parameters(recurse=False)) for value in values if isinstance(value, nn.Module)]
    return compat.raised_by_dtensor(error) or any(map(compat.is_dtensor, tensors_in(values)))


def used_outside_its_block() -> UsageError:
    """The refusal of a forward pass that has failed on a shard."""
    return UsageError(
        "the model or its loss uses a block's weight outside that block's forward(), where fsdp holds only a shard of "
        "it. Make it an attribute of the module that uses it too (self.weight = block.weight), or use --strategy zero1."
    )
