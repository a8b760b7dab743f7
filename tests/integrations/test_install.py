"""The package as users get it, run from a folder outside the checkout."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

import hpcddp
from tests.launching import ROOT, environment, mpirun, result_of, run


def succeed(command, cwd, env=None):
    done = run(command, cwd, env)
    assert done.status == 0, done.output
    return done.output


def wheel(folder):
    """Built from a copy, so that no stale build/ gets into it and none is left in the checkout."""
    source = folder / "source"
    shutil.copytree(ROOT / "hpcddp", source / "hpcddp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    succeed([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source], folder)
    (built,) = folder.glob("hpcddp-*.whl")
    return built


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains_and_writes_a_batch_script(origin, tmp_path):
    # A path in a .pth file lends the dependencies, but not the .pth files beside them, such as an editable install's.
    venv, work = tmp_path / "venv", tmp_path / "work"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True, timeout=60)
    (packages,) = venv.glob("lib/*/site-packages")
    python, script = venv / "bin" / "python", venv / "bin" / "hpcddp"
    env = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
    requirement = wheel(tmp_path) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    succeed([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement], tmp_path, env)
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    for library in Path(sys.prefix, "lib").glob("libmpi*"):  # mpi4py looks for an MPI wheel beside Python
        (venv / "lib" / library.name).symlink_to(library)
    work.mkdir()

    imported = succeed([python, "-c", "import hpcddp; print(hpcddp.__file__)"], work, env)
    assert imported.strip() == str(packages / "hpcddp" / "__init__.py")
    assert (packages / "hpcddp" / "py.typed").exists() and (packages / "hpcddp" / "report" / "page.css").exists()
    assert succeed([script, "--version"], work, env) == f"hpcddp {hpcddp.__version__}\n"
    batch_script = succeed([script, "slurm", "--instance-type", "trn1.32xlarge", "--nodes", "2"], work, env)
    assert batch_script == (ROOT / "slurm" / "trn1_2node.sh").read_text()
    succeed([*mpirun(2), python, "-m", "hpcddp", "--backend", "cpu"], work, env)
    (out,) = (work / "runs").iterdir()
    assert (result_of(out)["world_size"], result_of(out)["checks"]["replicas"]["status"]) == (2, "passed")
