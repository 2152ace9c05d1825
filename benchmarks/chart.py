"""Draw the benchmark's speed-ups as a bar chart in SVG."""

import math
from collections.abc import Sequence
from xml.sax.saxutils import escape

from rows import Row

_LEFT, _BARS, _LINE = 410, 330, 20
_FASTER, _SLOWER = "#2f7d6d", "#c0563b"


def chart(rows: Sequence[Row]) -> str:
    """Return the SVG, with a bar for each row that compares speeds."""
    rows = [row for row in rows if not row.is_cost and math.isfinite(row.ratio)]
    largest = max([1, *(row.ratio for row in rows)])
    height = _LINE * (len(rows) + 2)

    parts = []
    for line, row in enumerate(rows):
        y = 10 + line * _LINE
        colour = _FASTER if row.ratio >= 1 else _SLOWER
        text = escape(f"{row.label} / {row.baseline}")
        bar = _BARS * row.ratio / largest
        end = _LEFT + _BARS * max(row.ratio, 1) / largest + 6
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 11}" text-anchor="end">{text}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{bar:.1f}" height="14" fill="{colour}"/>',
            f'<text x="{end:.1f}" y="{y + 11}">{row.ratio:.2f}</text>',
        ]
    parts.append(f'<path d="M{_LEFT + _BARS / largest:.1f} 6V{height - _LINE - 4}" stroke="#999"/>')
    caption = "How many times as fast netwright is as the baseline. The grey line is 1."
    parts.append(f'<text x="{_LEFT - 120}" y="{height - 8}" fill="#666">{caption}</text>')
    width = _LEFT + _BARS + 50
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
