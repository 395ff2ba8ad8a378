"""What each column of a table is used as, and what is refused for being unclear."""

import numpy as np
import pytest

from lightyear_jax import InputError
from tests.data.files import load, write_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = 120
RNG = np.random.default_rng(0)
PLAIN = {"weight": RNG.normal(70, 9, ROWS).round(1), "label": ["ill", "well"] * (ROWS // 2)}
PEOPLE = np.repeat(RNG.choice(10**6, ROWS // 3, replace=False), 3)
SCATTERED = RNG.choice(10**6, ROWS, replace=False)
PLACES = ["Oslo", "Rome", "Graz"] * (ROWS // 3)


@pytest.fixture
def read(tmp_path):
    return lambda columns, **options: load(
        write_table(tmp_path / "t.csv", PLAIN | columns), **options
    )


KNOWN = {
    "patient": dict.fromkeys(
        ["patient_nbr", "MRN", "Subject No.", "anon_patient_id", "PatID", "lesion_id", "writer"],
        PEOPLE,
    ),
    "site": dict.fromkeys(["client_id", "Hospital code", "clinic", "centre_name"], PLACES),
    "split": dict.fromkeys(["set", "usage"], ["train", "test"] * (ROWS // 2)),
    "unused": {
        **dict.fromkeys(["idx", "Unnamed: 0", "", "sample", "n"], range(ROWS)),
        **dict.fromkeys(["encounter_id", "record_no", "case", "pid"], SCATTERED),
        "index": [*range(ROWS // 2)] * 2,
        "notes": [f"seen on ward {n}" for n in range(ROWS)],
    },
    "input": {
        "salary": SCATTERED,
        "patient_age": PEOPLE % 90,
        "time_in_hospital": PEOPLE % 14,
        "education_num": PEOPLE % 16,
        "tumor_site": PLACES,
        "group": ["drug", "placebo"] * (ROWS // 2),
        "lipid": PEOPLE / 7,
    },
}


@pytest.mark.parametrize(("role", "header"), [(r, h) for r, own in KNOWN.items() for h in own])
def test_a_column_has_its_role(read, role, header):
    dataset = read({header: KNOWN[role][header]})
    assert dataset.roles[header] == role
    assert (dataset.x.shape[-1] > 1) == (role == "input")


UNCLEAR = {
    "pid": (PEOPLE, "data.patient_column"),
    "study_id": (PEOPLE, "data.patient_column"),
    "source_hospital": (PLACES, "data.site_column"),
    "groups": (PEOPLE, "data.patient_column"),
    "patient_pseudonym": (PEOPLE, "data.patient_column"),
    "dataset": (PLACES, "data.site_column"),
    "fold": (PEOPLE % 5, "may be the split"),
    "day": (range(900, 900 + ROWS), "may only number the rows"),
    "icd": ([f"C{n % 40}" for n in range(ROWS)], "40 kinds of text"),
    "dose": ([f"{n} {'mg' if n % 9 else 'g'}" for n in range(ROWS)], "120 kinds of text"),
    "outcome": (PLACES, "data.label_column"),
}


@pytest.mark.parametrize("header", UNCLEAR)
def test_an_unclear_column_is_refused_until_a_key_settles_it(read, header):
    cells, remedy = UNCLEAR[header]
    with pytest.raises(InputError, match=f"(?s){header}.*{remedy}"):
        read({header: cells})
    assert read({header: cells}, ignore_columns=(header,)).digest == read({}).digest
    assert read({header: cells}, features=("weight", header)).x.shape[-1] > 1


def test_two_columns_of_one_role_must_agree(read):
    codes = [1, 2, 3] * (ROWS // 3)
    assert read({"site": PLACES, "hospital_id": codes}).digest == read({"site": PLACES}).digest
    with pytest.raises(InputError, match=r"Both site and hospital_id .* data.site_column"):
        read({"site": PLACES, "hospital_id": sorted(codes)})


def test_a_misspelt_key_is_refused(read):
    with pytest.raises(InputError, match=r"data\.ignore_columns: .* Did you mean weight"):
        read({}, ignore_columns=("wieght",))


@pytest.mark.parametrize("form", ["{}%", "{} mg/dl", "${}", '"{} °C"'])
def test_numbers_that_share_a_unit(read, form):
    assert read({"weight": map(form.format, PLAIN["weight"])}).digest == read({}).digest


@pytest.mark.parametrize("stray", ["ill.", "ILL ", "_ill"])
def test_marks_around_a_label_make_no_class(read, stray):
    assert read({"label": [stray, *PLAIN["label"][1:]]}).digest == read({}).digest


@pytest.mark.parametrize(
    "names", [("A+", "A-"), ("C", "C++"), ("-1", "1"), ("1.5", "15"), (".5", "5")]
)
def test_signs_and_decimals_tell_labels_apart(read, names):
    assert len(read({"label": names * (ROWS // 2)}).classes) == 2


def test_a_rare_misspelling_is_refused_unless_it_is_listed(read):
    labels = {"label": ["wel", *PLAIN["label"][1:]]}
    with pytest.raises(InputError, match="row 2: 'wel' may be a slip for well"):
        read(labels)
    assert read(labels, classes=("ill", "well", "wel")).y[0] == 2
    assert len(read({"label": ["dead", *PLAIN["label"][1:]]}).classes) == 3


@pytest.mark.parametrize(
    ("header", "stray", "others"),
    [
        ("sex", "male.", ["male", "female"]),
        ("label", "11", ["0", "1"]),
        ("label", "unknown", ["0", "1"]),
        ("label", "Edemma", ["Edema|Mass", "Mass"]),
    ],
)
def test_slips_in_categories_numbers_and_lists(read, header, stray, others):
    with pytest.raises(InputError, match=f"row 2: '{stray}' may be a slip"):
        read({header: [stray, *(others * ROWS)[1:ROWS]]})


def test_a_misspelt_site_is_no_client(read):
    sites = {"site": ["Olso", *PLACES[1:]]}
    with pytest.raises(InputError, match="'Olso' may be a slip for oslo"):
        read(sites)
    assert len(read(sites, site_column="site").sites) == 4


def test_check_shows_the_roles_and_the_patients_of_each_site(lightyear, tmp_path):
    columns = PLAIN | {"idx": range(ROWS), "MRN": PEOPLE}
    columns["hospital"] = ["Oslo"] * 90 + ["Rome"] * 30
    file = write_table(tmp_path / "t.csv", columns)
    shown = " ".join(
        lightyear("check", f"data.source={file}", "data.hold_out_sites=rome")[1].split()
    )
    assert "input = weight; label = label; site = hospital; patient = MRN; unused = idx" in shown
    assert "Oslo 45 18 27 0 Rome (held out) 0 0 0 30" in shown
    assert "Oslo 15 6 9 0 Rome (held out) 0 0 0 10 (all patients) 15 6 9 10" in shown
