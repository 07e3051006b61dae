"""Which qconfig goes where."""

import re
from collections.abc import Callable
from typing import Any, Self

from torch import nn

from qat.config.qconfig import QConfig
from qat.config.torch_ao import translate_qconfig
from qat.support.errors import ConfigError

#: A module class, a function, or the name of either (`"Conv2d"`, `"add"`).
ObjectType = type | Callable[..., Any] | str


class QConfigMapping:
    """Rules with torch.ao's five setters, listed here from the weakest to the strongest.

    A rule's qconfig is a `qat.QConfig`, a torch.ao `QConfig`, or None for float.
    """

    def __init__(self) -> None:
        self.global_qconfig: QConfig | None = QConfig()
        self.object_types: dict[ObjectType, QConfig | None] = {}
        self.name_regexes: dict[str, QConfig | None] = {}
        self.names: dict[str, QConfig | None] = {}
        self.call_orders: dict[tuple[str, ObjectType, int], QConfig | None] = {}
        #: Object types that need not occur in the model, since torch's presets list dozens.
        self.optional_types: set[ObjectType] = set()

    def set_global(self, qconfig: Any) -> Self:
        self.global_qconfig = translate_qconfig(qconfig)
        return self

    def set_object_type(self, object_type: ObjectType, qconfig: Any) -> Self:
        """For every module of a class, with what it contains, or for every call of a function."""
        self.object_types[object_type] = translate_qconfig(qconfig)
        return self

    def set_module_name_regex(self, module_name_regex: str, qconfig: Any) -> Self:
        """For modules whose name starts with a match. The first pattern that matches wins."""
        try:
            re.compile(module_name_regex)
        except re.error as error:
            raise ConfigError(f"{module_name_regex!r} is not a regular expression: {error}.") from None
        self.name_regexes[module_name_regex] = translate_qconfig(qconfig)
        return self

    def set_module_name(self, module_name: str, qconfig: Any) -> Self:
        """For a module, named as in `named_modules()`, and its children. The longest name wins."""
        self.names[module_name] = translate_qconfig(qconfig)
        return self

    def set_module_name_object_type_order(
        self, module_name: str, object_type: ObjectType, index: int, qconfig: Any
    ) -> Self:
        """For the `index`-th call of a function, or of a child of a class, in the named module."""
        self.call_orders[module_name, object_type, index] = translate_qconfig(qconfig)
        return self


def as_mapping(mapping: Any) -> QConfigMapping:
    """Our mapping for one of ours, one of torch.ao's, a single qconfig, or None (the default)."""
    if mapping is None:
        return QConfigMapping()
    if isinstance(mapping, QConfigMapping):
        return mapping
    if not hasattr(mapping, "object_type_qconfigs"):
        return QConfigMapping().set_global(mapping)

    from torch.ao.quantization import get_default_qat_qconfig_mapping

    ours = QConfigMapping().set_global(mapping.global_qconfig)
    ours.optional_types = set(get_default_qat_qconfig_mapping().object_type_qconfigs)
    for object_type, qconfig in mapping.object_type_qconfigs.items():
        # torch's presets give PReLU a histogram observer. It runs in float here, so that decides nothing.
        if object_type is not nn.PReLU:
            ours.set_object_type(object_type, qconfig)
    for pattern, qconfig in mapping.module_name_regex_qconfigs.items():
        ours.set_module_name_regex(pattern, qconfig)
    for name, qconfig in mapping.module_name_qconfigs.items():
        ours.set_module_name(name, qconfig)
    for (name, object_type, index), qconfig in mapping.module_name_object_type_order_qconfigs.items():
        ours.set_module_name_object_type_order(name, object_type, index, qconfig)
    return ours
