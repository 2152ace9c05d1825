"""Draw the table of speed targets as a bar chart in SVG."""

from collections.abc import Sequence
from xml.sax.saxutils import escape

from harness import Row

_LEFT, _BARS, _LINE = 390, 330, 20
_MET, _MISSED = "#2f7d6d", "#c0563b"


def chart(rows: Sequence[Row]) -> str:
    """Return the SVG. A square-root scale keeps small ratios apart beside large ones."""
    largest = max(max(row.ratio, row.target or 0) for row in rows)
    height = _LINE * (len(rows) + 2)

    def x(ratio: float) -> float:
        return _LEFT + _BARS * (ratio / largest) ** 0.5

    parts = [f'<path d="M{x(1):.1f} 6V{height - _LINE - 4}" stroke="#999"/>']
    for line, row in enumerate(rows):
        y = 10 + line * _LINE
        colour = _MET if row.ratio >= (row.target or 0) else _MISSED
        text = escape(f"{row.label} / {row.peer}")
        bar = x(row.ratio) - _LEFT
        end = x(max(row.ratio, row.target or 0)) + 6
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 11}" text-anchor="end">{text}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{bar:.1f}" height="14" fill="{colour}"/>',
            f'<text x="{end:.1f}" y="{y + 11}">{row.ratio:.2f}</text>',
        ]
        if row.target:
            parts.append(
                f'<path d="M{x(row.target):.1f} {y - 2}v18" stroke="#111" stroke-width="2"/>'
            )
    caption = "Times as fast as the peer. The grey line is 1, and a black mark is the target."
    parts.append(f'<text x="{_LEFT - 120}" y="{height - 8}" fill="#666">{caption}</text>')
    width = _LEFT + _BARS + 50
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
