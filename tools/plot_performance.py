"""Draws docs/performance.svg from the op suite's table in docs/performance.md."""

import math
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).parents[1] / "docs"
ROW, ONE, PER_DOUBLING, WIDTH = 20, 290, 150, 680  # pixels; ONE is where the ratio 1 lies


def ratios() -> dict[str, float]:
    section = (DOCS / "performance.md").read_text("utf-8").split("## Op suite")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]
    return {row[0].strip(): float(row[4].strip(" *")) for row in rows}


def chart() -> str:
    found = sorted(ratios().items(), key=lambda item: -item[1])
    height = ROW * (len(found) + 2)
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>']
    for ratio in (1, 2, 4):
        x = ONE + PER_DOUBLING * math.log2(ratio)
        parts.append(f'<path d="M{x} {ROW}V{height - ROW / 2}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="14" text-anchor="middle">{ratio}×</text>')
    for number, (name, ratio) in enumerate(found, 1):
        y, length = ROW * number + 4, PER_DOUBLING * math.log2(ratio)
        parts += [
            f'<text x="8" y="{y + 12}">{escape(name)}</text>',
            f'<rect x="{ONE + min(length, 0):.0f}" y="{y}" width="{abs(length):.0f}" height="14" '
            f'fill="{"#2b7bba" if ratio >= 1 else "#d9730d"}"/>',
            f'<text x="{ONE + max(length, 0) + 6:.0f}" y="{y + 12}">{ratio:.2f}</text>',
        ]
    head = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
    return "\n".join([f'<svg {head} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(chart(), "utf-8")
