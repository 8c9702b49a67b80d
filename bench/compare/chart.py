"""A panel of bars for each workload, with a line from the least sample to the most."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

COLOURS = {"wakelog": "#1a6fb5", "wakelog, def steps": "#6fa8d6", "floor": "#d5d5d5"}


def draw(panels, path):
    rows = (len(panels) + 2) // 3
    figure = Figure(figsize=(12, 2.9 * rows), layout="constrained")
    figure.suptitle("Shorter is quicker. The scales are logarithmic", fontsize=10)
    for number, (title, tools) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, number, xscale="log")
        axes.set_title(title, fontsize=10)
        for place, (tool, (middle, least, most)) in enumerate(tools.items()):
            axes.barh(place, middle, color=COLOURS.get(tool, "#8c8c8c"))
            axes.hlines(place, least, most, color="black", linewidth=1)
            label = f"{middle:,.0f}" if middle >= 20 else f"{middle:.1f}"
            axes.text(most * 1.1, place, label, va="center", fontsize=9)
        axes.set_yticks(range(len(tools)), tools, fontsize=9)
        figures = [figure for three in tools.values() for figure in three]
        axes.set_xlim(min(figures) / 3, max(figures) * 4)
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
