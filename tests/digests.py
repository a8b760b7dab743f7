"""Shows that a change leaves every bit of the trained weights as it was: python -m tests.digests COMMIT

Digests depend on the processor and on torch's build, so both versions run here and none is stored.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

LAYOUTS = {
    2: ["ddp", "zero1", "fsdp", "pipeline"],
    4: ["ddp --microbatches 2", "zero1", "fsdp --shard-size 2", "pipeline --stages 2"],
}
JOBS = {
    "dropout": "--workload tests.workloads:Noisy --optimizer adamw --lr 0.01 --clip-norm 0.5 --global-batch-size 21",
    "tied": "--workload gpt --data text.txt --context 8 --width 8 --heads 2 --momentum 0.9 --global-batch-size 9 "
    "--activation-checkpointing --warmup-steps 2",
}


def train_all():
    """On every rank, in a scratch folder, with the package that is first on the path."""
    import h5py
    from mpi4py import MPI

    from hpcddp.cli import main

    digests = {}
    for layout in LAYOUTS[MPI.COMM_WORLD.size]:
        for name, flags in JOBS.items():
            out = f"{name}-{MPI.COMM_WORLD.size}-{layout.split()[0]}"
            words = f"{flags} --strategy {layout} --backend cpu --out {out}".split()
            assert main([*words, "--steps", "3"]) == main([*words, "--steps", "6", "--resume"]) == 0
            with h5py.File(f"{out}/model.h5", locking=False) as file:
                values = [file[kind][key][()].tobytes() for kind in ("weights", "buffers") for key in file[kind]]
            digests[out] = hashlib.sha256(b"".join(values)).hexdigest()[:16]
    if MPI.COMM_WORLD.rank == 0:
        Path("digests.json").write_text(json.dumps(digests))


def digests_of(package):
    from tests.launching import ROOT, environment, mpirun, run

    found = {}
    for ranks in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text.txt").write_text(" ".join(f"{n} times {n} is {n * n}." for n in range(200)))
            command = [*mpirun(ranks), sys.executable, "-c", "from tests.digests import train_all; train_all()"]
            done = run(command, folder, environment(PYTHONPATH=f"{package}:{ROOT}"), timeout=500)
            assert done.status == 0, done
            found |= json.loads(Path(folder, "digests.json").read_text())
    return found


def compare(commit):
    from tests.launching import ROOT

    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(["git", "archive", commit, "hpcddp"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        before, now = digests_of(old), digests_of(ROOT)
    for name, digest in before.items():
        print(f"{name:<22}{digest}  {'same' if now[name] == digest else 'now ' + now[name]}")
    return int(before != now)


if __name__ == "__main__":
    sys.exit(compare(sys.argv[1]))
