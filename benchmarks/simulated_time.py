"""What a clock costs, and how fast an asynchronous server is."""

from pathlib import Path

from benchmarks.harness import measure
from benchmarks.report import Report
from benchmarks.settings import CROWD, DFEDAVG, LIGHTYEAR, race_rounds, round_of

CLOCK = {"clock": {"spread": 1.0, "latency": 0.01}}
_AT_WORK = 1000


def clock(report: Report, scratch: Path) -> None:
    guard = LIGHTYEAR | {"model": {}, "method": {"name": "lightyear_guarded"}}
    cases = {"FedAvg": CROWD | {"data.clients": 10_000}, "DFedAvg": DFEDAVG, "The guard": guard}
    for name, settings in cases.items():
        entries = {f"{name} round": settings, f"{name} round, with a clock": settings | CLOCK}
        off, on = race_rounds(report, {key: round_of(one) for key, one in entries.items()})
        report.target(f"{name} round: time with a clock over without", on / off, most=1.03)


def fedbuff(report: Report, scratch: Path) -> None:
    """Both hear as many clients a round, and 1,000 in all."""
    for count in (10, 100, 500):
        methods = {"FedAvg": {"name": "fedavg"}, "FedBuff": _buffered(count)}
        entries = {
            f"{name}, 1,000 updates in rounds of {count}": round_of(
                CROWD
                | CLOCK
                | {"data.clients": 10_000, "method": one | {"clients_per_round": count}},
                rounds=1000 // count,
            )
            for name, one in methods.items()
        }
        plain, buffered = race_rounds(report, entries)
        report.target(f"FedBuff, {count} a round: speed over FedAvg's", plain / buffered, least=0.7)
    crowd = CROWD | CLOCK | {"data.clients": 1_000_000, "method": _buffered(10), "rounds": 200}
    figures = measure("rounds.whole_run", crowd | {"eval.every": 200})
    note = f"`check` predicts {figures['predicted'] / 1e9:.2f} GB"
    report.add("FedBuff run, 1,000 at work of 1,000,000 clients", figures, note=note)
    report.target("FedBuff, a million clients: peak memory in GB", figures["memory"] / 1e9, most=3)


def _buffered(count: int) -> dict[str, object]:
    return {"name": "fedbuff", "concurrency": _AT_WORK, "clients_per_round": count}
