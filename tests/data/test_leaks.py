"""No patient is on both sides of a split, whatever the source; and sites that are held out."""

import numpy as np
import pytest

from lightyear_jax import InputError, build, run
from lightyear_jax.data import splits
from lightyear_jax.data.options import DataOptions
from tests.data.files import load, noise, save, write_dicom, write_table

X, Y = noise(12, 4, 4), np.arange(12) % 2
FACTS = {"patient": [f"P-{n // 2}" for n in range(12)], "split": ["train"] * 7 + ["test"] * 5}
CONFIG = {"method.name": "fedavg", "data.clients": 1, "data.partition": "iid", "model.hidden": 2}


def as_npz(folder):
    np.savez(folder / "a.npz", x=X, y=Y, **FACTS)
    return folder / "a.npz"


def as_npz_by_split(folder):
    patients = {"train_patients": FACTS["patient"][:7], "patient_test": FACTS["patient"][7:]}
    np.savez(folder / "a.npz", x=X[:7], y=Y[:7], x_test=X[7:], y_test=Y[7:], **patients)
    return folder / "a.npz"


def as_table(folder):
    patients = [*FACTS["patient"][:7], "p3", *FACTS["patient"][8:]]  # the same one, typed loosely
    return write_table(
        folder / "a.csv", {"v": X[:, 0, 0], "label": Y, **FACTS, "patient": patients}
    )


def as_folders(folder):
    for n, (patient, split) in enumerate(zip(*FACTS.values(), strict=True)):
        save(folder / split / str(Y[n]) / patient / f"{n}.png", X[n])
    return folder


def as_dicom(folder):
    for n, (patient, split) in enumerate(zip(*FACTS.values(), strict=True)):
        write_dicom(folder / split / str(Y[n]) / f"{n}.dcm", X[n], PatientID=patient)
    return folder


@pytest.mark.parametrize("write", [as_npz, as_npz_by_split, as_table, as_folders, as_dicom])
def test_a_patient_in_two_splits_is_refused(tmp_path, write):
    config = CONFIG | {"data.source": write(tmp_path)}
    with pytest.raises(InputError, match="The patient P-3 is in two splits"):
        build(config)
    assert build(config | {"data.ignore_columns": ["split"]})[1].global_test is None


def test_pictures_and_an_anonymised_site_leave_the_other_patients_grouped(tmp_path):
    for n, image in enumerate(noise(36, 4, 4)):
        site, label = ("Graz", "Oslo", "Rome")[n // 12], str(n % 2)
        if site == "Rome":
            save(tmp_path / site / label / f"{n}.png", image)
            continue
        ids = {"PatientID": f"P{n // 3}"}
        ids = ids if site == "Graz" else {"PatientID": "anon", "StudyInstanceUID": f"1.{n // 4}"}
        write_dicom(tmp_path / site / label / f"{n}.dcm", image, **ids)
    dataset = load(tmp_path)
    assert np.bincount(dataset.patient + 1).tolist() == [12, 3, 3, 3, 3, 4, 4, 4]
    assignment = splits.assign(dataset, DataOptions(partition="site", clients=3), seed=0)
    assert assignment.sizes.T.tolist() == [[6, 3, 3], [4, 4, 4], [6, 2, 4]]
    write_dicom(tmp_path / "Graz" / "0" / "stray.dcm", X[0], PatientID="")
    with pytest.raises(InputError, match=r"stray\.dcm has no PatientID"):
        load(tmp_path)


SITES = {
    "x": noise(60, 4, 4),
    "y": np.arange(60) % 2,
    "site": np.repeat(["Graz", "Oslo", "Rome"], 20),
}
HELD = {"method.name": "local", "model.hidden": 4, "rounds": 1, "compute.devices": 1}
HELD |= {"data.hold_out_sites": ["oslo"]}


def test_every_model_is_scored_on_a_held_out_site_and_none_depends_on_it():
    config = HELD | {"attack.name": "noise", "attack.clients": [0], "eval.also": ["f1"]}
    result, x, y = run(config, data=SITES), SITES["x"][20:40], SITES["y"][20:40]
    scores = [np.mean(result.predict(x, one).argmax(1) == y) for one in (None, "Graz", "Rome")]
    summary = result.summary
    assert [summary["global"], *summary["held_out_by_client"]] == pytest.approx(scores)
    assert summary["held_out_mean"] == summary["held_out_worst"] == pytest.approx(scores[2])
    assert "f1_held_out_mean" in summary
    other = run(
        config, data=SITES | {"x": np.concatenate([SITES["x"][:20], 0 * x, SITES["x"][40:]])}
    )
    np.testing.assert_array_equal(other.predict(x, "Rome"), result.predict(x, "Rome"))


def test_patients_at_a_held_out_site_and_another():
    data = SITES | {"patient": np.arange(60) % 20 // 2}
    with pytest.raises(InputError, match=r"10 patients .* held-out site .*data.patient_column"):
        build(HELD, data=data)
    assert build(HELD | {"data.patient_column": ["site", "patient"]}, data=data)[0].clients == 2
    private = {"method.name": "fedavg", "privacy.clip": 1.0, "privacy.noise": 1.0}
    with pytest.raises(InputError, match=r"at several sites.*epsilon"):
        build(private, data=data)


@pytest.mark.parametrize(
    ("sites", "message"), [(["Olso"], "no site Olso"), (["Graz", "Oslo", "Rome"], "leaves no site")]
)
def test_sites_that_cannot_be_held_out(sites, message):
    with pytest.raises(InputError, match=message):
        build(HELD | {"data.hold_out_sites": sites}, data=SITES)
