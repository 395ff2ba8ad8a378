"""What people call inputs, labels, sites, patients and splits, in any kind of source."""

import re

from lightyear_jax.data.table import bare

IMAGE = "images?|imgs?|imaging|volumes?"
MASK = "masks?|labels?|gts?|ground[ _-]?truths?|annotations?|segs?|segmentations?"
PATIENT_TAGS = ("PatientID", "StudyInstanceUID")
_ID = "(u?id|name|number|nbr|num|nr|no|code|key)"
_SITE = "(site|cent(er|re)|hospital|clinic|client|institut(ion|e))"
_PATIENT = "(patient|subject|participant)"
_GROUP = "(lesion|case|slide|writer|user)"
_FILE = "(path|file|name|filename|filepath)?"
# Names are matched without case or punctuation. Within a role, the plainest come first.
_NAMES = {
    "input": ("x|path", f"({IMAGE}|file){_FILE}|data|inputs?|features|inputids|tokens"),
    "label": ("label", f"(label|class|target)(e?s|{_ID})?", "outcome|diagnosis|dx", "y"),
    "mask": (f"({MASK}){_FILE}",),
    "site": (f"{_SITE}{_ID}?s?",),
    "split": (f"(split|fold|subset|set|partition){_ID}?s?",),
    "patient": (
        f"{_PATIENT}{_ID}?s?|mrn|medicalrecord{_ID}",
        f".+{_PATIENT}{_ID}|(pat|pt|subj|person){_ID}",
        f"{_GROUP}{_ID}?",
    ),
}
COUNTER = re.compile(r"|index|idx|row(id|no|num|number)?|unnamed\d*|indexlevel\d+")
_IDENTIFIER = re.compile(
    r"(?i:name|pid|[ug]?uids?|accession.*|(.*[ _.-])?u?ids?"
    r"|(image|sample|record|visit|encounter|study|series|exam|scan|group)u?id)|.*[a-z]U?I[Dd]"
)
PERHAPS_PATIENT = re.compile(f"({_GROUP}|study|group|series)s?|.*{_PATIENT}.*")
# Beside these, "patient" and "site" tell neither who nor where.
TRAITS = re.compile(
    "age$|sex|gender|weight|height|bmi|race|birth|position|orientation|status|type|"
    "anatom|tumou?r|body|lesion.*site|primary|biopsy"
)
DIAGNOSES = re.compile("benign|malignant|(ab)?normal|healthy|ill|well|controls?|(posi|nega)tive")
SITE_FOLDER = re.compile(f"{_SITE}.*")
PATIENT_FOLDER = re.compile(rf"({_PATIENT}|case|lesion|pat|pt|p|sub|subj|mrn|pid|id){_ID}?\d+")
NUMBERING = re.compile(f".*{_ID}")
LISTS_FILES = re.compile("(image|img|file|scan|picture|photo|isic)s?(id|name)?|(file|image)?path")


def rank(header: str, role: str) -> int | None:
    """How plainly `header` names `role`, from 0; None if it does not."""
    name = bare(header)
    return next((at for at, one in enumerate(_NAMES[role]) if re.fullmatch(one, name)), None)


def named(header: str) -> str | None:
    return next((role for role in _NAMES if rank(header, role) is not None), None)


def is_identifier(header: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(header))


def may_be_site(header: str, has_features: bool) -> bool:
    """Among features, `hospital_days` is one, and `source_hospital` may not be."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", header)]
    words = [word for word in words if not re.fullmatch(_ID, word)][-1 if has_features else 0 :]
    return any(re.fullmatch(f"{_SITE}|dataset", word) for word in words)
