"""Runs the benchmarks, and prints each measurement and then each target as Markdown tables."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.report import Report
from benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
parser.add_argument(
    "--also",
    action="append",
    default=[],
    metavar="PYTHON",
    help="another environment's Python, whose JAX joins the races against PyTorch",
)
arguments = parser.parse_args()
names = arguments.names or list(WORKLOADS)
if unknown := set(names) - WORKLOADS.keys():
    parser.error(f"there is no benchmark {min(unknown)}. Choose from: {', '.join(WORKLOADS)}.")

report = Report([str(Path(python).absolute()) for python in arguments.also])
for name in names:
    with tempfile.TemporaryDirectory() as scratch:
        WORKLOADS[name](report, Path(scratch))
report.finish()
