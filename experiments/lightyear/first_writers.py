"""Keep the first ten writers of each site.

Usage: python first_writers.py femnist_8x100.npz femnist_8x10.npz
The first has FEMNIST's characters as x and y, and each one's writer and site.
"""

import sys

import numpy as np

WRITERS = 10

source, out = sys.argv[1:]
characters = np.load(source)
writer, site = characters["writer"], characters["site"]
first = [np.unique(writer[site == one])[:WRITERS] for one in np.unique(site)]
kept = np.isin(writer, np.concatenate(first))
np.savez_compressed(out, **{key: characters[key][kept] for key in ("x", "y", "site")})
