"""One way to read a picture, a DICOM slice or a NIfTI volume."""

from pathlib import Path

from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.readers import dicom, nifti, pictures, windows
from lightyear_jax.data.readers.pictures import File, Header

SUFFIXES = (*pictures.SUFFIXES, *dicom.SUFFIXES, *nifti.SUFFIXES)


def suffix_of(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def stem_of(path: Path) -> str:
    """A DICOM file that is named by its identifier, 1.2.840.7, has no suffix."""
    suffix = suffix_of(path)
    return path.name[: -len(suffix)] if suffix in SUFFIXES else path.name


def is_nifti(file: File) -> bool:
    return isinstance(file, Path) and suffix_of(file) in nifti.SUFFIXES


def is_scan(file: File) -> bool:
    if not isinstance(file, Path) or (suffix := suffix_of(file)) in pictures.SUFFIXES:
        return False
    return suffix in SUFFIXES or dicom.is_marked(file)


def header(file: File, place: str) -> Header:
    if isinstance(file, Path) and is_scan(file):
        return (nifti if is_nifti(file) else dicom).header(file, place)  # type: ignore[no-any-return]
    return pictures.header(file, place)


def read(file: File, place: str, window: windows.Window) -> tuple[Rows, int]:
    """[..., height, width, channels], and the EXIF orientation that has been undone."""
    if not (isinstance(file, Path) and is_scan(file)):
        picture = pictures.read(file, place)
        return picture.pixels, picture.orientation
    if not is_nifti(file):
        return dicom.read(file, place, window), 1
    values = nifti.read(file, place)
    return values if isinstance(window, str) else windows.apply(values, window[0], window[1]), 1
