"""Beamform a zea file's first frame with zea's pipeline, using DBRefocus instead of Refocus."""

import argparse
import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import numpy as np
import zea
from keras.ops import convert_to_numpy
from matplotlib.image import imsave

from dbrefocus.zea_op import DBRefocus


def bmode_db(path: str) -> np.ndarray:
    """Return the B-mode image of the first frame of the zea file `path`, in dB."""
    with zea.File(path) as file:
        data = file.data.raw_data[:1]
        parameters = file.load_parameters()
    pipeline = zea.Pipeline.from_default(baseband=data.shape[-1] == 2, jit_options=None)
    pipeline.prepend(DBRefocus())
    outputs = pipeline(data=data, **pipeline.prepare_parameters(parameters))
    return convert_to_numpy(outputs["data"])[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording")
    parser.add_argument("output_path", help="the PNG file to write")
    arguments = parser.parse_args()
    imsave(arguments.output_path, bmode_db(arguments.recording), cmap="gray", vmin=-50, vmax=0)
