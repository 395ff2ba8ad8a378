"""Make a client of each of 64 writers, with their digits alone.

Usage: python digit_writers.py femnist_8x100.npz digit_writers.npz
The first has FEMNIST's characters as x and y, and each one's writer.
"""

import sys

import numpy as np

WRITERS = 64

source, out = sys.argv[1:]
characters = np.load(source)
writer = characters["writer"]
everyone = np.unique(writer)
kept = np.isin(writer, everyone[:: len(everyone) // WRITERS][:WRITERS]) & (characters["y"] < 10)
np.savez_compressed(out, x=characters["x"][kept], y=characters["y"][kept], site=writer[kept])
