"""`lightyear list`."""

import json
import textwrap
from collections.abc import Mapping

from lightyear_jax.config import declarations, parsing
from lightyear_jax.config.sections import RunOptions
from lightyear_jax.core import options
from lightyear_jax.data.sources import LISTED
from lightyear_jax.methods.catalogue import METHODS


def show(topic: str | None) -> int:
    for section, catalogue in declarations.CATALOGUES.items():
        if topic in (None, f"{section}s"):
            print(f"\n{section.capitalize()}s ({section}.name), each with its options")
            for name, cls in catalogue.items():
                print(f"  {name}: {declarations.summary_of(section, name)}")
                _print_options(
                    cls,
                    f"{section}.",
                    METHODS[name]().needs.defaults if section == "method" else {},
                )
    if topic in (None, "data"):
        names = ", ".join(LISTED)
        text = (
            f"{names}; MedMNIST's larger sizes, such as bloodmnist_64; tfds:NAME; an .npz; a CSV "
            "file or a spreadsheet, of images or of features; LEAF JSON; Parquet; or a folder: of "
            "IDX or Parquet files, of images by class, or of images and masks. Images may be "
            "DICOM or NIfTI."
        )
        print("\nData (data.source)", *textwrap.wrap(text, 96), sep="\n  ")
    if topic in (None, "options"):
        print("\nOptions, with their defaults")
        for section, cls in [("", RunOptions), *parsing.SECTIONS.items()]:
            _print_options(cls, section and f"{section}.", {})
        print(f"      {'stages.LABEL.name':38} a stage of your own, as file.py:factory")
    return 0


def _print_options(cls: type, prefix: str, defaults: Mapping[str, object]) -> None:
    def written(value: object) -> str:
        return "(unset)" if value is None else json.dumps(value)

    for name, field in options.declared(cls).items():
        setting = f"{prefix}{name} = {written(field.default)}"
        print(f"      {setting:38} {field.metadata['help']} [{options.expectation(field)}]")
    for name, value in defaults.items():
        print(f"      {f'{name} = {written(value)}':38} this method's default")
