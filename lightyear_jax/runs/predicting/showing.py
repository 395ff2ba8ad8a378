"""A result, as a notebook shows it."""

from html import escape

from tabulate import tabulate

from lightyear_jax.core import scores
from lightyear_jax.runs.storing.folder import Record

_MOST_CLIENTS = 20


def as_html(summary: Record, method: str, sites: list[str]) -> str:
    metric, clients = summary["metric"], summary["per_client"]

    def shown(value: float | None, measure: str) -> str:
        is_share = scores.is_share(measure)
        return "–" if value is None else scores.written(value, is_share) + "%" * is_share

    rows = []
    for key in scores.keys_in(summary):
        lacking = summary.get("left_out", {}).get(key)
        note = f" ({scores.unscored(lacking)})" if lacking else ""
        value = shown(summary[key], scores.parts_of(key, metric)[0])
        rows.append([f"The {scores.meaning(key, metric)}{note}", value])
    if summary.get("epsilon") is not None:
        rows.append([f"ε, at δ = {summary['delta']:g}", f"{summary['epsilon']:.3g}"])
    for client, value in enumerate(clients) if len(clients) <= _MOST_CLIENTS else ():
        name = sites[client] if sites else f"client {client}"
        role = " (an attacker)" * (client in summary["attackers"])
        rows.append([f"The {scores.name_of(metric)} of {name}{role}", shown(value, metric)])
    title = (
        f"{method} on {scores.counted(len(clients), 'client')}: {summary['status']} after "
        f"{scores.counted(summary['round'], 'round')}."
    )
    table = tabulate(rows, tablefmt="html", disable_numparse=True)
    return f"<p><b>{escape(title)}</b></p>\n{table}"
