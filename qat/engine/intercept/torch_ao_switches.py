"""Makes `model.apply(disable_observer)` and torch.ao's other switches work on a prepared model.

Those functions look for torch.ao's own classes, so they would otherwise do nothing here.
"""

from collections.abc import Callable

from torch import nn

_SWITCHES = {
    "enable_observer": {"observe": True},
    "disable_observer": {"observe": False},
    "enable_fake_quant": {"fake_quant": True},
    "disable_fake_quant": {"fake_quant": False},
    "freeze_bn_stats": {"freeze_bn": True},
    "update_bn_stats": {"freeze_bn": False},
}


class SwitchingApply:
    """Stands in for one module's `apply`, on the instance.

    Args:
        module: The module.
        switch: Sets the phase of the module and its children. It takes the function's name and the switches.
    """

    def __init__(self, module: nn.Module, switch: Callable[[str, dict[str, bool]], None]) -> None:
        self.module, self.switch = module, switch

    def __call__(self, fn: Callable[[nn.Module], None]) -> nn.Module:
        name, home = getattr(fn, "__name__", ""), getattr(fn, "__module__", None) or ""
        if name in _SWITCHES and home.startswith(("torch.ao.", "torchao.")):
            self.switch(name, _SWITCHES[name])
            return self.module
        return nn.Module.apply(self.module, fn)

    def install(self) -> None:
        if type(self.module).apply is nn.Module.apply:
            vars(self.module).setdefault("apply", self)

    def remove(self) -> None:
        if vars(self.module).get("apply") is self:
            del vars(self.module)["apply"]
