"""Each `paper_*.toml` runs for a round, on a little data in the layout of the real set."""

import gzip
import json

import numpy as np
import pytest

from lightyear_jax.config import grid, loading, parsing
from lightyear_jax.runs.preparing.experiment import prepare
from lightyear_jax.runs.running import runner
from tests.data.files import idx_bytes, load, save
from tests.helpers import ROOT, discs

pytestmark = pytest.mark.slow
MINI = load("fashion_mnist_mini")
X, Y = MINI.x[:3000, ..., 0], MINI.y[:3000]


def coloured(row):
    return np.stack([X[row].repeat(4, 0).repeat(4, 1)[:96, :96]] * 3, -1)


def write_leaf(file, users):
    data = {
        f"{file.stem}{u[0]}": {"x": (X[u] / 255).reshape(len(u), -1).tolist(), "y": Y[u].tolist()}
        for u in users
    }
    file.parent.mkdir(exist_ok=True)
    file.write_text(
        json.dumps({"users": list(data), "num_samples": list(map(len, users)), "user_data": data})
    )


def leaf_files(folder):
    for index, rows in enumerate(np.arange(320).reshape(8, 2, 20)):
        write_leaf(folder / f"all_data_{index}.json", rows)


def leaf_writers(folder):
    write_leaf(folder / "train" / "data.json", np.arange(240).reshape(12, 20))
    write_leaf(folder / "test" / "data.json", np.arange(240, 300).reshape(3, 20))


def idx(folder):
    for split, rows in {"train": slice(2800), "t10k": slice(2800, None)}.items():
        for kind, array in {"images-idx3": X, "labels-idx1": np.uint8(Y)}.items():
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(idx_bytes(array[rows])))


def medmnist(folder):
    parts = {"train": slice(2800), "val": slice(2800, 2900), "test": slice(2900, None)}
    arrays = {f"{split}_images": X[rows] for split, rows in parts.items()}
    np.savez(folder / "a.npz", **arrays, **{f"{s}_labels": Y[r, None] for s, r in parts.items()})
    return folder / "a.npz"


def camelyon17(folder):
    lines = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for row in range(100):
        slide = f"patient_{row // 4:03}_node_0"
        save(folder / "patches" / slide / f"patch_{slide}_x_{row}_y_0.png", coloured(row))
        lines.append(f"{row},{row // 4:03},0,{row},0,{Y[row] % 2},0,{row // 20},0")
    (folder / "metadata.csv").write_text("\n".join(lines))


def isic19(folder):
    lines = ["image,target,center,fold"]
    for row in range(120):
        save(folder / "ISIC_2019_Training_Input_preprocessed" / f"ISIC_{row:07}.jpg", coloured(row))
        lines.append(f"ISIC_{row:07},{Y[row] % 8},{row // 20},{'train' if row % 5 else 'test'}")
    (folder / "train_test_split").write_text("\n".join(lines))


def masks_in(name):
    def write(folder):
        data = discs(30, side=80)
        for index, (image, mask) in enumerate(zip(data["x"], data["y"], strict=True)):
            save(folder / "images" / f"{index}.png", image)
            save(folder / name / f"{index}.png", 255 * mask)

    return write


LAYOUTS = {
    "lightyear/paper_femnist": leaf_files,
    "lightyear/paper_camelyon17": camelyon17,
    "lightyear/paper_isic19": isic19,
    "lightyear/paper_xray": masks_in("labels"),
    "lightyear/paper_ultrasound": masks_in("masks"),
    "ntk_dfl/paper_femnist": leaf_writers,
}
FILES = sorted(f"{p.parent.name}/{p.stem}" for p in ROOT.glob("experiments/*/paper*.toml"))


@pytest.mark.parametrize("name", FILES)
def test_a_round(tmp_path, name):
    """Of each of NTK-DFL's variants. The large models compile slowly, so they run the first."""
    write = LAYOUTS.get(name, idx if name.startswith("ntk_dfl") else medmnist)
    overrides = {"data.source": str(write(tmp_path) or tmp_path), "rounds": 1, "seed": 0}
    overrides |= {"compute.devices": 1} | ({"data.clients": 8} if write is idx else {})
    if name.endswith(("xray", "ultrasound")):  # five TransUNets would take 24 GB
        overrides |= {"data.clients": 2, "attack.clients": 1}
    file = ROOT / "experiments" / f"{name}.toml"
    if grid.is_sweep(file):
        configs = list(
            {cell.variant: cell.config for cell in grid.Plan.of(file, overrides).cells()}.values()
        )
    else:
        configs = [parsing.load(file, overrides)]
    for config in configs[: None if name.startswith("ntk_dfl") else 1]:
        summary = runner.execute(prepare(loading.load(config)), None).summary
        assert (summary["status"], summary["round"]) == ("done", 1)
        assert (summary["honest_mean"], summary["global"]) != (None, None)
