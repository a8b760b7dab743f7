"""How a batch goes through a model. A workload may bring a way of its own, as `llm` does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hpcddp.runs.result import Kernels


class ForwardPass:
    """The usual way: the model is called on a batch's inputs, and `loss(output, target)` judges what it returns."""

    gives_loss = False
    """Given a target, the root returns what a loss function would, so that the output need never exist whole."""
    lean_blocks = False
    """Its blocks are to keep only their products for backward, where nothing else recomputes them."""
    compiles_blocks = False
    """`--compile` is to compile each block, and not the root as a whole."""
    lengths_vary = False
    """The second dimension of its blocks' inputs differs from batch to batch, which a compiler should know at once."""
    kernels: Kernels | None = None
    """What computes attention and the loss, where the pass has chosen that."""
    amendment: "Callable[[ForwardPass, nn.Module], None] | None" = None
    """What has been done to the pass of this model since it was made, which the reference does to its own too."""

    def __init__(self, root: nn.Module, to_device: Callable[[Any], Any] = lambda batch: batch) -> None:
        """`root` is what gets split and called. It holds the model's own modules, so no weight changes its name."""
        self.root, self._to_device = root, to_device
        self.carried: dict[str, Any] = {}  # what a call of the root has gathered so far, and each stage passes on

    def arguments(self, inputs: Any, target: Any = None) -> Any:
        """What the root is called with, on the device, for a batch on the host. A target asks for the loss."""
        return self._to_device(inputs)

    # The rest serves the reference check, which compares the run with a plain copy, module by module.

    def plain(self, model: nn.Module) -> "ForwardPass":
        """The pass of a second copy of the model, which takes the same arguments and computes the plain way."""
        return ForwardPass(model)

    def stand_ins(self) -> dict[nn.Module, nn.Module]:
        """The modules of the model that the root does not call, each with the one that does its work."""
        return {}

    @contextmanager
    def brief(self, inputs: Any, target: Any) -> Iterator[tuple[Any, Any]]:
        """Gives a batch that runs the same code as this one, and that a plain CPU can repeat in good time."""
        yield inputs, target
