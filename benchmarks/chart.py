"""Draw docs/speed.svg from the speed table of docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
_LABEL_WIDTH = 330
_MAX_BAR_WIDTH = 400
_ROW_HEIGHT = 26


def read_speedups() -> list[tuple[str, float]]:
    """Return the label and the ratio of each row of the speed table."""
    match = re.search(r"^\| Work .*\n(?:\|.*\n)+", (DOCS_DIRECTORY / "performance.md").read_text(), re.MULTILINE)
    if match is None:
        raise SystemExit("docs/performance.md has no table whose first column is 'Work'")
    header, _, *lines = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in match[0].splitlines())
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    return [(f"{row['Work']} ({row['Baseline'].split()[0]})", float(row["Ratio"].split("×")[0])) for row in rows]


def main() -> None:
    bars = read_speedups()
    scale = _MAX_BAR_WIDTH / max(ratio for _, ratio in bars)
    bottom = _ROW_HEIGHT * (len(bars) + 1.5)
    elements = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Times as fast as the baseline</text>',
        f'<path d="M{_LABEL_WIDTH + scale:.0f} 32V{bottom:.0f}" stroke="#999" stroke-dasharray="3"/>',
        f'<text x="{_LABEL_WIDTH + scale:.0f}" y="{bottom + 14:.0f}" text-anchor="middle">1×</text>',
    ]
    for index, (label, ratio) in enumerate(bars):
        y = 40 + _ROW_HEIGHT * index
        color = "#2a6fb0" if ratio >= 1 else "#e08a2c"
        elements += [
            f'<text x="{_LABEL_WIDTH - 8}" y="{y + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{ratio * scale:.0f}" height="18" fill="{color}"/>',
            f'<text x="{_LABEL_WIDTH + ratio * scale + 6:.0f}" y="{y + 13}">{ratio:g}×</text>',
        ]
    attributes = (
        f'viewBox="0 0 {_LABEL_WIDTH + _MAX_BAR_WIDTH + 50} {bottom + 24:.0f}" font-family="sans-serif" font-size="12"'
    )
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *elements, "</svg>\n"]
    (DOCS_DIRECTORY / "speed.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
