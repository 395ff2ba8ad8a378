"""Image classification sets from TensorFlow Datasets, read without TensorFlow."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import pixels
from lightyear_jax.data.dataset import SUBSET_NAMES
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table
from lightyear_jax.host import extras, progress


def prepared(name: str) -> Any:
    """The builder of a set whose files are on the disk."""
    os.environ.setdefault("NO_GCE_CHECK", "true")
    tfds = extras.library("tensorflow_datasets", "tfds", f"tfds:{name}")
    # Even with try_gcs=False, TFDS would ask Google's bucket for the set's description.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        builder = tfds.builder(name, try_gcs=False)
        if not builder.is_prepared():
            builder.download_and_prepare(
                file_format="array_record",
                download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            )
        builder.as_data_source()
    except Exception as error:
        raise InputError(
            f"Cannot open tfds:{name} ({str(error).strip().splitlines()[0]}). Check the name and "
            "TFDS_DATA_DIR. Most builders need TensorFlow to prepare, though not to be read: "
            f"run `tfds build {name} --file_format=array_record` once where it is installed."
        ) from error
    return builder


def files_of(builder: Any) -> list[Path]:
    return sorted(file for file in Path(builder.data_dir).iterdir() if file.is_file())


def read(builder: Any, options: DataOptions) -> Table:
    name, info, splits = builder.name, builder.info, builder.as_data_source()
    image, label = info.supervised_keys or ("image", "label")
    features = info.features
    if not (image in features and label in features and hasattr(features[label], "names")):
        raise InputError(f"tfds:{name} has no image and class label. Export it to a manifest.")
    # Test splits with hidden labels hold -1 in their place.
    known = [s for s in splits if s in SUBSET_NAMES and splits[s][0][label] >= 0]
    if "train" not in known:
        raise InputError(f"tfds:{name} has no labelled train split. Export it to a manifest.")
    size = options.sides(2) or features[image].shape[:2]
    if None in size:
        raise InputError(f"The images of tfds:{name} differ in size. Set data.size.")
    shape = (*size, options.channels or features[image].shape[2] or 3)
    known.sort(key=SUBSET_NAMES.__getitem__)
    places = [(split, index) for split in known for index in range(len(splits[split]))]
    dtype = np.dtype(features[image].np_dtype)
    pixels.require_room(len(places), shape, dtype.itemsize, options.copies)
    x = np.empty((len(places), *shape), dtype)
    y = np.empty(len(places), np.int32)
    with progress.bars() as bars:
        for row, (split, index) in enumerate(bars.track(places, description="Decoding images")):
            example = splits[split][index]
            x[row] = pixels.conform(np.atleast_3d(example[image]), shape, x.dtype)
            y[row] = example[label]
    columns = {"x": x, "y": y, "split": [split for split, _ in places]}
    return Table(f"tfds:{name}", columns, "Row {}".format, {"y": features[label].names})
