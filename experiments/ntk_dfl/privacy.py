"""Reconstructs a client's images from the Jacobians that its NTK-DFL neighbour receives.

The neighbour matches gradients in the first layer, whose Jacobian is x ⊗ δ for the weights and δ
for the bias. Over the entries that were sent, the best match is x_i = Σ J_i δ / Σ δ².
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from lightyear_jax import build

SETTING = {
    "data": {"partition": "iid", "samples_per_client": 40, "split": [1, 0, 0], "clients": 2},
    "model.hidden": 100,
    "method.name": "ntk_dfl",
    "compute.devices": 1,
}
COMPRESSIONS: dict[str, dict[str, Any]] = {
    "uncompressed": {},
    "top half, 6 bits": {"top_k": 0.5, "bits": 6},
    "top 1%": {"top_k": 0.01},
    "projection 200": {"projection": 200},
    "projection 200, top half, 6 bits": {"projection": 200, "top_k": 0.5, "bits": 6},
}


def received(method: Any, variables: Any, x: jax.Array) -> list[np.ndarray]:
    """First-layer Jacobians: [images, classes, inputs, hidden] and [images, classes, hidden]."""
    of_image = jax.jacrev(lambda v, image: method.trainer.model.logits(v, image[None])[0])
    first = jax.jit(lambda *a: jax.vmap(of_image, (None, 0))(*a)["params"]["Dense_0"])(variables, x)
    codec, sent = method.algorithm.codec, np.ones(len(x), bool)

    def decoded(tensor: jax.Array) -> jax.Array:
        return codec.codebook(tensor, sent).apply(tensor, codec.bits) if codec else tensor

    return [np.asarray(jax.jit(decoded)(first[name])) for name in ("kernel", "bias")]


def best_match(weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """[images, inputs]. An input of which nothing was sent is left at the data's mean, zero."""
    evidence = np.einsum("ncih,nch->ni", weights != 0, bias**2)
    return np.einsum("ncih,nch->ni", weights, bias) / np.maximum(evidence, 1e-30)


def reconstructions(seed: int) -> dict[str, np.ndarray]:
    """The originals and each attempt at them, as [images, pixels] from 0 to 1."""
    found = {}
    for name, options in COMPRESSIONS.items():
        method, federation = build({**SETTING, "seed": seed, "method": options})
        variables = method.global_model(jax.jit(method.init)(jax.random.key(seed), federation))
        public = federation.global_test
        x = public.standardised(federation.train.x[0])
        found["original"] = np.reshape(x, (len(x), -1))
        found[name] = inputs = best_match(*received(method, variables, x))
        if "projection" in options:
            # The matrix is public. So are other images of the kind, whose covariance is a prior.
            matrix = method.trainer.model.matrix
            found[name] = inputs @ np.linalg.pinv(matrix)
            others = np.reshape(public.standardised(public.x), (public.capacity, -1))
            mean, spread = others.mean(0), np.cov(others.T) @ matrix
            gain = np.linalg.solve(matrix.T @ spread, spread.T)
            found[f"{name}, with a prior"] = mean + (inputs - mean @ matrix) @ gain
    mean, std = public.mean.item(), public.std.item()
    return {name: np.clip((x * std + mean) / 255, 0, 1) for name, x in found.items()}


def psnr(images: np.ndarray, originals: np.ndarray) -> float:
    """The mean over images, in decibels."""
    errors = ((images - originals) ** 2).mean(1, dtype=np.float64)
    return float(np.mean(-10 * np.log10(errors + 1e-20)))


def main(out: Path, seed: int) -> dict[str, float]:
    found = reconstructions(seed)
    scores = {name: psnr(x, found["original"]) for name, x in found.items() if name != "original"}
    figure = Figure(figsize=(8, 0.62 * len(found)))
    for ax, (name, images) in zip(figure.subplots(len(found)), found.items(), strict=True):
        ax.imshow(np.hstack(images[:10].reshape(-1, 28, 28)), cmap="gray", vmin=0, vmax=1)
        label = f"{name}\n{scores[name]:.1f} dB" if name in scores else name
        ax.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=8)
        ax.set(xticks=[], yticks=[])
    out.mkdir(parents=True, exist_ok=True)
    for kind in ("png", "pdf"):
        figure.savefig(out / f"privacy.{kind}", dpi=150, bbox_inches="tight")
    rows = "".join(f"| {name} | {score:.1f} |\n" for name, score in scores.items())
    table = f"| What is sent | PSNR (dB) |\n| --- | ---: |\n{rows}"
    (out / "privacy.md").write_text(table)
    print(table)
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="for the table and the pictures")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
