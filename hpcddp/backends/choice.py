"""Which backend a job gets, and what each can run."""

import os
from dataclasses import dataclass

from hpcddp.backends.hardware import Hardware, neuron_stack, package_version
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError, counted

_INDEX = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
INSTALL = {
    "xla": f'pip install "torch-neuronx==2.9.0.2.13.*" "neuronx-cc==2.24.*" "libneuronxla==2.2.16408.*" {_INDEX}',
    "neuron": "pip install torch==2.14.0 --index-url https://download.pytorch.org/whl/cpu && "
    f'pip install "torch-neuronx==2.14.*" "neuronx-cc==2.*" "nki>=0.6" {_INDEX}',
}
BACKENDS = ("auto", "cpu", "cuda", "neuron", "xla")


@dataclass(frozen=True)
class BackendChoice:
    name: str
    reason: str
    hardware: Hardware
    on_neuron: bool = False  # xla can also run on its own CPU device


def choose(wanted: str, hardware: Hardware) -> BackendChoice:
    """The backend that was asked for, or under `auto` the one that the hardware calls for."""
    if wanted not in BACKENDS:
        raise UsageError(f"backend {wanted!r} is unknown; use one of {', '.join(BACKENDS)}.")
    if wanted == "xla" and os.environ.get("PJRT_DEVICE") == "CPU":
        if package_version("torch-xla") is None:
            raise UsageError("--backend xla needs torch-xla, which is not installed; pip install torch-xla==2.9.0.")
        return BackendChoice("xla", "as asked, on XLA's CPU device because PJRT_DEVICE=CPU", hardware)
    trainium = hardware.neuron_chips or hardware.product.startswith("trn")
    if wanted in ("neuron", "xla") or (wanted == "auto" and trainium):
        return _choose_neuron(wanted, hardware)
    if wanted == "cuda" or (wanted == "auto" and hardware.gpus):
        if not hardware.gpus:
            raise UsageError(
                "--backend cuda needs an NVIDIA GPU, and none is visible here (/dev/nvidia0, CUDA_VISIBLE_DEVICES). "
                "Ask Slurm for GPUs (--gpus-per-node), or use --backend cpu."
            )
        return BackendChoice(
            "cuda", "as asked" if wanted == "cuda" else f"found {counted(hardware.gpus, 'GPU')}", hardware
        )
    return BackendChoice("cpu", "as asked" if wanted == "cpu" else "found no Neuron device or GPU", hardware)


def _choose_neuron(wanted: str, hardware: Hardware) -> BackendChoice:
    stack, packages = neuron_stack()
    trn1 = hardware.product.startswith("trn1")
    name = wanted if wanted != "auto" else "xla" if trn1 else stack or "neuron"
    if wanted == "auto" and hardware.product.startswith("inf"):  # which the native stack does not support either
        name = "xla"
    install = f"In an environment of its own, run:\n  {INSTALL[name]}"
    if not hardware.neuron_chips:
        raise UsageError(
            f"the {name} backend needs Neuron devices, and there is no /dev/neuron0 here. Run on a Trainium node "
            "with the aws-neuronx-dkms driver loaded, or use --backend cpu."
            + ("" if stack == name else f" Also, {packages}. {install}")
        )
    if stack != name:
        other = f" Or use --backend {stack}{', which AWS does not support on trn1' * trn1}." if stack else ""
        raise UsageError(
            f"{hardware.product or 'this node'} has {counted(hardware.neuron_chips, 'Neuron device')} and needs the "
            f"{name} backend's packages, but {packages}.{other} {install}"
        )
    reason = f"found {counted(hardware.neuron_chips, 'Neuron device')}, and {packages}"
    if name == "neuron" and trn1:
        reason += "; AWS does not support the native stack on trn1"
    return BackendChoice(name, reason, hardware, on_neuron=True)


def check_supported(
    choice: BackendChoice, size: int, config: EngineConfig, *, audit: bool = False, precompile: bool = False
) -> None:
    """Refuse what this backend cannot run, naming the nearest thing that it can. docs/platforms.md has the table."""
    name, strategy, shard_size = choice.name, config.strategy, config.shard_size
    staged = strategy == "pipeline" or config.stage_count(size) > 1
    stages = "--strategy pipeline" if strategy == "pipeline" else "--stages"
    if precompile and not (name == "xla" and choice.on_neuron):
        raise UsageError(
            f"--precompile is for the xla backend on Trainium, and this job has {name} ({choice.reason}); drop it."
        )
    if config.keep_activations and name in ("xla", "neuron"):
        raise UsageError(
            f"the {name} backend cannot --keep-activations; use --activation-checkpointing, which keeps none."
        )
    if name == "xla":
        if staged:
            raise UsageError(f"the xla backend cannot run {stages}; use --strategy zero1, with --tensor-parallel.")
        if strategy == "fsdp" and config.tensor_parallel > 1:
            raise UsageError("the xla backend cannot add --tensor-parallel to fsdp; use --strategy zero1.")
        if config.compile:
            raise UsageError(
                "the xla backend compiles every step already and cannot use torch.compile; drop --compile."
            )
        for variable in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
            if os.environ.get(variable, "0").lower() not in ("", "0", "false"):
                raise UsageError(
                    f"{variable} makes every fp32 tensor bf16, weights and sample counts included, and rounds at "
                    "random on Trainium; unset it and use --precision bf16."
                )
        if strategy == "fsdp" and shard_size not in (None, size):
            raise UsageError(
                f"--shard-size {shard_size}: the xla backend shards over all {size} ranks; drop the option, or use "
                "--strategy zero1, which keeps replicas."
            )
        if strategy == "fsdp" and audit:
            raise UsageError("the xla backend cannot --audit fsdp; use --reference 1, or --strategy zero1.")
    if name == "neuron" and staged and size > 1 and not choice.hardware.efas:
        raise UsageError(
            f"{stages} sends between ranks, which on Neuron needs an EFA even inside one node, and this "
            "node has none; use --strategy fsdp."
        )
