"""The TorchX component, through TorchX's own argument parser and schedulers. No cluster is contacted."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest
from torchx.schedulers.kubernetes_scheduler import create_scheduler, sanitize_for_serialization
from torchx.specs.builders import materialize_appdef
from torchx.specs.finder import get_component

from hpcddp.errors import UsageError

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*Role worker configured with restarts")

AWKWARD = ["two words", "it's", '"quoted"', "", "$HOME", "$$", "${app_id}", "$(HF_HOME)", "`id`;*", "a\nb\\", "end$"]
AWKWARD += ["${local_rank}", "$$$"]


def manifest(*words):
    app = materialize_appdef(get_component("hpcddp.job").fn, ["--image", "registry.invalid/train:1", *words])
    request = create_scheduler("test").submit_dryrun(app, {"queue": "default"}).request
    return sanitize_for_serialization(request.resource)


def container(job, replica=0):
    return job["spec"]["tasks"][replica]["template"]["spec"]["containers"][0]


def environment(job, replica=0):
    return {entry["name"]: entry["value"] for entry in container(job, replica)["env"]}


@pytest.fixture
def torchrun_arguments(tmp_path):
    """Run a pod's command as the kubelet would, and return torchrun's arguments after its own expansion."""
    programs = {
        "torchrun": "printf '%s\\0' \"$@\"",
        # The least careful way in which a wrapper could start its command.
        "neuron_parallel_compile": "printf 'precompile\\0'; sh -c \"$*\"",
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(job, replica=0):
        env = environment(job, replica) | {"VC_WORKER_0_HOSTS": "first-pod", "TMPDIR": str(tmp_path)}
        command = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", word)
            for word in container(job, replica)["command"]
        ]
        env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        words = subprocess.check_output(command, env=env, text=True).split("\0")[:-1]
        return [Template(word).safe_substitute(local_rank=0) for word in words]

    return run


def test_registering_the_component_keeps_the_built_in_ones():
    assert get_component("dist.ddp").fn.__module__ == "torchx.components.dist"


@pytest.mark.parametrize(("instance_type", "efas"), [("trn1.32xlarge", "8"), ("trn1n.32xlarge", "16")])
def test_manifest(instance_type, efas):
    job = manifest("--instance_type", instance_type, "--nnodes", "2", "--cacheset", "bert", "--name", "phase-1")

    assert job["metadata"]["name"].startswith("phase-1-")
    assert job["spec"]["maxRetry"] == 3
    assert len(job["spec"]["tasks"]) == 2
    for replica, task in enumerate(job["spec"]["tasks"]):
        pod = task["template"]["spec"]
        assert {"event": "PodFailed", "action": "RestartJob"} in task["policies"]
        assert pod["nodeSelector"] == {"node.kubernetes.io/instance-type": instance_type}
        assert {"name": "mount-0", "persistentVolumeClaim": {"claimName": "fsx-claim"}} in pod["volumes"]
        worker = container(job, replica)
        assert worker["resources"]["limits"] == {"aws.amazon.com/neuron": "16", "vpc.amazonaws.com/efa": efas}
        assert {"name": "mount-0", "mountPath": "/data", "readOnly": False} in worker["volumeMounts"]
        expected = {
            "FI_PROVIDER": "efa",
            "FI_EFA_USE_DEVICE_RDMA": "1",
            "FI_EFA_FORK_SAFE": "1",
            "CCOM_SOCKET_IFNAME": "eth0",
            "NEURON_RT_RESET_CORES": "1",
            "XLA_TRANSFER_SEED_ASYNC": "1",
            "NEURON_COMPILE_CACHE_URL": f"/data/neuron_cache/bert_{replica}",
            "HF_HOME": f"/data/huggingface_cache/bert_{replica}",
        }
        assert expected.items() <= environment(job, replica).items()


def test_a_trn2_without_efa_gets_the_native_stack_and_no_efa_settings():
    job = manifest("--instance_type", "trn2.3xlarge", "--claim", "shared", "--mount", "/fsx/")

    assert container(job)["resources"]["limits"] == {"aws.amazon.com/neuron": "1"}
    assert environment(job)["TORCH_NEURONX_NEFF_CACHE_DIR"] == "/fsx/neuron_cache/default_0"
    assert "FI_PROVIDER" not in environment(job)
    assert "--nproc-per-node 4 " in container(job)["command"][-1]
    assert "--backend neuron" in container(job)["command"][-1]


def test_replicas_meet_at_the_first_and_a_retry_resumes(torchrun_arguments):
    job = manifest("--nnodes", "2", "--bf16", "True", "--", "--steps", "9")
    name = job["metadata"]["name"]

    for replica, host in enumerate(["localhost", "first-pod"]):
        assert " ".join(torchrun_arguments(job, replica)) == (
            f"--nnodes 2 --nproc-per-node 32 --rdzv-id {name} --rdzv-backend c10d --rdzv-endpoint {host}:29500 "
            f"-m hpcddp train --backend xla --precision bf16 --out /data/runs/{name} --resume --steps 9"
        )
    assert "XLA_DOWNCAST_BF16" not in environment(job)


def test_a_folder_that_the_user_names_is_not_resumed_unasked(torchrun_arguments):
    words = torchrun_arguments(manifest("--", "--out", "/data/mine"))
    assert words[words.index("-m") :] == ["-m", "hpcddp", "train", "--backend", "xla", "--out", "/data/mine"]


def test_run_gets_a_folder_for_each_attempt(torchrun_arguments):
    line = " ".join(torchrun_arguments(manifest("--", "run", "train.py", "--out", "its-own")))
    assert re.search(
        r"-m hpcddp run --backend xla --out /data/runs/hpcddp-\w+/\d{8}-\d{6} train.py --out its-own$", line
    )


def test_etcd(torchrun_arguments):
    words = torchrun_arguments(manifest("--nnodes", "2", "--rendezvous", "etcd://etcd-server:2379"))
    assert "--rdzv-backend etcd --rdzv-endpoint etcd-server:2379" in " ".join(words)


@pytest.mark.parametrize("precompile", [False, True])
def test_a_script_and_its_arguments_arrive_intact(torchrun_arguments, precompile):
    job = manifest("--script", "my train.py", "--bf16", "True", "--precompile", str(precompile), "--", *AWKWARD)
    words = torchrun_arguments(job)

    assert words[words.index("my train.py") + 1 :] == AWKWARD
    assert (words[0] == "precompile") == precompile
    assert environment(job)["XLA_DOWNCAST_BF16"] == "1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--instance_type p4d.24xlarge", "not a known instance type; use one of trn1.2xlarge"),
        ("--cacheset ../other", "only letters, digits, dash and underscore"),
        ("--nnodes 0", "use 1 or more"),
        ("--nnodes 2 --nproc_per_node 8", "all 32 cores"),
        ("--nnodes 2 --instance_type trn1.2xlarge", "no EFA"),
        ("--name My_Job", "lower-case"),
        ("--mount data", "absolute path"),
        ("--rendezvous etcd", "etcd://HOST:PORT"),
        ("--precompile True --instance_type trn2.48xlarge", "XLA stack"),
        ("--precompile True --claim=", "name a claim"),
        ("--precompile True -- doctor", "zeros"),
        ("--bf16 True --script a.py --instance_type trn2.48xlarge", "torch.autocast"),
        ("-- train.py", "use `run train.py`"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(UsageError, match=message):
        manifest(*words.split())


def run_locally(folder, *words):
    """`torchx run` on the local scheduler, in a network namespace that has only loopback."""
    unshare = ["unshare", "--net", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
    isolate = [*unshare, "sh", "-ec", 'ip link set lo up; hostname localhost; exec "$@"', "-"]
    torchx = ["torchx", "run", "--scheduler", "local_cwd", "--scheduler_args", f"log_dir={folder}/logs", "hpcddp.job"]
    options = ["--image", "unused", "--instance_type", "cpu", "--claim", ""]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"}
    done = subprocess.run([*isolate, *torchx, *options, *words], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_script_on_two_local_replicas(tmp_path):
    (tmp_path / "show.py").write_text(
        "import json, os, sys\n"
        "with open(f'rank{os.environ[\"RANK\"]}.json', 'w') as file:\n"
        "    json.dump([os.environ['WORLD_SIZE'], *sys.argv[1:]], file)\n"
    )
    run_locally(tmp_path, "--nnodes", "2", "--script", "show.py", "--", *AWKWARD)

    for rank in range(2):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == ["2", *AWKWARD]


def test_training_on_the_local_scheduler(tmp_path):
    out = tmp_path / "a run"
    run_locally(tmp_path, "--nproc_per_node", "2", "--", "--backend", "cpu", "--steps", "5", "--out", str(out))

    result = json.loads((out / "result.json").read_text())
    assert (result["status"], result["steps"], result["world_size"], result["backend"]) == ("ok", 5, 2, "cpu")
    assert result["checks"]["replicas"]["status"] == "passed"
