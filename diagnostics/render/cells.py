"""Measuring text in terminal cells, with the same names as `rich.cells`.

rich is slow to import, so it is used only for text that may have wide or zero-width characters.
"""


def cell_len(text: str) -> int:
    if _is_single_width(text):
        return len(text)
    from rich import cells

    return cells.cell_len(text)


def set_cell_size(text: str, width: int) -> str:
    """Return `text` cropped or padded to exactly `width` cells."""
    if _is_single_width(text):
        return text[: max(width, 0)].ljust(width)
    from rich import cells

    return cells.set_cell_size(text, width)


def chop_cells(text: str, width: int) -> list[str]:
    """Split `text` into chunks of at most `width` cells."""
    if _is_single_width(text) and 0 < len(text) <= width:
        return [text]
    from rich import cells

    return cells.chop_cells(text, width)


def _is_single_width(text: str) -> bool:
    """Return whether `text` has only printable ASCII, "›" and "…", which are one cell wide."""
    normalized = text if text.isascii() else text.replace("›", ">").replace("…", ".")
    return normalized.isascii() and normalized.isprintable()
