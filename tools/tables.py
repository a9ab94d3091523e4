"""Plain tables, in which the user's text is never read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

TIERS = ("primary", "other GPU", "PCIe", "CPU")  # in the order of Lookups


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", stderr: bool = False
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # lines in a file are not wrapped
    if title:
        console.print(title)
    console.print(table)
    console.print()


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}%" if whole else "-"
