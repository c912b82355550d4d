"""The presets beside OpenCV's two proposal methods, as a table and as a plot."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from jobs.benchmarks import opencv
from jobs.benchmarks.race import Method, compare_methods, make_method, print_table, read_voc_check

PLOT = Path("speed-recall.png")


def run(data: Path) -> None:
    peers: dict[str, Method] = {
        "OpenCV Edge Boxes": opencv.EdgeBoxes(data),
        "OpenCV Selective Search": opencv.run_selective_search,
    }
    presets = {name: make_method(preset=name) for name in ("default", "fast", "paper-70")}
    results = compare_methods({**peers, **presets}, read_voc_check(data))
    print_table("VOC check, JPEG file to boxes", results)

    plot = Figure(figsize=(6.4, 3.6), dpi=120, layout="constrained")
    axes = plot.subplots()
    for name, result in results.items():
        point = 1000 / result.milliseconds, result.recall.get_average_recall()
        axes.scatter(*point, s=60, color="#0066cc" if name in presets else "#e66100", zorder=2)
        axes.annotate(name, point, xytext=(0, 8), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Images per second on one core", ylabel="AR with 1,000 boxes")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.margins(0.2)
    axes.grid(alpha=0.3)
    plot.savefig(PLOT)
    print(f"\nWrote {PLOT}")
