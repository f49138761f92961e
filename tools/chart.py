"""Draws the benchmark's JSON as an SVG: a panel for each workload, with Braid beside its fastest peers."""

import argparse
import json
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

BRAID = "Braid"
MOST_PEERS = 3

# Both have a contrast of 3.7 or more against white and against GitHub's dark page, so there is no background.
INK, ACCENT = "#737b85", "#2f81f7"

COLUMNS = 2
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH = 440, 190, 180
LINE_HEIGHT, BAR_HEIGHT = 19, 13


class Panel(NamedTuple):
    name: str
    problem: str
    speeds: dict[str, float]  # Over the fastest peer's, with Braid first.


def panel_of(workload: dict[str, Any]) -> Panel | None:
    """None if no peer ran. Braid's own variants, such as "Braid, no mask", are no peers."""
    times = {result["name"]: result["ms"] for result in workload["results"] if not result["skipped"]}
    peers = sorted((name for name in times if not name.startswith(BRAID)), key=times.__getitem__)
    if not peers:
        return None
    speeds = {name: times[peers[0]] / times[name] for name in (BRAID, *peers[:MOST_PEERS])}
    return Panel(workload["name"], workload["problem"], speeds)


def text(x: float, line: float, markup: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{line * LINE_HEIGHT:g}" {attributes}>{markup}</text>'


def draw_panel(panel: Panel, left: int, top: int) -> list[str]:
    heading = f'<tspan font-weight="bold" font-size="14">{escape(panel.name)}</tspan> {escape(panel.problem)}'
    shapes = [text(left, top, heading)]
    start = left + LABEL_WIDTH
    for line, (name, speed) in enumerate(panel.speeds.items(), top + 1):
        length = round(BAR_WIDTH * speed / max(panel.speeds.values()), 1)
        look = f'fill="{ACCENT}" font-weight="bold"' if name == BRAID else ""
        paint = f'fill="{ACCENT}"' if name == BRAID else 'opacity="0.6"'
        box = f'x="{start}" y="{line * LINE_HEIGHT + 2 - BAR_HEIGHT}" width="{length}" height="{BAR_HEIGHT}"'
        shapes += [
            text(start - 8, line, escape(name), f'text-anchor="end" {look}'),
            f'<rect {box} rx="2" {paint}/>',
            text(start + length + 6, line, f"{speed:.2f}&#215;", look),
        ]
    return shapes


def draw(panels: list[Panel], devices: list[str], versions: str) -> str:
    title = escape(f"Speed over the fastest peer, on {' and '.join(devices)}")
    shapes = [f"<title>{title}</title>", text(8, 1, title, 'font-size="16" font-weight="bold"')]
    top = 3
    for first in range(0, len(panels), COLUMNS):
        row = panels[first : first + COLUMNS]
        for column, panel in enumerate(row):
            shapes += draw_panel(panel, 8 + column * PANEL_WIDTH, top)
        top += max(len(panel.speeds) for panel in row) + 2
    shapes.append(text(8, top, escape(f"Longer is faster. {versions}.")))
    width, height = COLUMNS * PANEL_WIDTH, top * LINE_HEIGHT + 8
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    look = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {look}>', *shapes, "</svg>\n"]
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="what python -m braid_attn bench --json wrote")
    parser.add_argument("svg", type=Path, help="the file to write")
    parser.add_argument("workloads", nargs="*", help="those to draw, in order; by default, all with a peer")
    options = parser.parse_args(argv)

    report = json.loads(options.json.read_text())
    devices = {workload["name"]: workload["device"] for workload in report["workloads"]}
    panels = {panel.name: panel for panel in map(panel_of, report["workloads"]) if panel}
    if not panels:
        parser.error(f"{options.json}: has no workload in which a peer ran")
    names = options.workloads or list(panels)
    if absent := [name for name in names if name not in panels]:
        parser.error(f"workloads: got {', '.join(absent)}; expected some of {', '.join(panels)}")
    versions = f"Braid {report['braid']}, torch {report['torch']}"
    used = sorted({devices[name] for name in names})
    options.svg.write_text(draw([panels[name] for name in names], used, versions))


if __name__ == "__main__":
    main()
