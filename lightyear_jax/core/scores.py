"""The keys of a run's scores, and what they mean in words."""

from typing import Any

from lightyear_jax.core.tasks import QUANTITIES

SCORES = {
    "honest_mean": "honest clients' mean {}",
    "honest_worst": "worst honest client's {}",
    "honest_std": "deviation of {} across honest clients",
    "all_mean": "all clients' mean {}",
    "validation_mean": "honest clients' validation {}",
    "global": "global model's {}",
    "held_out_mean": "honest clients' mean {} at the held-out sites",
    "held_out_worst": "worst honest client's {} at the held-out sites",
}
"""The keys that hold the run's metric. Those of `eval.also` have its name in front."""
SUCCESS = "attack_success"
EFFECTS = {SUCCESS: "attack's success", "target_recall": "recall of the attacked class"}
COSTS = ("round", "seconds", "bytes_sent", "bytes_total", "simulated_seconds")
_SPELLINGS = {"r2": "R²", "dice": "Dice", "iou": "IoU"}
_SPELLINGS |= {name: name.upper() for name in ("auroc", "f1", "mae", "rmse")}


def parts_of(key: str, metric: str) -> tuple[str, str | None]:
    """What `key` measures, and over whom: (mae, global) for mae_global. `metric` is the run's."""
    if key in SCORES:
        return metric, key
    scope = next((one for one in SCORES if key.endswith(f"_{one}")), None)
    return key.removesuffix(f"_{scope}"), scope


def is_share(measure: str) -> bool:
    """Whether it is shown in per cent."""
    return measure not in (*QUANTITIES, *COSTS)


def name_of(measure: str) -> str:
    return (_SPELLINGS | EFFECTS).get(measure, measure.replace("_", " "))


def meaning(key: str, metric: str) -> str:
    measure, scope = parts_of(key, metric)
    return SCORES.get(str(scope), "{}").format(name_of(measure))


def written(value: float, is_fraction: bool) -> str:
    return f"{100 * value:.1f}" if is_fraction else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def unscored(clients: int) -> str:
    return f"{counted(clients, 'client')} unscored"


def keys_in(line: dict[str, Any]) -> list[str]:
    """Those of a line of metrics, or of a summary, that hold a score."""
    scored = (key for key, value in line.items() if isinstance(value, float | int))
    return [key for key in scored if key in EFFECTS or parts_of(key, "")[1]]
