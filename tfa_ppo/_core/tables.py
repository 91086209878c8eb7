"""Formats tables for the terminal."""

from collections.abc import Sequence

from tfa_ppo._core import messages

_UNLIMITED_WIDTH = 2**30  # Cells are never wrapped or truncated.


def format_table(table: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Returns one line for each row, with the cells padded to a common width in each column.

    Args:
        table: The rows of cells.
        alignments: One character for each column: "<" aligns left, and ">" right.
    """
    # Local imports, to keep startup fast.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(justify="left" if side == "<" else "right") for side in alignments]
    grid = Table.grid(*columns, padding=(0, 2, 0, 0))
    for cells in table:
        # A `Text` is not searched for markup or emoji codes.
        grid.add_row(*(Text(messages.escape_line(cell)) for cell in cells))
    lines = Console(width=_UNLIMITED_WIDTH).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
