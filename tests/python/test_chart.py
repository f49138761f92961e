"""tools/chart.py and tools/tradeoff.py draw what the benchmark writes."""

import json
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

from braid_attn._bench import workloads
from braid_attn._cli.main import main

TOOLS = Path(__file__).parents[2] / "tools"
chart = runpy.run_path(str(TOOLS / "chart.py"))["main"]
tradeoff = runpy.run_path(str(TOOLS / "tradeoff.py"))

TIMES = {
    "wide": {"Braid": 2, "Braid, no mask": 1, "d": 12, "absent": None, "a & b": 3, "c": 6, "slowest": 24},
    "alone": {"Braid": 1, "absent": None},
    "behind": {"Braid": 4, "c": 1},
}


def draw(folder, *names):
    """The texts, and the lengths of the bars."""
    chart([str(folder / "in.json"), str(folder / "out.svg"), *names])
    svg = ElementTree.parse(folder / "out.svg")
    texts = ["".join(text.itertext()) for text in svg.iterfind(".//{*}text")]
    return [text.replace("\N{MULTIPLICATION SIGN}", "x") for text in texts], [
        float(bar.get("width")) for bar in svg.iterfind(".//{*}rect")
    ]


def write(folder, names):
    def entry(name):
        results = [
            {"name": who, "ms": ms, "skipped": None if ms else "no"} for who, ms in TIMES[name].items()
        ]
        return {"name": name, "problem": "<9 rows", "device": "a GPU", "results": results}

    report = {"braid": "1", "torch": "2", "workloads": list(map(entry, names))}
    (folder / "in.json").write_text(json.dumps(report))


def test_braid_and_three_peers_are_drawn_to_scale(tmp_path):
    write(tmp_path, TIMES)
    (title, *texts, _), bars = draw(tmp_path)
    assert title.endswith("on a GPU")
    assert texts == [
        *["wide <9 rows", "Braid", "1.50x", "a & b", "1.00x", "c", "0.50x", "d", "0.25x"],
        *["behind <9 rows", "Braid", "0.25x", "c", "1.00x"],
    ]
    assert [bar / max(bars) for bar in bars] == pytest.approx([1, 2 / 3, 1 / 3, 1 / 6, 1 / 4, 1])


def test_workloads_may_be_chosen_and_ordered(tmp_path):
    write(tmp_path, TIMES)
    texts, _ = draw(tmp_path, "behind", "wide")
    assert [text.split()[0] for text in texts if "rows" in text] == ["behind", "wide"]


@pytest.mark.parametrize(
    ("present", "chosen", "reason"),
    [(TIMES, ["alone"], "got alone; expected some of wide, behind"), (["alone"], [], "has no workload")],
)
def test_what_cannot_be_drawn_is_refused(tmp_path, capsys, present, chosen, reason):
    write(tmp_path, present)
    with pytest.raises(SystemExit, match="2"):
        draw(tmp_path, *chosen)
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "out.svg").exists()


def test_it_reads_what_the_benchmark_writes(tmp_path, monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", workloads.Dense(9, 9, 1, 64, device_type="cpu"))
    main(["bench", "tiny", "--rounds", "1", "--block-ms", "1", "--json", str(tmp_path / "in.json")])
    (entry,) = json.loads((tmp_path / "in.json").read_text())["workloads"]
    texts, _ = draw(tmp_path)
    assert entry["device"] in texts[0]
    assert texts[2:-1] == ["Braid", f"{entry['results'][1]['braid_speedup']:.2f}x", "torch flash", "1.00x"]


def test_the_tradeoff_joins_times_and_psnrs(tmp_path):
    def timed(name, **times):
        results = [
            {"name": who, "ms": ms, "skipped": None} for who, ms in {"FlashAttention-3": 12, **times}.items()
        ]
        return {"name": name, "problem": "9 rows, sparse=0.1", "device": "a GPU", "results": results}

    bench = {
        "workloads": [
            timed("sparse-x-10", Braid=3),
            timed("sparse-x-20", Braid=4),
            timed("sparse-x-10-8bit", Braid=2),
        ]
    }
    settings = [
        ("Braid", 0.2, [36, 38]),
        ("Braid", 0.1, [33]),
        ("Braid, 8 bits", 0.1, [32]),
        ("Sol-Attn", 0.1, [20]),
    ]
    judged = [dict(zip(("method", "share", "psnrs"), each, strict=True)) for each in settings]
    assert tradeoff["curves"](bench, judged) == {
        "Braid": [(0.1, 4, 33), (0.2, 3, 37)],
        "Braid, 8 bits": [(0.1, 6, 32)],
    }

    files = [tmp_path / name for name in ("bench.json", "judged.json", "out.svg")]
    files[0].write_text(json.dumps(bench))
    files[1].write_text(json.dumps(judged))
    tradeoff["main"](list(map(str, files)))
    circles = ElementTree.parse(files[2]).iterfind(".//{*}circle")
    assert {(float(each.get("cx")), float(each.get("cy"))) for each in circles} == {
        tradeoff["place"](*point) for point in ((4, 33), (3, 37), (6, 32))
    }
