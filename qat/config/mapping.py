"""`QConfigMapping`: the rules that assign a qconfig to each part of a model."""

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
    """Rules that assign a qconfig to each part of a model. With no rules, everything gets `QConfig()`.

    It has the five setters of torch.ao's `QConfigMapping`, and each returns the mapping. They are listed here from the
    weakest to the strongest, and the order of the calls does not matter. A rule that matches nothing is an error when
    the model is prepared.

    Example:
        >>> import qat
        >>> mapping = qat.QConfigMapping().set_global(qat.QConfig.static()).set_module_name("head", None)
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
        """Sets the qconfig of everything that no other rule matches.

        Args:
            qconfig: A `qat.QConfig`, a torch.ao `QConfig`, or None for float.

        Example:
            >>> import qat
            >>> mapping = qat.QConfigMapping().set_global(qat.QConfig.weight_only())
        """
        self.global_qconfig = translate_qconfig(qconfig)
        return self

    def set_object_type(self, object_type: ObjectType, qconfig: Any) -> Self:
        """Sets the qconfig of every module of a class, with its children, or of every call of a function.

        Args:
            object_type: A module class, a function, or the name of either, such as `"Conv2d"` or `"add"`.
            qconfig: A `qat.QConfig`, a torch.ao `QConfig`, or None for float.

        Example:
            >>> import qat, torch
            >>> mapping = qat.QConfigMapping().set_object_type(torch.nn.Linear, qat.QConfig.dynamic())
        """
        self.object_types[object_type] = translate_qconfig(qconfig)
        return self

    def set_module_name_regex(self, module_name_regex: str, qconfig: Any) -> Self:
        """Sets the qconfig of the modules whose name starts with a match. The first pattern that matches wins.

        Args:
            module_name_regex: A regular expression, which `re.match` applies to the names in `named_modules()`.
            qconfig: A `qat.QConfig`, a torch.ao `QConfig`, or None for float.

        Example:
            >>> import qat
            >>> mapping = qat.QConfigMapping().set_module_name_regex(r"layer[34]", qat.QConfig.static(weight_bits=6))
        """
        try:
            re.compile(module_name_regex)
        except re.error as error:
            raise ConfigError(f"{module_name_regex!r} is not a regular expression: {error}.") from None
        self.name_regexes[module_name_regex] = translate_qconfig(qconfig)
        return self

    def set_module_name(self, module_name: str, qconfig: Any) -> Self:
        """Sets the qconfig of one module and its children. Where several names apply, the longest wins.

        Args:
            module_name: The module's name in `named_modules()`.
            qconfig: A `qat.QConfig`, a torch.ao `QConfig`, or None for float.

        Example:
            >>> import qat
            >>> mapping = qat.QConfigMapping().set_module_name("head", None)
        """
        self.names[module_name] = translate_qconfig(qconfig)
        return self

    def set_module_name_object_type_order(
        self, module_name: str, object_type: ObjectType, index: int, qconfig: Any
    ) -> Self:
        """Sets the qconfig of a single call inside one module.

        Args:
            module_name: The name of the module that makes the call.
            object_type: The function that it calls, the class of the child that it calls, or the name of either.
            index: Which of the module's calls of that type is meant, counted from 0.
            qconfig: A `qat.QConfig`, a torch.ao `QConfig`, or None for float.

        Example:
            Keep the second addition in `block` in float:

            >>> import qat, torch
            >>> mapping = qat.QConfigMapping().set_module_name_object_type_order("block", torch.add, 1, None)
        """
        self.call_orders[module_name, object_type, index] = translate_qconfig(qconfig)
        return self


def as_mapping(mapping: Any) -> QConfigMapping:
    """Converts what users may pass as a mapping: ours, torch.ao's, a single qconfig, or None for the default."""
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
        # torch's presets give PReLU a histogram observer. PReLU runs in float here, so its rule is skipped.
        if object_type is not nn.PReLU:
            ours.set_object_type(object_type, qconfig)
    for pattern, qconfig in mapping.module_name_regex_qconfigs.items():
        ours.set_module_name_regex(pattern, qconfig)
    for name, qconfig in mapping.module_name_qconfigs.items():
        ours.set_module_name(name, qconfig)
    for (name, object_type, index), qconfig in mapping.module_name_object_type_order_qconfigs.items():
        ours.set_module_name_object_type_order(name, object_type, index, qconfig)
    return ours
