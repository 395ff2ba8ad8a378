"""What was run, for a reader who has nothing but the report."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from lightyear_jax.core.scores import counted
from lightyear_jax.reporting import phrases
from lightyear_jax.reporting.differences import Differences
from lightyear_jax.reporting.phrases import listed
from lightyear_jax.reporting.results import Run
from lightyear_jax.reporting.tables import Table, span
from lightyear_jax.runs.storing.folder import Record

_TOPICS = {
    "Data": ("data",),
    "Model": ("model",),
    "Method": ("method", "server", "defence", "stages"),
    "Training": ("rounds", "train"),
    "Links": ("topology", "network", "clock", "compression"),
    "Privacy": ("privacy",),
    "Attack": ("attack",),
    "Scores": ("eval",),
}
_OF_SPLIT = ("partition", "alpha", "split", "holdout", "samples_per_client", "hold_out_sites")
_SPLITS = ("training", "validation", "test")
_MOST_DATA_SETS, _MOST_SITES = 4, 30


def table(differences: Differences, runs: list[Run], chosen_by: str, faults: set[str]) -> Table:
    """`chosen_by` says what decides between a cell's candidates."""
    examples = _examples(differences)
    settings = {topic: _settings(differences, topic) for topic in (*_TOPICS, "Split")}
    facts = {
        "Data": [settings["Data"], *_distinct(examples, _samples)],
        "Clients": _distinct(examples, _clients),
        "Split": [settings["Split"], *_distinct(examples, _sizes)],
        "Model": [settings["Model"], *_distinct(examples, _parameters)],
        **{topic: [settings[topic]] for topic in list(_TOPICS)[2:]},
        "Seeds": [_seeds(runs)],
        "Tuning": list(_tuning(runs, chosen_by)) or ["This sweep tuned nothing."],
        "Version": [_version(runs)],
        "Caution": sorted(f"A run was begun by an earlier release: {fault}." for fault in faults),
    }
    body = [[topic, text] for topic, said in facts.items() if (text := " ".join(said).strip())]
    title = "The setup. A setting that is not named is at its default."
    return Table(title, ["topic", "setting"], body, 2, wraps=True)


def sites(differences: Differences) -> list[Table]:
    """The size of each site, for each data set whose clients are its sites."""
    found: dict[str, Table] = {}
    for source, run in _examples(differences).items():
        if 0 < len(run.sites) <= _MOST_SITES:
            table = _sites(run, source)
            found.setdefault(repr(table.rows), table)
    return list(found.values())[:_MOST_DATA_SETS]


def terms(differences: Differences) -> Iterator[Table]:
    said = (phrases.explanations(differences.keys, own) for own in differences.settings.values())
    body = list(map(list, dict.fromkeys(pair for own in said for pair in own)))
    if body:
        yield Table("The methods, attacks and options.", ["term", "meaning"], body, 2, wraps=True)


def _sites(run: Run, setting: str) -> Table:
    sizes, totals = run.description.get("sizes") or {}, (run.summary or {})["client_sizes"]
    splits = sizes.get("by_client") or [[]] * len(totals)
    body = [
        [site, *map("{:,}".format, [*own, total])]
        for site, own, total in zip(run.sites, splits, totals, strict=True)
    ]
    for site, count in sizes.get("held_out", {}).items():
        body.append([f"{site} (held out)", "–", "–", f"{count:,}", f"{count:,}"])
    title = f"The samples at each site, in seed {run.entry['seed']}{setting and ' with '}{setting}."
    return Table(title, ["site", *_SPLITS[: len(splits[0])], "all"], body, 1)


def _settings(differences: Differences, topic: str) -> str:
    def topic_of(key: str) -> str:
        if key.removeprefix("data.") in _OF_SPLIT:
            return "Split"
        return next(name for name, tables in _TOPICS.items() if key.partition(".")[0] in tables)

    varied = {*differences.by_row, *differences.by_column}
    keys = [key for key in differences.keys if topic_of(key) == topic and key != "data.clients"]
    # The options of methods and attacks that differ are told with their rows and columns.
    keys = [
        key
        for key in keys
        if not (f"{topic.lower()}.name" in varied and key in varied)
        or key.endswith((".name", "attack.clients"))
    ]
    return " ".join(_setting(differences, key, topic) for key in keys)


def _setting(differences: Differences, key: str, topic: str) -> str:
    name, groups = phrases.noun(key), differences.groups
    values = differences.phrase(key, groups).removeprefix(f"{name} ")
    if any(key in group.tuned for group in groups):
        values = "see Tuning"
    elif key in (*differences.by_row, *differences.by_column):
        side = "row" if key in differences.by_row else "column"
        values += f", by {side}" if differences.takes_several(key) else f", in some {side}s"
    return f"{values}." if name == topic.lower() else f"{name[0].upper()}{name[1:]}: {values}."


def _examples(differences: Differences) -> dict[str, Run]:
    """A finished run of each way to read the data and to model it, by what tells them apart."""
    keys = [*differences.by_row, *differences.by_column]
    keys = [key for key in keys if key.startswith(("data.", "model."))]
    found: dict[str, Run] = {}
    for group, own in differences.settings.items():
        if run := next((run for run in group.runs if run.summary and run.description), None):
            found.setdefault(", ".join(phrases.phrase(k, [own[k]]) for k in keys if k in own), run)
    return found


def _distinct(examples: dict[str, Run], describe: Callable[[Run], str]) -> list[str]:
    """One sentence, or else one for each of the first few examples that differ."""
    texts: dict[str, str] = {}
    for name, run in examples.items():
        texts.setdefault(describe(run), name)
    if len(texts) == 1:
        return list(texts)
    said = [f"With {name}: {text}" for text, name in texts.items() if text]
    return said[:_MOST_DATA_SETS] + ["Others differ again."] * (len(said) > _MOST_DATA_SETS)


def _samples(run: Run) -> str:
    about = run.description
    if "image" not in about:
        return ""
    *sides, last = about["image"]
    inputs = f"images of {'×'.join(map(str, sides))} pixels in {counted(last, 'channel')}"
    if len(sides) == 3:
        inputs = inputs.replace("images", "volumes").replace("pixels", "voxels")
    elif sides in ([], [1, 1]):
        inputs = f"rows of {counted(last, 'feature' if sides else 'token')}"
    names, task = about["classes"], about["task"].replace("_", "-")
    kind = {"regression": "target", "multilabel": "label", "next-token": "token"}.get(task)
    outputs = counted(len(names), kind) if kind else f"{len(names):,} classes"
    outputs += f" ({listed(names)})" * (kind != "token")
    return f"The task is {task}, with {outputs}. The inputs are {inputs}."


def _clients(run: Run) -> str:
    if not (sizes := (run.summary or {}).get("client_sizes")):
        return ""
    kind = counted(len(sizes), "site" if run.sites else "client")
    names = f" ({listed(run.sites)})" if run.sites else ""
    text = f"{kind}{names}, with {span(sizes)} samples each in seed {run.entry['seed']}."
    if held := list((run.description.get("sizes") or {}).get("held_out", ())):
        text += f" Held out, and only scored on: {listed(held)}."
    return text


def _sizes(run: Run) -> str:
    if not (sizes := run.description.get("sizes")):
        return ""
    splits = [f"{count:,} {name}" for count, name in zip(sizes["splits"], _SPLITS, strict=True)]
    text = f"Together the clients hold {listed(splits)} samples."
    if sizes["patients"]:
        text += " No patient is in two splits."
    if sizes["global_test"]:
        where = "of the held-out sites" if sizes["held_out"] else "of the source's test set"
        text += f" The global model is scored on the {sizes['global_test']:,} samples {where}."
    return text


def _parameters(run: Run) -> str:
    if not (sizes := run.description.get("sizes")):
        return ""
    trained = f", of which {sizes['trained']:,} are trained" * (
        sizes["trained"] < sizes["parameters"]
    )
    return f"It has {sizes['parameters']:,} parameters{trained}."


def _seeds(runs: list[Run]) -> str:
    seeds = list(map(str, sorted({run.entry["seed"] for run in runs})))
    return (
        f"{counted(len(seeds), 'seed')}: {listed(seeds)}. A seed draws the split, the first "
        "weights, the graph and the attackers, alike for all methods."
    )


def _tuning(runs: list[Run], chosen_by: str) -> Iterator[str]:
    tried: dict[str, Record] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for key, value in run.entry["candidate"].items():
            tried[run.entry["variant"]][key].append(value)
    users = defaultdict(list)
    for variant, axes in tried.items():
        users["; ".join(phrases.phrase(*axis) for axis in axes.items())].append(variant)
    for values, variants in users.items():
        yield f"Tried{' for ' * any(variants)}{listed(variants)}: {values}."
    if tried:
        yield f"Each cell keeps the candidate with {chosen_by}. Test scores play no part."


def _version(runs: list[Run]) -> str:
    found = dict.fromkeys(
        f"lightyear_jax {versions['lightyear_jax']} with JAX {versions['jax']}"
        + (f", on {run.summary['device']}" if "device" in run.summary else "")
        for run in runs
        if run.summary and (versions := run.summary.get("versions"))
    )
    return f"Run by {listed(list(found))}." if found else ""
