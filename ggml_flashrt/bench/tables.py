"""Throughput as Markdown tables."""

from collections.abc import Sequence

from tabulate import tabulate

from ggml_flashrt.bench.runner import Row


def headers(rows: Sequence[Row]) -> tuple[str, ...]:
    unit = " or ".join(dict.fromkeys(row.point.unit for row in rows))
    return (f"stock {unit}", f"FlashRT {unit}", "speedup", "gain", "spread (stock, FlashRT)", "share of floor")


def by_table(rows: Sequence[Row]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {}
    for row in rows:
        tables.setdefault(row.point.table, []).append(row)
    return tables


def format_tables(rows: Sequence[Row], bandwidth: float | None) -> str:
    parts = [
        f"{title}\n\n"
        + tabulate(
            map(cells, table), (table[0].point.axis, *headers(table)), "pipe", disable_numparse=True, stralign="right"
        )
        for title, table in by_table(rows).items()
    ]
    if bandwidth:
        parts.append(describe_floor(bandwidth))
    return "\n\n".join(parts)


def describe_floor(bandwidth: float) -> str:
    return f"The floor reads a step's weights and KV cache once, at {bandwidth / 1e12:.2f} TB/s."


def describe_model(name: str, random_weights: bool) -> str:
    return f"{name} (random weights)" if random_weights else name


def printable(name: str) -> str:
    """A file's name may hold control characters, and bytes that are not UTF-8. No page or picture can."""
    return "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in name)


def cells(row: Row) -> tuple[str, ...]:
    return (
        f"{row.point.value:,}",
        f"{row.stock.median:,.1f}",
        f"{row.flashrt.median:,.1f}",
        f"{row.speedup:.2f}x",
        f"{row.speedup - 1:+.0%}",
        ", ".join(f"{speed.spread:.1%}" if len(speed.runs) > 1 else "one run" for speed in (row.stock, row.flashrt)),
        f"{row.flashrt.median / row.floor:.0%}" if row.floor else "unknown",
    )
