"""Each site's best, median and worst mask, kept small enough to show."""

import numpy as np

from lightyear_jax.data import pixels
from lightyear_jax.data.dataset import IGNORED, Rows
from lightyear_jax.runs.evaluating.scorecard import Scorecard

_MOST_SITES = 12
_LONGEST_SIDE = 256


def of(card: Scorecard) -> dict[str, Rows]:
    """Arrays of [sites, 3, ...], from the site of the least Dice up. Without sites, clients."""
    groups = {f"site {name}": own for name, own in card.sites.items()}
    groups = groups or {f"client {client}": own for client, own in card.clients.items()}
    groups = groups or {"test set": np.arange(len(card.truth))}
    scored = {name: own[~np.isnan(card.dice[own])] for name, own in groups.items()}
    scored = {name: own for name, own in scored.items() if len(own)}
    names = sorted(scored, key=lambda name: card.dice[scored[name]].mean())[:_MOST_SITES]
    if not names:
        return {}
    places = np.array([_best_median_worst(card, scored[name]) for name in names])
    views = zip(*(_view(card, place) for place in places.ravel()), strict=True)
    image, truth, given = (np.reshape(one, (*places.shape, *one[0].shape)) for one in views)
    rows, files = card.answers.rows[places], card.dataset.files
    source = np.char.add("row ", rows.astype(str)) if files is None else files[rows]
    found = {"image": image, "truth": truth, "prediction": given, "dice": card.dice[places]}
    return found | {"group": np.array(names), "source": source, "groups": np.array(len(scored))}


def _best_median_worst(card: Scorecard, own: Rows) -> list[int]:
    """A mask that is rightly left empty shows nothing, so it counts only for want of others."""
    marked = _marked(card.truth[own], card.given[own]).reshape(len(own), -1).any(1)
    own = own[marked] if marked.any() else own
    ranked = own[np.argsort(-card.dice[own], kind="stable")]
    return [ranked[0], ranked[len(ranked) // 2], ranked[-1]]


def _marked(truth: Rows, given: Rows) -> Rows:
    """The scored pixels that are foreground in either mask."""
    return np.asarray(((truth > 0) | (given > 0)) & (truth != IGNORED))


def _view(card: Scorecard, place: int) -> tuple[Rows, Rows, Rows]:
    """Bytes of the image and both masks. A volume shows the slice with the most foreground."""
    image = card.dataset.x[card.answers.rows[place]].astype(np.float32)
    truth, given = card.truth[place], card.given[place]
    if truth.ndim == 3:
        depth = _marked(truth, given).sum((1, 2)).argmax()
        image, truth, given = image[depth], truth[depth], given[depth]
    is_colour = image.shape[-1] == 3 and card.dataset.inputs == "images"
    shrink = max(1, max(truth.shape) / _LONGEST_SIDE)
    size = tuple(max(1, round(side / shrink)) for side in truth.shape)
    image = pixels.conform(image if is_colour else image[..., :1], (*size, 3), image.dtype)
    low, high = np.percentile(image, [0.5, 99.5])
    shown = np.clip((image - low) / (high - low or 1), 0, 1)
    return np.rint(255 * shown).astype(np.uint8), *(
        pixels.resize_mask(m, size) for m in (truth, given)
    )  # type: ignore[return-value]
