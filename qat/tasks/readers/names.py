"""Compares names that people, and their operating systems, spell in more than one way."""

import unicodedata


def nfc(name: str) -> str:
    """Composes accents. macOS and some archives write `é` as `e` and an accent, which looks the same.

    Args:
        name: Any text.
    """
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """The name without differences of letter case, of how accents are written, or of invisible characters.

    Args:
        name: A label, or the name of a column or a class.
    """
    visible = name.replace("\u200b", "").replace("\ufeff", "")
    return nfc(nfc(visible).casefold()).strip()
