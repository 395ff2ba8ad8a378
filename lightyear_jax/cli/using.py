"""The commands that use a finished run's model."""

import sys
from collections import Counter
from pathlib import Path

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.data.sources import NAMED
from lightyear_jax.host.tables import as_csv
from lightyear_jax.runs.placing import compile_cache
from lightyear_jax.runs.predicting import exporting
from lightyear_jax.runs.predicting.labelling import MASK_LIST, Labeller
from lightyear_jax.runs.predicting.result import Result, load
from lightyear_jax.runs.storing.folder import client_names


def predict(folder: Path, inputs: list[Path], client: str | None, out: Path | None) -> int:
    compile_cache.turn_on()
    result = load(folder)
    chosen, whose = _model(result, client)
    for path in inputs:
        if not (path.exists() or str(path) in NAMED or str(path).startswith("tfds:")):
            raise InputError(f"There is no file or folder {path}. Correct the path.")
    if result._task is Task.SEGMENTATION:
        if out is None or out.suffix.lower() == ".csv":
            raise InputError("This run draws masks. Give a folder for them, as --out masks.")
        rows = Labeller(result, chosen).masks(inputs, out)
        print(f"Drew {len(rows):,} masks with {whose}. They are listed in {out / MASK_LIST}.")
        return 0
    rows = Labeller(result, chosen).table(inputs, out)
    if out is None:
        sys.stdout.write(as_csv(rows))
        return 0
    counts = Counter(row["label"] for row in rows if "label" in row).most_common(5)
    commonest = ", ".join(f"{count:,} {label or 'with no label'}" for label, count in counts)
    print(
        f"Labelled {len(rows):,} samples with {whose}{commonest and f': {commonest}'}. See {out}."
    )
    return 0


def export(folder: Path, client: str | None, out: Path) -> int:
    result = load(folder)
    chosen, whose = _model(result, client)
    exporting.export(result, chosen, out)
    print(f"Wrote {whose} to {out}. Start a run from it with model.pretrained={out}.")
    return 0


def _model(result: Result, client: str | None) -> tuple[int | None, str]:
    """The client's id, and the model in words."""
    if client is None:
        return None, "the global model"
    sites, (kind, _, name) = client_names(result._description), client.partition(":")
    if client in sites or kind not in ("id", "site"):
        kind, name = "", client
    is_id = name.isdecimal() and kind != "site" and int(name) < len(result.summary["per_client"])
    if is_id and not kind and name in sites and sites.index(name) != int(name):
        raise InputError(
            f"--client {name} may be the site {name}, or the client of that id, which is the site "
            f"{sites[int(name)]}. Write site:{name} or id:{name}."
        )
    is_number = name.isdecimal() and (kind == "id" or not (kind or sites))
    chosen = result._id_of(int(name) if is_id or is_number else name)
    return chosen, f"the model of client {chosen}" + (f" ({sites[chosen]})" if sites else "")
