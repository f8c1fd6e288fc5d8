"""Draws performance.svg and race.svg from the manual's tables, so that each figure is written once."""

from itertools import takewhile
from math import log
from pathlib import Path

DOCS = Path(__file__).parent
TITLE = "Seconds to the first token: gpt-oss-120b on a 12 GB card (simulated timing)"
LINES = {"expertd": "#1f77b4", "llama-server at its best": "#d95f02", "The machine's limit": "#9aa1aa"}
TOKENS, SECONDS = (1, 4, 16, 64, 256, 1024, 4096, 16384), (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
LEFT, RIGHT, TOP, BOTTOM = 60, 630, 40, 340
RACE_TITLE = "A coding agent's wait over ten turns: gpt-oss-120b's shape on an H100 (one run)"
PHASES = {"First prompt": "#0b3c5d", "Later prompts": "#1f77b4", "Decode": "#6aaed6"}
SIZES = ("12 GB", "24 GB")
BAR_LEFT, BAR_WIDTH, BAR_STEP = 170, 430, 32


def read_table(page: str, first_heading: str) -> list[list[str]]:
    lines = (DOCS / page).read_text().partition(f"\n| {first_heading} |")[2].splitlines()[2:]
    return [
        [cell.strip().replace(",", "") for cell in row.strip("|").split("|")]
        for row in takewhile(bool, lines)
    ]


def svg(title: str, height: int, shapes: list[str]) -> str:
    size = f'width="{RIGHT + 40}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, paper, f'<text x="10" y="22">{title}</text>', *shapes, "</svg>\n"])


def place(value: float, ticks: tuple[float, ...], first: int, last: int) -> int:
    return round(first + (last - first) * log(value / ticks[0]) / log(ticks[-1] / ticks[0]))


def first_tokens() -> str:
    shapes = []
    rows = [[float(cell) for cell in row] for row in read_table("dev/benchmarks.md", "New tokens")]
    for seconds in SECONDS:
        y = place(seconds, SECONDS, BOTTOM, TOP)
        shapes.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#e4e7eb"/>')
        shapes.append(f'<text x="{LEFT - 8}" y="{y + 5}" text-anchor="end">{seconds}</text>')
    for tokens in TOKENS:
        x = place(tokens, TOKENS, LEFT, RIGHT)
        shapes.append(f'<text x="{x}" y="{BOTTOM + 22}" text-anchor="middle">{tokens:,}</text>')
    shapes.append(f'<text x="{(LEFT + RIGHT) // 2}" y="{BOTTOM + 44}" text-anchor="middle">New tokens</text>')
    for column, (name, colour) in enumerate(LINES.items(), 1):
        points = " ".join(
            f"{place(row[0], TOKENS, LEFT, RIGHT)},{place(row[column], SECONDS, BOTTOM, TOP)}" for row in rows
        )
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        shapes.append(f'<text x="{LEFT + 12}" y="{TOP + 20 * column}" fill="{colour}">{name}</text>')
    return svg(TITLE, BOTTOM + 56, shapes)


def race() -> str:
    rows = read_table("performance.md", "VRAM")
    shapes, scale = [], BAR_WIDTH / max(float(row[5]) for row in rows)
    for index, (size, server, *seconds, total) in enumerate(row[:6] for row in rows):
        x, y = BAR_LEFT, TOP + BAR_STEP * index + 14 * SIZES.index(size)
        shapes.append(f'<text x="{x - 10}" y="{y + 19}" text-anchor="end">{size}, {server}</text>')
        for colour, part in zip(PHASES.values(), seconds, strict=True):
            width = round(float(part) * scale)
            shapes.append(f'<rect x="{x}" y="{y}" width="{width}" height="28" fill="{colour}"/>')
            x += width
        shapes.append(f'<text x="{x + 8}" y="{y + 19}" font-weight="bold">{total} s</text>')
    y += BAR_STEP + 10
    for column, (phase, colour) in enumerate(PHASES.items()):
        x = BAR_LEFT + 140 * column
        shapes.append(f'<rect x="{x}" y="{y}" width="14" height="14" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 20}" y="{y + 12}">{phase}</text>')
    return svg(RACE_TITLE, y + 26, shapes)


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(first_tokens())
    (DOCS / "race.svg").write_text(race())
