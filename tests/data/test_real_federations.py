"""Public medical data, written out as hospitals keep it."""

import json

import numpy as np
import pytest

from lightyear_jax import InputError, run
from lightyear_jax.config import loading, parsing
from lightyear_jax.runs.preparing.experiment import prepare
from tests.data.files import save, write_nifti, write_table

pytestmark = pytest.mark.end_to_end
QUICK = {"method.name": "fedavg", "rounds": 1, "compute.devices": 1}


def test_ham10000_with_a_centre_held_out(real_data, tmp_path, lightyear):
    data = dict(np.load(real_data / "ham10000_centres.npz"))
    for image, site, name in zip(data["x"], data["site"], data["image"], strict=True):
        save(tmp_path / site / f"{name}.jpg", image)
    keys = {"lesion_id": "patient", "image_id": "image", "dx": "y", "Centre": "site"}
    write_table(tmp_path / "metadata.csv", {header: data[key] for header, key in keys.items()})
    config = QUICK | {
        "data.source": tmp_path,
        "data.size": 12,
        "data.hold_out_sites": ["rosendahl"],
    }

    assignment = prepare(loading.load(parsing.load(config))).arrays.assignment
    lesions = [set(data["patient"][np.concatenate(split)]) for split in assignment.splits]
    lesions.append(set(data["patient"][data["site"] == "rosendahl"]))
    assert sum(map(len, lesions)) == len(set().union(*lesions)) == 7470
    result = run(config)
    assert sorted(result.summary["client_sizes"]) == [439, 3363, 3954]
    assert 0 < result.summary["held_out_mean"] == pytest.approx(result.summary["global"])

    shown = lightyear("check", f"data.source={tmp_path}", "data.size=12", "method.name=fedavg")[1]
    assert "9 patients" in shown
    with pytest.raises(
        InputError, match=r"9 patients .*\(vidir_modern, vidir_molemax\).*Hold out all"
    ):
        run(config | {"data.hold_out_sites": ["vidir_modern"]})


def test_lungs_in_nnunets_layout_have_the_dice_of_the_arrays(real_data, tmp_path):
    data = {key: one[::4] for key, one in np.load(real_data / "lungs.npz").items()}
    data |= {key: data[key][:, ::4, ::4] for key in "xy"}
    for n, (image, mask, site) in enumerate(zip(data["x"], data["y"], data["site"], strict=True)):
        write_nifti(tmp_path / site / "imagesTr" / f"lung_{n:03}_0000.nii.gz", image[None])
        write_nifti(tmp_path / site / "labelsTr" / f"lung_{n:03}.nii.gz", np.uint8(mask[None]))
        (tmp_path / site / "dataset.json").write_text(
            json.dumps({"labels": {"background": 0, "lung": 1}})
        )
    config = QUICK | {"model.name": "unet", "model.width": 4, "model.depth": 1, "rounds": 6}
    config |= {"train.lr": 0.02, "train.batch_size": 8, "eval.every": 6}
    files, arrays = run(config | {"data.source": tmp_path}), run(config, data=data)
    assert files.classes == ["background", "lung"]
    assert files.summary["per_client"] == pytest.approx(arrays.summary["per_client"], abs=1e-4)
    assert files.summary["honest_mean"] > 0.5
