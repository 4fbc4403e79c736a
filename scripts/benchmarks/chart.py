"""Draws docs/step.svg from the first table of docs/performance.md. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
OURS, OTHERS, FLOOR = "#2563eb", "#6b7280", "#111827"


def first_table(page: Path) -> list[list[str]]:
    """The cells of its rows, without the header."""
    table = next(block for block in page.read_text(encoding="utf-8").split("\n\n") if block.startswith("|"))
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def main() -> None:
    rows = first_table(DOCS / "performance.md")
    works = list(dict.fromkeys(row[0] for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "areno", "font.size": 9})
    lines = -(-len(works) // 2)
    figure = plt.figure(figsize=(9, 1.5 * lines), layout="constrained")
    for number, work in enumerate(works, 1):
        panel = figure.add_subplot(lines, 2, number)
        times = {name.replace("`", ""): float(ms) for shape, name, ms, *_ in rows if shape == work}
        floor = times.pop("Floor", None)
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = [OURS if name.startswith("areno") else OTHERS for name in names]
        bars = panel.barh(names, [times[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="%.0f", label_type="center", color="white")
        if floor:
            panel.axvline(floor, color=FLOOR, linestyle="--", linewidth=1)
        panel.set(title=work)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("ms a step; dashed: the bf16 floor")
    figure.savefig(DOCS / "step.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
