"""Runs the benchmarks and prints their table. Other arguments, such as -k, go to pytest."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import pytest
import torch

from bench import report

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, allow_abbrev=False)
parser.add_argument(
    "--device", default="auto", help="cpu or cuda; by default a GPU if there is one"
)
parser.add_argument("--seconds", default="1.5", help="how long to time each implementation")
parser.add_argument("--json", type=Path, help="also write every timing here")
parser.add_argument("--chart", type=Path, help="also draw the ratios here, as .png or .svg")
options, rest = parser.parse_known_args()
os.environ.update(HYPERREC_BENCH_DEVICE=options.device, HYPERREC_BENCH_SECONDS=options.seconds)

from bench import measure  # noqa: E402  (it reads the device from the environment)

# First, so that a failure of the device cannot cost the timings made before it.
hardware, ceilings = measure.describe_hardware(), measure.measure_ceilings()
with tempfile.TemporaryDirectory() as directory:
    raw = Path(directory, "raw.json")
    status = pytest.main(
        [str(Path(__file__).parent), "-q", "--benchmark-quiet", f"--benchmark-json={raw}", *rest]
    )
    if not raw.exists() or not raw.stat().st_size:
        raise SystemExit(status)
    benchmarks = json.loads(raw.read_text())["benchmarks"]

results = {
    "hardware": hardware,
    "torch": str(torch.__version__),
    "copy GB/s": round(ceilings["bytes"] / 1e9, 1),
    "product GFLOP/s": round(ceilings["flops"] / 1e9),
    "rows": list(report.build_rows(benchmarks, ceilings)),
}
print(*(f"{key}: {value}" for key, value in results.items() if key != "rows"), sep="\n")
print(report.format_table(results))
if options.json:
    options.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
if options.chart:
    report.draw_chart(results, options.chart)
raise SystemExit(status)
