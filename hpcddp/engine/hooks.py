"""Following an engine's steps from outside."""


class Hook:
    """Override any of these, and pass an instance to `Engine.add_hook`. Each is called on every rank."""

    def before_step(self) -> None:
        """Before a step's first forward pass."""

    def on_gradients(self) -> None:
        """The gradients are reduced and clipped. On XLA, where reading them would cut the graph, the update is done."""

    def between_updates(self) -> None:
        """A `train_step` has made an update and begins another, for which `on_gradients` will be called again."""

    def after_step(self) -> None:
        """The weights are updated, and `engine.steps` counts the step."""
