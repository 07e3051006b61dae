"""Views: modules of ours around a part of the model, which give a file another interface than `forward`'s."""

from typing import Any

from torch import nn

from qat.support.examples import Example


class View(nn.Module):
    """The model's weights and quantizers are those of `model`, and a subclass has the `forward` that is exported."""

    #: The one output whose distance from float counts, if the others are only state.
    judged_output: str | None = None

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.training = False

    def metadata(self) -> dict[str, Any]:
        """What the file stores besides the usual."""
        return {}

    def call_like(self, call: Example) -> Example | None:
        """A call of this view on the data of a call of the prepared model. None if there is no such call."""
        return None


class Method(View):
    """One method of a module, with its own parameter names."""

    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__(model)
        self.forward = getattr(model, method)


def part_of(module: nn.Module, method: str) -> nn.Module:
    return module if method == "forward" else Method(module, method)
