"""Draw the scores that honest clients gave their honest and their attacking neighbours, beside τ.

Usage: python scores.py FIGURE.png RUN...
Each RUN is the folder of a run of lightyear, and gets a panel.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from lightyear_jax import load

file, *folders = sys.argv[1:]
columns = min(2, len(folders))
rows = -(-len(folders) // columns)
figure = Figure((1 + 3.5 * columns, 0.4 + 2.3 * rows), layout="constrained")
axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
for ax, result in zip(axes.flat, map(load, folders), strict=False):
    attackers, method = result.summary["attackers"], result.config["method"]
    honest = result.diagnostics[~result.diagnostics.client.isin(attackers)]
    pairs = [(row.round, *pair) for row in honest.itertuples() for pair in row.scores.items()]
    rounds, senders, scores = np.array(pairs).T
    attacks = np.isin(senders, attackers)
    for name, chosen, colour in [("honest", ~attacks, "#0072b2"), ("attacker", attacks, "#d55e00")]:
        ax.scatter(rounds[chosen], scores[chosen], s=9, c=colour, alpha=0.5, lw=0, label=name)
    ax.axhline(method["tau"], color="k", ls="--", lw=0.8, label=f"τ = {method['tau']}")
    size = np.mean(result.summary["client_sizes"])
    ax.set_title(f"{method['score']}, {size:,.0f} images a client", size=10)
    ax.set(xlabel="round", ylabel="agreement")
    ax.locator_params(axis="x", integer=True)
    ax.label_outer()
figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
figure.savefig(file, dpi=150)
