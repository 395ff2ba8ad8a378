"""Records of earlier formats, brought to the present one as they are read."""

from typing import Any

import numpy as np

from lightyear_jax.config import identity as identities
from lightyear_jax.data import labels

Record = dict[str, Any]
FORMAT_VERSION = 2

OUTDATED = {
    "rule": "its method has been corrected since, so its rounds mix two rules if it goes on",
    "statistics": "its frozen BatchNorm layers follow the data, and go on doing so",
    "scales": "its epsilon left out the data's mean and deviation, so none holds",
}
"""What an earlier release got wrong in a run, which its `outdated` lists."""


def description(stored: Record) -> Record:
    """The content of `run.json`."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    identity, coding = stored.get("identity", {}), stored.get("coding", {})
    is_masked = stored.get("class_mix", ()) is None and identity.get("data.clients", 0) <= 100_000
    stored = preprocessing({"task": "segmentation" if is_masked else "classification"} | stored)
    is_private = "privacy.epsilon" in identity or bool(identity.get("privacy.noise"))
    has_scales = {"data.mean", "data.std"} <= identity.keys() or "vocabulary" in coding
    applies = {
        "rule": identity.get("method.name") in ("gradient_tracking", "geometric_median"),
        "statistics": "model.frozen" in identity and _may_have_batch_norm(identity),
        "scales": is_private and (not has_scales or bool(stored.get("target_scale"))),
    }
    names = identities.of_names(stored["classes"], stored.get("sites", ()), coding)
    if identity.get("attack.name") in ("backdoor", "class_drop", "model_replacement"):
        names["attack.target"] = labels.as_typed(stored["classes"][identity["attack.target"]])
    return stored | {
        "identity": identity | names,
        "outdated": [fault for fault in OUTDATED if applies[fault]],
        "splits_apart": False,
        "may_lengthen": True,
    }


def preprocessing(stored: Record) -> Record:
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
    """A line of format 1's `metrics.jsonl`, in which only `per_client` shows who has no score."""
    left_out: dict[str, int] = {}
    for key in line:
        if (prefix := key.removesuffix("per_client")) != key:
            lacking = {id for id, score in enumerate(line[key]) if score is None}
            honest = len(lacking.difference(attackers))
            counts = {"honest_mean": honest, "honest_worst": honest, "all_mean": len(lacking)}
            left_out |= {prefix + mean: n for mean, n in counts.items() if n}
    return {"left_out": left_out} | line


def _may_have_batch_norm(identity: Record) -> bool:
    name = identity["model.name"]
    return name not in ("mlp", "vit", "lstm") and identity.get("model.batch_norm", True)
