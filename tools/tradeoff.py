"""Draws PSNR against speed-up as an SVG, with a line for each method of sparse attention."""

import argparse
import json
import statistics
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

BASELINE = "FlashAttention-3"

# All have a contrast of 3 or more against white and against GitHub's dark page.
INK = "#737b85"
COLOURS = {"Braid": "#2f81f7", "Braid, 8 bits": "#a371f7", "Sol-Attn": "#d4760a", "Spark-Attn": "#2da44e"}

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 380, 56, 690, 44, 320
SPEEDS, DECIBELS = range(8), range(15, 50, 5)


class Point(NamedTuple):
    share: float
    speedup: float
    psnr: float


def curves(bench: dict[str, Any], judged: list[dict[str, Any]]) -> dict[str, list[Point]]:
    """For each method, the shares that were both timed and judged."""
    speedups: dict[tuple[str, float], float] = {}
    for workload in bench["workloads"]:
        _, _, percent, *bits = workload["name"].split("-")
        times = {result["name"]: result["ms"] for result in workload["results"] if not result["skipped"]}
        names = {"Braid, 8 bits": "Braid"} if bits else {name: name for name in times}
        speedups |= {(name, int(percent) / 100): times[BASELINE] / times[own] for name, own in names.items()}
    found: dict[str, list[Point]] = {}
    for entry in sorted(judged, key=lambda entry: entry["share"]):
        name, share = entry["method"], entry["share"]
        if name in COLOURS and (name, share) in speedups:
            point = Point(share, speedups[name, share], statistics.mean(entry["psnrs"]))
            found.setdefault(name, []).append(point)
    return found


def place(speedup: float, psnr: float) -> tuple[float, float]:
    across, up = speedup / SPEEDS[-1], (psnr - DECIBELS[0]) / (DECIBELS[-1] - DECIBELS[0])
    return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - up * (BOTTOM - TOP), 1)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(words)}</text>'


def axes() -> list[str]:
    middle, faint = 'text-anchor="middle"', f'stroke="{INK}" opacity="0.25"'
    shapes = [text((LEFT + RIGHT) / 2, BOTTOM + 36, f"speed over {BASELINE}, routing included", middle)]
    for speedup in SPEEDS:
        x, _ = place(speedup, 0)
        shapes += [f'<path d="M{x} {TOP}V{BOTTOM}" {faint}/>', text(x, BOTTOM + 18, f"{speedup}x", middle)]
    for psnr in DECIBELS:
        _, y = place(0, psnr)
        shapes += [f'<path d="M{LEFT} {y}H{RIGHT}" {faint}/>', text(8, y + 4, f"{psnr} dB")]
    return shapes


def draw_curve(name: str, points: list[Point]) -> list[str]:
    paint, places = COLOURS[name], [place(point.speedup, point.psnr) for point in points]
    path = " ".join(f"{x},{y}" for x, y in places)
    shapes = [f'<polyline points="{path}" fill="none" stroke="{paint}" stroke-width="2"/>']
    is_below = name in ("Braid", "Spark-Attn")  # Each has another line close on its right.
    dx, dy, anchor = (-7, 15, "end") if is_below else (7, -6, "start")
    look = f'fill="{paint}" text-anchor="{anchor}"'
    for point, (x, y) in zip(points, places, strict=True):
        shapes += [
            f'<circle cx="{x}" cy="{y}" r="4" fill="{paint}"/>',
            text(x + dx, y + dy, f"{point.share:g}", look),
        ]
    x, y = places[0]
    return [*shapes, text(x + dx, y + dy + (16 if is_below else -16), name, f'{look} font-weight="bold"')]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="what bench --json wrote, for sparse workloads of one size")
    parser.add_argument("judged", type=Path, help="what examples/tiny_video/judge.py --json wrote")
    parser.add_argument("svg", type=Path, help="the file to write")
    options = parser.parse_args(argv)

    bench = json.loads(options.bench.read_text())
    first = bench["workloads"][0]
    title = "PSNR of the video against speed of attention, by the share computed exactly"
    shapes = [f"<title>{title}</title>", text(8, 22, title, 'font-size="16" font-weight="bold"'), *axes()]
    for name, points in curves(bench, json.loads(options.judged.read_text())).items():
        shapes += draw_curve(name, points)
    problem = first["problem"].partition(", sparse")[0]
    shapes.append(
        text(8, HEIGHT - 6, f"Speed: {problem}, on {first['device']}. PSNR: a small model of our own.")
    )
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    look = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}"'
    options.svg.write_text(
        "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {look}>', *shapes, "</svg>\n"])
    )


if __name__ == "__main__":
    main()
