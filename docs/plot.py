"""Draws performance.svg from the first table of performance.md, so that each figure is written once."""

from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
SERVERS = {"expertd": "#1f77b4", "llama-server as it comes": "#b8bec6", "llama-server at its best": "#7a828c"}
LEFT, BAR, PIXELS_A_TOKEN = 190, 18, 16


def plot() -> str:
    lines = [
        line for line in PAGE.read_text().splitlines() if line.startswith(("| One stream", "| Four streams"))
    ]
    shapes, y = ['<text x="10" y="20">Decode, tokens/s, on the emulated GPU</text>'], 30
    for title, *speeds in (line.strip("| ").split(" | ")[:4] for line in lines):
        shapes.append(f'<text x="10" y="{y + 16}" font-weight="bold">{title}</text>')
        for (name, colour), speed in zip(SERVERS.items(), speeds, strict=True):
            y, width = y + BAR + 4, round(float(speed) * PIXELS_A_TOKEN)
            shapes += [
                f'<text x="10" y="{y + 14}">{name}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{width}" height="{BAR}" fill="{colour}"/>',
                f'<text x="{LEFT + width + 6}" y="{y + 14}">{speed}</text>',
            ]
        y += BAR + 10
    size = f'width="660" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(plot())
