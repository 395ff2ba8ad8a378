"""Stored runs and exported files of earlier formats, brought to the present one on opening.

No other code knows that earlier formats exist. It reads these keys, which an upgrade may add:
`outdated`, `splits_apart`, `may_lengthen`, `counts_unscored`, `negated` and `earlier_defaults`.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.config import identity as identities
from lightyear_jax.config.loading import LoadedConfig
from lightyear_jax.data import labels
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models.weights import exported

Record = dict[str, Any]
FORMAT_VERSION = 4

OUTDATED = {
    "rule": "its method has been corrected since, so its rounds mix two rules if it goes on",
    "statistics": "its frozen BatchNorm layers follow the data, and go on doing so",
    "scales": "its epsilon left out the data's mean and deviation, so none holds",
    "guard": "its guard has no leash, and goes on without one, which an attacker can use",
    "attack": "its attack has been mended since, so its rounds mix two attacks if it goes on",
}
"""What an earlier release got wrong in a run, which its `outdated` lists."""
_BEFORE_4 = {
    "method.leash": False,
    "method.strict": False,
    "method.evidence": False,
    "attack.strike": 1,
}


def upgraded(stored: Record) -> Record:
    """The content of `run.json`, through each later format in turn."""
    for step in (_to_format_2, _to_format_3, _to_format_4)[stored["format_version"] - 1 :]:
        stored = step(stored)
    return stored


def as_begun(loaded: LoadedConfig, stored: Record | None) -> LoadedConfig:
    """With a stored run's values for the options that came later, unless they are set."""
    earlier, given = _earlier_defaults(stored or {}, loaded.identity), loaded.config.given
    return loaded.with_options({key: value for key, value in earlier.items() if key not in given})


def identity_beside(stored: Record, identity: Record) -> Record:
    """A stored run's identity, with the later options that today's `identity` has."""
    return _earlier_defaults(stored, identity) | dict(stored["identity"])


def family(identity: Record) -> str:
    """What a run has in common with itself in any format."""
    return json.dumps({k: v for k, v in identity.items() if k not in _BEFORE_4}, sort_keys=True)


def _earlier_defaults(stored: Record, identity: Record) -> Record:
    return {k: v for k, v in stored.get("earlier_defaults", {}).items() if k in identity}


def of_details(stored: Record) -> Record:
    """Before format 4, all tasks had an IoU, which is a score of masks."""
    for row in stored["scores"]:
        if "dice" not in row:
            row.pop("iou", None)
    return stored


def about_export(file: Path) -> Record | None:
    """An exported file's metadata, or None if the file is not one of ours."""
    about = exported.about(file)
    return _with_white(about) if about and about["lightyear_format"] == 1 else about


def _to_format_2(stored: Record) -> Record:
    identity, coding = stored.get("identity", {}), stored.get("coding", {})
    is_masked = stored.get("class_mix", ()) is None and identity.get("data.clients", 0) <= 100_000
    stored = _with_white({"task": "segmentation" if is_masked else "classification"} | stored)
    is_private = "privacy.epsilon" in identity or bool(identity.get("privacy.noise"))
    has_scales = {"data.mean", "data.std"} <= identity.keys() or "vocabulary" in coding
    has_no_norms = identity.get("model.name") in ("mlp", "vit", "lstm")
    applies = {
        "rule": identity.get("method.name") in ("gradient_tracking", "geometric_median"),
        "statistics": "model.frozen" in identity
        and not has_no_norms
        and identity.get("model.batch_norm", True),
        "scales": is_private and (not has_scales or bool(stored.get("target_scale"))),
    }
    names = identities.of_names(stored["classes"], stored.get("sites", ()), coding)
    if identity.get("attack.name") in ("backdoor", "class_drop", "model_replacement"):
        names["attack.target"] = labels.as_typed(stored["classes"][identity["attack.target"]])
    return stored | {
        "identity": identity | names,
        "outdated": list(filter(applies.get, applies)),
        "splits_apart": False,
        "may_lengthen": True,
        "counts_unscored": False,
    }


def _to_format_3(stored: Record) -> Record:
    """An identity left some keys out at their defaults, and `fedavgm` kept its own momentum."""
    identity = stored.get("identity", {})
    method, attack = identity.get("method.name"), identity.get("attack.name")
    has_trigger = attack in ("backdoor", "model_replacement")
    defaults: list[tuple[bool, Record]] = [
        (True, {"attack.start": 1, "compression.name": "none"}),
        (True, {"server.optimizer": "sgd", "server.lr": 1.0}),
        ("train.lr_decay" in identity, {"train.schedule": "constant", "train.warmup": 0}),
        (
            identity.get("train.schedule") == "step",
            {"train.step_rounds": 10, "train.step_factor": 0.1},
        ),
        ("bucketing" in identity.get("defence.before", ()), {"defence.bucket_size": 2}),
        (has_trigger, {"attack.trigger": "patch"}),
        (has_trigger and "attack.patch" in identity, {"attack.position": "bottom_right"}),
        (attack == "backdoor", {"attack.persistent": False}),
        (method in METHODS and "method.norm" in identity, {"method.mode": "evaluation"}),
        (method in ("ntk_dfl", "ntk_fl"), {"method.send": "jacobian"}),
    ]
    for applies, values in defaults:
        identity = values | identity if applies else identity
    stored = stored | {"identity": identity}
    if method != "fedavgm":
        return stored
    stacked = identity["server.optimizer"] != "sgd" or bool(identity.get("server.momentum"))
    return stored | {
        "outdated": [*stored.get("outdated", ()), *["rule"] * stacked],
        "negated": {"state/shared/optimizer/0/0/trace/": "state/shared/memory/"},
    }


def _to_format_4(stored: Record) -> Record:
    """The guard had none of its checks. That holds for a user's subclass of it too."""
    identity = stored.get("identity", {})
    applies = {
        "guard": identity.get("method.name") in ("lightyear_guarded", "lightyear_shielded"),
        "attack": identity.get("attack.name") == "adaptive",
    }
    return stored | {
        "earlier_defaults": {key: value for key, value in _BEFORE_4.items() if key not in identity},
        "outdated": [*stored.get("outdated", ()), *filter(applies.get, applies)],
    }


def _with_white(stored: Record) -> Record:
    """A run's or an exported file's record of format 1, in which white was not yet settled."""
    coding, white = stored.get("coding") or {}, stored.get("white")
    reach = np.max(np.add(stored.get("mean", 0), np.multiply(3, stored.get("std", 0))))
    is_colour = stored.get("image", [])[2:] == [3]
    if "white" not in stored and 16 < reach < 1000:
        white = 255
    elif white == 65535 and reach < 2**14:  # it uses only some of its bits
        white = None
    elif coding.get("window") == "none" and is_colour and reach < 2:  # colour DICOM
        white = 1
    return stored | {"white": white, "coding": coding}


def with_left_out(line: Record, attackers: list[int]) -> Record:
    """A line of format 1's metrics, in which only `per_client` shows who has no score."""
    left_out: dict[str, int] = {}
    for key in line:
        if (prefix := key.removesuffix("per_client")) != key:
            lacking = {id for id, score in enumerate(line[key]) if score is None}
            honest = len(lacking.difference(attackers))
            counts = {"honest_mean": honest, "honest_worst": honest, "all_mean": len(lacking)}
            left_out |= {prefix + mean: n for mean, n in counts.items() if n}
    return {"left_out": left_out} | line
