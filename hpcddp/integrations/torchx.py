"""The TorchX component `hpcddp.job`, for Trainium nodes on EKS.

TorchX parses the annotations of every function in this file and fails on `X | None`, so "" and 0 mean "not given".
"""

import re
import shlex

from torchx import specs

from hpcddp.errors import UsageError
from hpcddp.instances import INSTANCES, Instance, check_cacheset, check_layout
from hpcddp.integrations.slurm import last_value, split_command

RETRIES = 3
C10D_PORT = 29500
# A pod's name is NAME, TorchX's suffix and the replica's, in 63 characters.
NAME = r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?"
NEURON_ENVIRONMENT = {"CCOM_SOCKET_IFNAME": "eth0", "NEURON_RT_RESET_CORES": "1", "XLA_TRANSFER_SEED_ASYNC": "1"}
COMPILER_CACHE = {"xla": "NEURON_COMPILE_CACHE_URL", "neuron": "TORCH_NEURONX_NEFF_CACHE_DIR"}


def job(
    *args: str,
    image: str,
    script: str = "",
    name: str = "hpcddp",
    instance_type: str = "trn1.32xlarge",
    nnodes: int = 1,
    nproc_per_node: int = 0,
    precompile: bool = False,
    bf16: bool = False,
    cacheset: str = "default",
    claim: str = "fsx-claim",
    mount: str = "/data",
    rendezvous: str = "c10d",
) -> specs.AppDef:
    """Run hpcddp, or a script, under torchrun on Trainium nodes.

    Args:
        args: after `--`, hpcddp's command (train, run or doctor) and options, or the script's arguments
        image: the container image, which has hpcddp and a Neuron stack
        script: a script to run in place of hpcddp, without parity checks
        name: the job's name
        instance_type: a Trainium instance type, or cpu
        nnodes: number of nodes
        nproc_per_node: ranks per node; 0 is one per NeuronCore, or one on cpu
        precompile: only fill the compiler cache; run about 10 steps, then the real job with the same cacheset
        bf16: --precision bf16; for a script XLA_DOWNCAST_BF16=1, which also turns on stochastic rounding
        cacheset: names the compiler and Hugging Face caches; jobs that run at the same time need different ones
        claim: the shared persistent volume claim, or '' for none
        mount: where the claim is mounted
        rendezvous: c10d, or etcd://HOST:PORT
    """
    if instance_type != "cpu" and instance_type not in INSTANCES:
        raise UsageError(f"{instance_type!r} is not a known instance type; use one of {', '.join(INSTANCES)}, or cpu.")
    if nnodes < 1 or nproc_per_node < 0:
        raise UsageError(f"--nnodes {nnodes} and --nproc_per_node {nproc_per_node} must be counts; use 1 or more.")
    if not re.fullmatch(NAME, name):
        raise UsageError(
            f"--name {name!r} goes into the pods' names, so it may have up to 30 lower-case letters, digits and "
            "inner dashes, and starts with a letter; use a name such as bert-1."
        )
    if not re.fullmatch(r"(/[\w.-]+)+/?", mount):
        raise UsageError(
            f"--mount {mount!r} must be an absolute path of letters, digits and . _ -; use one like /data."
        )
    check_cacheset(cacheset)
    volume = mount.rstrip("/") if claim else ""
    command, options = ("script", list(args)) if script else split_command(args)
    scripted = command in ("script", "run")

    instance = INSTANCES.get(instance_type)
    backend = instance.backend if instance else "cpu"
    asked = None if scripted else last_value(options, "--backend")
    if asked and asked != "auto":
        backend = asked
    nproc_per_node = nproc_per_node or (instance.ranks if instance else 1)
    if instance and backend in COMPILER_CACHE:
        check_layout(instance, backend, [nproc_per_node] * nnodes)
    if precompile:
        _check_precompile(command, backend, volume)
    if bf16 and command != "train" and not (scripted and backend == "xla"):
        raise UsageError(
            f"--bf16 applies to train, and to a script on the XLA stack, but this is {command} on backend {backend}; "
            "leave it out, and use torch.autocast in a script."
        )

    env = instance.environment(backend) | NEURON_ENVIRONMENT if instance else {}
    if volume:
        # Locks are unreliable on shared storage, so no two replicas share a cache.
        cache = f"{cacheset}_{specs.macros.replica_id}"
        env["HF_HOME"] = f"{volume}/huggingface_cache/{cache}"
        if backend in COMPILER_CACHE:
            env[COMPILER_CACHE[backend]] = f"{volume}/neuron_cache/{cache}"
    if bf16 and scripted:
        env["XLA_DOWNCAST_BF16"] = "1"

    if script:
        program = _quote(script)
    else:
        program = f"-m hpcddp {command} --backend {_quote(backend)}"
        if bf16 and not scripted:
            program += " --precision bf16"
        if volume and (scripted or last_value(options, "--out") is None):
            # A retry continues train's folder. The others cannot resume, and would be refused a folder in use.
            program += f" --out {volume}/runs/{specs.macros.app_id}"
            program += " --resume" if command == "train" else '/"$(date +%Y%m%d-%H%M%S)"'
    torchrun = f"torchrun --nnodes {nnodes} --nproc-per-node {nproc_per_node} {_rendezvous(rendezvous, nnodes)}"
    line = " ".join(["exec", torchrun, program, *map(_quote, options)])
    if precompile:
        # How neuron_parallel_compile splits its command is not documented, so it is given only plain words.
        line = (
            f'launch() {{ {line}; }}; file=$(mktemp) && {{ declare -f launch; echo launch; }} >"$file" && '
            'exec neuron_parallel_compile bash "$file"'
        )

    role = specs.Role(
        name="worker",
        image=image,
        entrypoint="bash",
        args=["-c", line],
        env=env,
        num_replicas=nnodes,
        resource=_resource(instance) if instance else specs.Resource(cpu=nproc_per_node, gpu=0, memMB=0),
        port_map={"c10d": C10D_PORT} if rendezvous == "c10d" and nnodes > 1 else {},
        mounts=[specs.VolumeMount(src=claim, dst_path=volume)] if volume else [],
        max_retries=RETRIES,
        retry_policy=specs.RetryPolicy.APPLICATION,
    )
    return specs.AppDef(name=name, roles=[role])


def _check_precompile(command: str, backend: str, volume: str) -> None:
    if backend != "xla":
        raise UsageError(
            f"--precompile runs neuron_parallel_compile, which belongs to the XLA stack, but the backend is {backend}; "
            "leave it out."
        )
    if command == "doctor":
        raise UsageError("--precompile makes every graph return zeros, which doctor would report; leave it out.")
    if not volume:
        raise UsageError("--precompile with --claim '' would fill a cache that ends with the pod; name a claim.")


def _resource(instance: Instance) -> specs.Resource:
    # All of its devices give the pod the whole node, so CPU and memory need no limit.
    devices = {"aws.amazon.com/neuron": instance.chips}
    if instance.efas:
        devices["vpc.amazonaws.com/efa"] = instance.efas
    capabilities = {"node.kubernetes.io/instance-type": instance.name}
    return specs.Resource(cpu=0, gpu=0, memMB=0, capabilities=capabilities, devices=devices)


def _rendezvous(rendezvous: str, nnodes: int) -> str:
    if etcd := re.fullmatch(r"etcd://([\w.-]+:\d+)", rendezvous):
        backend, endpoint = "etcd", etcd[1]
    elif rendezvous != "c10d":
        raise UsageError(
            f"--rendezvous {rendezvous!r} is neither c10d nor etcd://HOST:PORT; use c10d, which needs no server."
        )
    elif nnodes == 1:
        backend, endpoint = "c10d", "127.0.0.1:0 --local-addr 127.0.0.1"
    else:
        # The macro becomes the name of the variable that holds replica 0's host, and TorchX turns $$ into $.
        backend, endpoint = "c10d", f'"$${{{specs.macros.rank0_env}:-localhost}}:{C10D_PORT}"'
    return f"--rdzv-id {specs.macros.app_id} --rdzv-backend {backend} --rdzv-endpoint {endpoint}"


def _quote(word: str) -> str:
    """A word for the ranks, safe from the four programs that read it on the way."""
    # torchrun expands ${local_rank}, and turns $$ into $.
    for_bash = shlex.quote(word.replace("$", "$$"))
    # TorchX expands ${app_id} and Kubernetes $(NAME), and both shorten $$. Neither touches a $ before a quote.
    return for_bash.replace("$", "$''")
