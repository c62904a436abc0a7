"""Time whole runs of augctl against the fastest other library for each job, in turn.

    python race.py [--data DIRECTORY] [--rounds N] [JOB ...]

DIRECTORY has a dataset in each of brain/, ct/, hippocampus/, em/ and retina/. docs/performance.md names their
sources. Without it, synthetic datasets of the same shapes are timed, which have no empty background.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import synthetic
from measure import RECIPE_STEPS, measure_clean_run, print_row

# Each dataset's copies per case, and the arguments of `synthetic.write_dataset` for its substitute.
DATASETS = {
    "brain": (10, (4, (240, 240, 155), ".nii.gz", "int16")),
    "ct": (100, (1, (122, 101, 112), ".nii.gz", "int16")),
    "hippocampus": (100, (24, (35, 50, 35), ".nii.gz", "float32")),
    "em": (100, (30, (512, 512), ".png", "uint8")),
    "retina": (100, (4, (960, 999), ".png", "uint8")),
}
JOBS = (
    *("brain-warp", "brain-rigid", "brain-carvemix", "brain-carvemix-warp", "ct-warp", "hippocampus-warp"),
    *("em-warp", "em-rigid", "retina-warp", "retina-colour"),
)


def time_job(job, data_directory, scratch_directory, round_count):
    """Return the seconds of the peer's and of augctl's fastest run, their ratio, and that of the sizes."""
    name, _, workload = job.partition("-")
    (copies, substitute), out = DATASETS[name], scratch_directory / "out"
    data = (data_directory or scratch_directory) / name
    if not (data_directory or data.exists()):
        synthetic.write_dataset(data, *substitute, distinct_count=substitute[0], is_colour=name == "retina")
    arguments = ["carvemix" if "carvemix" in workload else "expand", data, out, "--no-originals", "-q"]
    if "carvemix" in workload and not data_directory:
        arguments += ["--lesion-labels", 1]
    if steps := RECIPE_STEPS.get(workload.removeprefix("carvemix-")):
        (scratch_directory / "recipe.toml").write_text(f"steps = [{steps}]")
        arguments += ["-r", scratch_directory / "recipe.toml"]

    def run_once(*arguments, **options):
        seconds = measure_clean_run(out, *arguments, **options).seconds
        sizes = [path.stat().st_size for path in out.rglob("*") if path.suffix in (".gz", ".png")]
        return seconds, len(sizes), sum(sizes)

    run_once(*arguments, "-n", 1)  # This compiles augctl's kernels, and caches the files for both sides.
    peer_arguments = Path(__file__).with_name("peer_jobs.py"), workload, data, out, copies
    rounds = [
        (run_once(*peer_arguments, program=sys.executable), run_once(*arguments, "-n", copies))
        for _ in range(round_count)
    ]
    (peer_seconds, peer_file_count, peer_size), (seconds, file_count, size) = map(
        min, zip(*rounds, strict=True)
    )
    if file_count != peer_file_count:
        sys.exit(f"{job}: augctl wrote {file_count} files, and the peer {peer_file_count}")
    return peer_seconds, seconds, peer_seconds / seconds, size / peer_size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("jobs", nargs="*", choices=JOBS)
    parsed = parser.parse_args()
    print_row("", "peer, s", "augctl, s", "speed-up", "size ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for job_name in parsed.jobs or JOBS:
            print_row(job_name, *time_job(job_name, parsed.data, Path(scratch), parsed.rounds))
