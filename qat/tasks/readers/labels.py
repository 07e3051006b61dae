"""Decides which spellings in a table's label column are one class."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

from qat.support.errors import DataError
from qat.tasks.readers.names import folded

#: Full-width letters and digits, which East Asian keyboards type, and the typographic minus.
_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}
#: A number as a spreadsheet writes it. With a leading zero, as in `01`, it is a code.
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)([.,][0-9]+)?(e[+-][0-9]{2})?")
#: `1.000` is one in some countries, and a thousand in others.
_PERHAPS_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,]000")
#: What Excel, LibreOffice and Google Sheets show for a failed formula, in their most used languages.
_ERROR_VALUE = re.compile(
    r"#(N/A|NV|N/D|N/B|I/T|Н/Д|GETTING_DATA)|Err:\d{3}|"  # noqa: RUF001
    r"#[¡¿]?(DIV/0|NAME|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|PYTHON|ERROR|"
    r"WERT|BEZUG|ZAHL|VALEUR|NOM|NOMBRE|NUL|VALOR|VALORE|NOME|NULO|RIF|WAARDE|NAAM|VERW|ЗНАЧ|ИМЯ|ССЫЛКА|ДЕЛ/0)[!?]",
    re.IGNORECASE,
)


def is_error_value(cell: str) -> bool:
    """Whether a cell is a spreadsheet's error, such as `#N/A`.

    Args:
        cell: The whole cell.
    """
    return _ERROR_VALUE.fullmatch(cell) is not None


def _spelling(label: str) -> str:
    return folded(label).translate(_TO_ASCII)


def label_key(label: str) -> str:
    """What all spellings of one class have in common. It is empty for a missing label.

    `Positive` is `positive`, and `1.0`, `1,0` and `1.00E+00` are `1`. But `01` is not `1`, nor is `1.10` `1.1`.

    Args:
        label: The cell.
    """
    name = _spelling(label)
    if not _NUMBER.fullmatch(name):
        return "" if name == "nan" else name
    name = name.replace(",", ".")
    number = Decimal(name)
    return str(int(number)) if number == number.to_integral_value() else name


def first_release_key(label: str) -> str:
    """`label_key` as it was in the first release, which took all numbers of one value for one class.

    Args:
        label: The cell.
    """
    try:
        number = float(label.replace(",", "."))
    except ValueError:
        return label.casefold()
    if not math.isfinite(number):
        return ""
    return str(int(number)) if number.is_integer() else str(number)


def class_names(labels: Iterable[tuple[int, str]]) -> dict[str, str]:
    """Each class's name, by its `label_key`. Refuses spellings that may or may not be one class.

    Args:
        labels: (line number, cell) for each row.
    """
    spellings: dict[str, dict[str, int]] = {}
    for line, label in labels:
        spellings.setdefault(label_key(label), {}).setdefault(_spelling(label), line)
    # Among labels such as 1.1 and 1.2, which may number sections, 1.0 need not be another way to write 1.
    has_fractions = any("." in key and _NUMBER.fullmatch(key) for key in spellings)
    names = {}
    for key, lines in spellings.items():
        first, *others = lines
        as_written = has_fractions or any(map(_PERHAPS_THOUSANDS.fullmatch, lines))
        if as_written and others and "." not in key:
            raise DataError(
                f"line {lines[others[0]]} has the label {others[0]!r}, and line {lines[first]} has {first!r}. "
                "If they are one class, spell them alike. If they are two, put a letter before each label."
            )
        names[key] = first if as_written else key
    return names


def class_order(name: str) -> tuple[int, str, str]:
    """Sorts whole numbers by value, and other names by their letters.

    Args:
        name: A class's name.
    """
    return (int(name), "", name) if re.fullmatch(r"-?\d{1,400}", name) else (0, name, name)
