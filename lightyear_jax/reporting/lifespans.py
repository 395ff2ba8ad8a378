"""How long a backdoor outlasts its attack."""

from lightyear_jax.core.scores import SUCCESS
from lightyear_jax.reporting import tables
from lightyear_jax.reporting.results import Group, Run
from lightyear_jax.reporting.tables import Layout, Table


def table(groups: list[Group], layout: Layout) -> Table | None:
    """For the cells whose attack stopped before their last round, if there are any."""
    stopped = [group for group in groups if group.done and all(map(_aftermath, group.done))]
    if not stopped:
        return None
    title = (
        "The attack's success (%) when it stops and at the end, and the rounds until that has "
        f"halved: mean ± standard deviation over {tables.coverage(stopped, SUCCESS, False)}."
    )
    return layout.table(title, stopped, _cell)


def _aftermath(run: Run) -> list[tuple[int, float]]:
    """(rounds since the stop, success), from the last evaluation at or before the stop."""
    measured = [line for line in run.lines if line.get(SUCCESS) is not None]
    stored = run.description if measured else {}
    if (stop := stored.get("identity", {}).get("attack.stop")) is None:
        return []
    scored = [(line["round"] - stop, line[SUCCESS]) for line in measured]
    during = sum(since <= 0 for since, _ in scored)
    return scored[during - 1 :] if 0 < during < len(scored) else []


def _cell(group: Group) -> str:
    curves = list(map(_aftermath, group.done))
    first, last = (
        tables.mean_and_spread([curve[at][1] for curve in curves], tables.writer(True))
        for at in (0, -1)
    )
    halved = (
        next((since for since, success in later if success <= peak / 2), None)
        for (_, peak), *later in curves
    )
    rounds = [float(since) for since in halved if since is not None]
    spans = [f"halved after {tables.mean_and_spread(rounds, '{:.1f}'.format)}"] if rounds else []
    if lasting := len(curves) - len(rounds):
        spans.append(f"not halved in {lasting} of {len(curves)} runs")
    return f"{first} to {last} ({'; '.join(spans)})"
