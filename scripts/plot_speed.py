"""Plot the state update's times from a report of `hf-stepquant bench --json`. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

CONTENDERS = {
    "transformers": "#999999",
    "paper": "#e69f00",
    "fused FP32": "#000000",
    "fused BF16": "#009e73",
    "readout": "#0072b2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    figure, axes = plt.subplots(
        1, len(report["update"]), figsize=(9, 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (geometry, rows) in zip(axes[0], report["update"].items(), strict=True):
        batches = [row["batch"] for row in rows]
        for name, colour in CONTENDERS.items():
            panel.loglog(batches, [row["microseconds"][name] for row in rows], "o-", color=colour, label=name)
        panel.set_xticks(batches, map(str, batches))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.tick_params(axis="x", which="minor", bottom=False)
        panel.grid(which="both", axis="y", alpha=0.2)
        panel.set(title=geometry, xlabel="Batch")
    axes[0, 0].set_ylabel("µs a head and token")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    hardware = report["hardware"]
    figure.suptitle(f"State update at {report['bits']:g} bits, {hardware['device']}, {hardware['threads']} threads")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
