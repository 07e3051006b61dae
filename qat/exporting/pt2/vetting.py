"""Refuses a `.pt2` file that could run code of its own. `torch.export.load` unpickles, and evaluates text."""

import ast
import io
import json
import re
import zipfile
from typing import Any

from qat.support.errors import ExportError, first_line

_RAW = re.compile(r"data/(weights/weight|constants/tensor)_\d+|extra/qat|archive_(format|version)|byteorder|\.data/\w+")
_DOCUMENTS = (
    "models/model.json",
    "data/weights/model_weights_config.json",
    "data/constants/model_constants_config.json",
)
_TARGET = re.compile(
    r"torch\.ops\.aten\.(?!from_file|save|_print)\w+\.\w+|torch\.ops\.higher_order\.(scan|cond|while_loop)"
    r"|torch\.sym_\w+|math\.(trunc|ceil|floor)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|eq|ne|lt|le|gt|ge|and_|or_)"
)
_SIZE_FUNCTIONS = re.compile(
    "Symbol|Integer|Float|Rational|Add|Mul|Pow|PowByNatural|Min|Max|Mod|PythonMod|FloorDiv|CeilDiv|CleanDiv|"
    "(Int|Float)TrueDiv|(Ceil|Floor|Trunc|Round)ToInt|ToFloat|Equality|Unequality|(Strict)?(Less|Greater)Than|"
    "And|Or|Not|Piecewise|ExprCondPair|Identity|true|false"
)
#: Names end up in Python source that torch generates.
_NAME = re.compile(r"[\w.+/ -]*")
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict")


def _is_size(node: ast.AST) -> bool:
    """Whether it is arithmetic on sizes, as sympy prints that. Sympy evaluates text that is passed to a function."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if node.func.id in ("Symbol", "Float") and isinstance(first := arguments[0], ast.Constant):
            return bool(re.fullmatch(r"[\w.+-]+", str(first.value))) and all(map(_is_size, arguments[1:]))
        return all(map(_is_size, (node.func, *arguments)))
    if isinstance(node, ast.UnaryOp):
        return _is_size(node.operand)
    if isinstance(node, ast.Name):
        return bool(_SIZE_FUNCTIONS.fullmatch(node.id))
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _is_plain(spec: dict[str, Any]) -> bool:
    keys = json.loads(spec["context"] or "null") or []
    named = isinstance(keys, list) and all(_NAME.fullmatch(key) for key in keys)
    return spec["type"] in _CONTAINERS and named and all(map(_is_plain, spec["children_spec"]))


def _is_harmless(key: str, value: Any) -> bool:
    if key in ("use_pickle", "guards_code"):
        return not value
    if key == "target":
        return bool(_TARGET.fullmatch(value))
    if key == "expr_str":
        return _is_size(ast.parse(value, mode="eval").body)
    if key in ("in_spec", "out_spec"):
        return _is_plain(json.loads(value)[1])
    if key == "path_name":
        return bool(re.fullmatch(r"(weight|tensor)_\d+", value))
    # An op's text argument, such as an einsum's equation, reaches the source as a quoted literal.
    return not isinstance(value, str) or key in ("as_string", "as_strings") or bool(_NAME.fullmatch(value))


def _vet(key: str, value: Any) -> None:
    if not _is_harmless(key, value):
        raise ValueError(f"its {key or 'key'} is {str(value)[:80]!r}")
    for name, item in value.items() if isinstance(value, dict) else ():
        # Range constraints are keyed by arithmetic on sizes, which torch only looks up.
        _vet("", "" if key == "range_constraints" else name)
        _vet(name, item)
    for item in value if isinstance(value, list) else ():
        _vet(key, item)


def vetted(content: bytes, name: str) -> io.BytesIO:
    """A new archive of the entries that were read here, so that torch's own unzipping cannot find others."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(copy := io.BytesIO(), "w") as checked:
            for entry in archive.infolist():
                inner = entry.filename.partition("/")[2]
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError(f"{inner} is compressed")
                data = archive.read(entry)
                if inner in _DOCUMENTS:
                    _vet("", json.loads(data))
                elif not _RAW.fullmatch(inner) and (inner, data) != ("data/sample_inputs/model.pt", b""):
                    raise ValueError(f"it holds {inner}")
                checked.writestr(f"archive/{inner}", data)
    except (zipfile.BadZipFile, ValueError, SyntaxError, LookupError, TypeError, RecursionError) as error:
        raise ExportError(
            f"{name} is damaged, or more than the tensors and torch ops that qat.export writes ({first_line(error)}). "
            "Opening it could run code. If you trust it, use torch.export.load."
        ) from error
    copy.seek(0)
    return copy
