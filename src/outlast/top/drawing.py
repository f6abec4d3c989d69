"""A picture as text of a given width. Users' words go in as `Text`, so that nothing in them is taken for markup."""

from __future__ import annotations

import bisect

from rich.cells import cell_len
from rich.text import Text

from ..base.text import number
from .pictures import Picture, Plot

_COLOURS = {"running": "cyan", "failed": "red", "succeeded": "green", "quarantined": "red"}
_COLOURS |= dict.fromkeys(("stale", "paused", "stopped"), "yellow")
_GAP, _LEAST_ABOUT, _FIRST_COLUMN_SHARE = 2, 22, 0.42
_DROPPED_FIRST = ("tries", "GPU memory", "node", "time", "ends in")  # where the screen is narrow
_PLOT_HEIGHT, _LABEL_WIDTH = 7, 10
_EIGHTHS = " \u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"


def table(picture: Picture, width: int) -> Text:
    if not picture.rows:
        return Text("Nothing to show.", "dim")
    widths = _widths(picture, width)
    lines = [_line(picture.columns, widths, width, "bold")]
    for row in picture.rows:
        style = "reverse" if row.key == picture.selected else ""
        lines.append(_line(row.cells, widths, width, style, _COLOURS.get(row.state, "")))
    return Text("\n", no_wrap=True).join(lines)


def _widths(picture: Picture, width: int) -> dict[int, int]:
    """By the place of each column that is shown. The last takes what is left, and an empty one is left out."""
    *names, _ = picture.columns
    longest = {place: max(cell_len(row.cells[place]) for row in picture.rows) for place in range(len(names))}
    widths = {place: max(own, len(names[place])) for place, own in longest.items() if own}
    widths[0] = min(widths.get(0, 0), int(width * _FIRST_COLUMN_SHARE))

    def rest() -> int:
        return width - sum(widths.values()) - _GAP * len(widths)

    for name in _DROPPED_FIRST:
        if name in names[1:] and rest() < _LEAST_ABOUT:
            widths.pop(names.index(name), None)
    return widths | {len(names): max(1, rest())}


def _line(cells: list[str], widths: dict[int, int], width: int, style: str, colour: str = "") -> Text:
    parts = []
    for place, room in widths.items():
        part = Text(_shortened(cells[place], room) if place == 0 else cells[place], colour if place == 1 else "")
        part.truncate(room, overflow="ellipsis", pad=True)
        parts.append(part)
    line = Text(" " * _GAP, style).join(parts)
    line.truncate(width)
    return line


def _shortened(name: str, room: int) -> str:
    """In the middle, since ids mostly differ at their end."""
    head = room // 3
    return name if len(name) <= room else f"{name[:head]}\u2026{name[len(name) - (room - head - 1) :]}"


def plots(curves: list[Plot], width: int) -> Text:
    return Text("\n\n", no_wrap=True).join(_plot(each, max(2, width - _LABEL_WIDTH - 1)) for each in curves)


def _plot(plot: Plot, width: int) -> Text:
    points = sorted(plot.points)
    steps, values = [step for step, _ in points], [value for _, value in points]
    low, high = min(values), max(values)
    across = (steps[0] + (steps[-1] - steps[0]) * column / (width - 1) for column in range(width))
    shown = [values[min(bisect.bisect_left(steps, step), len(steps) - 1)] for step in across]
    heights = [1 + round((value - low) / (high - low or 1) * (_PLOT_HEIGHT * 8 - 1)) for value in shown]
    lines = [Text(f"{plot.metric}: {number(plot.points[-1][1])} at step {number(plot.points[-1][0])}", "bold")]
    for level in reversed(range(_PLOT_HEIGHT)):
        label = {0: number(low), _PLOT_HEIGHT - 1: number(high)}.get(level, "")
        bars = "".join(_EIGHTHS[max(0, min(8, height - level * 8))] for height in heights)
        lines.append(Text.assemble(f"{label:>{_LABEL_WIDTH}} ", (bars, "cyan")))
    first, last = number(steps[0]), number(steps[-1])
    lines.append(Text(f"{'':>{_LABEL_WIDTH}} {first}{last:>{max(1, width - len(first))}}", "dim"))
    return Text("\n").join(lines)
