"""Every private name of torch's that hpcddp relies on, and every difference between torch's versions.

Most have no public equivalent. tests/unit/test_compat.py shows that each still exists.
"""

import inspect
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd
Dropout = nn.modules.dropout._DropoutNd

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "_fpw_module.")
Hooks = dict[int, Callable[..., Any]]


# Tensors.


def is_dtensor(tensor: object) -> bool:
    """Without importing DTensor, which is slow."""
    if type(tensor) in (Tensor, nn.Parameter):
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_strided_shard(placement: object) -> bool:
    """Whether a DTensor's placement cuts what another mesh dimension has cut already."""
    return hasattr(placement, "split_factor")


def is_view(tensor: Tensor) -> bool:
    """Whether it shares another tensor's memory as a view."""
    return tensor._base is not None


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place, but not those through `.data`."""
    return tensor._version


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own matrix. It has a public name only from torch 2.10."""
    return torch._grouped_mm(rows, matrices, offs=ends)


def swap_tensors(one: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors`, also for a recurrent layer's weights, whose weak references stay valid."""
    if weakref.getweakrefs(one) and not is_dtensor(one):
        torch._C._swap_tensor_impl(one, other)
    else:
        torch.utils.swap_tensors(one, other)


def tensor_without_storage(
    kind: type, shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: torch.device | str
) -> Any:
    """An instance of a subclass that handles every operator itself."""
    return Tensor._make_wrapper_subclass(kind, shape, stride, offset, dtype=dtype, device=torch.device(device))


def set_data(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, past any property that overrides it."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, values)


def gradient_hooks(parameter: Tensor) -> tuple[Hooks | None, Hooks | None]:
    """The live tables of `register_hook` and of `register_post_accumulate_grad_hook`."""
    return parameter._backward_hooks, parameter._post_accumulate_grad_hooks


def attach_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Make autograd call the source's hooks for the target."""
    if source._backward_hooks:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def python_function_of(node: object) -> type | None:
    """The `torch.autograd.Function` behind a node of the graph, if there is one."""
    return getattr(node, "_forward_cls", None)


def in_backward() -> bool:
    """Whether autograd is running this code, as it does to recompute activations."""
    return torch._C._current_graph_task_id() != -1


def in_function_transform() -> bool:
    """Whether torch.func's vmap, grad or their like is running this code, whose tensors must not leave it."""
    return torch._C._are_functorch_transforms_active()


def dispatch_mode() -> type:
    """The base class of modes that see every operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def foreach_mul_(tensors: list[Tensor], factor: Tensor | float) -> None:
    """`mul_` on each, fused where the device can."""
    torch._foreach_mul_(tensors, factor)


def foreach_norm(tensors: list[Tensor], order: float, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """`vector_norm` of each, fused where the device can."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def scaled_mm(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, fast: bool) -> Tensor:
    """The bfloat16 product of two scaled 8-bit matrices, the first row-major and the second column-major."""
    return torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=torch.bfloat16, use_fast_accum=fast)


def inductor_is_deterministic() -> bool:
    """Whether Inductor picks its kernels without timing them, as deterministic algorithms make it from torch 2.10."""
    from torch._inductor import config

    return bool(getattr(config, "deterministic", False))


@contextmanager
def compiler_settings(splits: bool) -> Iterator[None]:
    """Around a call of a compiled block or loss, which may compile it. What an older torch lacks is left out.

    `splits` lets Inductor divide a long sum by the first sizes that it meets, which may be others on another rank.
    """
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    settings = [
        (dynamo, "recompile_limit", 64),  # all blocks share one function, and the checks call it in several ways
        (dynamo, "skip_fwd_side_effects_in_bwd_under_checkpoint", True),  # a recomputed block has its effects once
        (autograd, "force_non_lazy_backward_lowering", True),  # a failure in backward could not be made good
        (autograd, "backward_pass_autocast", "off"),  # as the engine runs it
        (inductor, "fallback_random", True),  # dropout draws what it would uncompiled
        (inductor, "deterministic", True),  # tensor ranks repeat each other's work, and must get the same bits
        (inductor, "split_reductions", splits and inductor.split_reductions),
        (logging.getLogger("torch._higher_order_ops.wrap"), "disabled", True),  # it warns of any selective checkpoint
    ]
    before = [(owner, name, getattr(owner, name), value) for owner, name, value in settings if hasattr(owner, name)]
    for owner, name, _, value in before:  # config.patch() would make a class at every call
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value, _ in before:
            setattr(owner, name, value)


def inductor_can_repeat() -> bool:
    """Whether Inductor can be told to pick its kernels without timing them, as from torch 2.10."""
    from torch._inductor import config

    return hasattr(config, "deterministic")


def one_graph() -> AbstractContextManager[Any]:
    """Inside it, compiling a function raises where it would otherwise begin a second graph."""
    from torch._dynamo import error_on_graph_break

    return error_on_graph_break(True)


def compiler_error() -> type[Exception]:
    """The base class of what torch.compile raises when it cannot compile."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def is_graph_break(error: Exception) -> bool:
    """Whether tracing has raised this, and not the compiler's backend."""
    from torch._dynamo.exc import ShortenTraceback

    return isinstance(error, compiler_error()) and not isinstance(error, ShortenTraceback)


def mark_any_length(tensor: Tensor, dim: int = 0) -> None:
    """Has torch.compile expect other lengths of this tensor from the start, so that they compile nothing new."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)


def varlen_attention() -> Callable[..., Tensor]:
    """Causal flash attention over records that lie end to end, as a function of the same arguments in every torch.

    They are query, key, value, the records' starts, the longest's length, the scale, and how many earlier tokens one
    sees, or -1. `varlen_attn` has a window and a scale from torch 2.11, and needs a flag for grouped heads in 2.13.
    """
    try:
        from torch.nn.attention.varlen import varlen_attn

        known: Any = inspect.signature(varlen_attn).parameters
    except ImportError:
        known = ()
    flags: Any = {"enable_gqa": True} if "enable_gqa" in known else {}

    def public(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, most: int, scale: float, earlier: int) -> Any:
        return varlen_attn(
            query, key, value, starts, starts, most, most, scale=scale, window_size=(earlier, 0), **flags
        )

    def inner(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, most: int, scale: float, earlier: int) -> Any:
        settings = {"scale": scale, "window_size_left": earlier, "window_size_right": 0}
        flash = torch.ops.aten._flash_attention_forward
        return flash(query, key, value, starts, starts, most, most, 0.0, True, False, **settings)[0]

    return public if "window_size" in known and "scale" in known else inner


def fake_tensor_mode() -> Any:
    """Tensors made under it have a shape, a type and a device, and no values. They mix with real ones."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def _arguments(operator: Any) -> list[Any]:
    """A higher-order operator, such as flex attention, has no schema."""
    return operator._schema.arguments if hasattr(operator, "_schema") else []


def named_argument(operator: Any, args: Any, kwargs: dict[str, Any], name: str) -> Any:
    """What a call of an operator gives for the argument of this name, or None."""
    return dict(zip((argument.name for argument in _arguments(operator)), args), **kwargs).get(name)


def fake_tensor(mode: Any, on_meta: Tensor) -> Tensor:
    """A fake CPU tensor of that mode, in the shape of one on the meta device."""
    from torch._subclasses import FakeTensor

    return FakeTensor(mode, on_meta, torch.device("cpu"))


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(_arguments(operator))
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# Modules.


def plain_name(name: str, keep: str = "") -> str:
    """A tensor's name without the wrappers of torch.compile, activation checkpointing and FSDP."""
    for wrapper in _WRAPPERS:
        name = name if wrapper == keep else name.replace(wrapper, "")
    return name


def is_initialised(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(module)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or this one."""
    original = module._modules.get("_orig_mod")
    return module if original is None else original


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that state_dict() leaves out."""
    return module._non_persistent_buffers_set


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """A module's forward pre-hooks and hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    """The live tables of a module's backward pre-hooks and hooks."""
    return module._backward_pre_hooks, module._backward_hooks


def refreshed_attributes(module: nn.Module) -> set[str | None]:
    """The attributes that pruning, weight_norm and spectral_norm compute anew before each call."""
    return {getattr(hook, field, None) for hook in forward_hooks(module) for field in ("name", "_tensor_name")}


def stop_kernel_swaps(module: nn.Module) -> None:
    """Keep a model of transformers' from looking for kernels for its device at each train() and eval()."""
    if vars(module).get("_use_kernels"):
        vars(module)["_use_kernels"] = False


# Optimizers.


def step_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    """The live tables of an optimizer's step pre-hooks and post-hooks."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that this optimizer, in whose place another steps, has not stepped."""
    vars(optimizer)["_opt_called"] = True


def zero_redundancy_optimizer() -> Any:
    """torch's ZeRO, without its demand for weights of one type, which only its optional buckets need."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class OfAnyTypes(ZeroRedundancyOptimizer):
        def _verify_same_dense_param_type(self) -> None:
            pass

    return OfAnyTypes


# torch.distributed.

# The classes that a checkpoint's metadata is made of, by module.
CHECKPOINT_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata "
        "TensorProperties _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
}


def default_store() -> Any:
    """The store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def import_compiler() -> None:
    """Import now what the first optimizer would."""
    import torch._dynamo  # noqa: F401


def collectives_run(group: Any) -> int:
    """How many collectives a gloo group has been given."""
    return int(group._get_sequence_number_for_group())


def functional_collectives() -> ModuleType | None:
    """The module of the collectives that return their result, if anyone has imported it."""
    return sys.modules.get("torch.distributed._functional_collectives")


def without_buffer_sync() -> dict[str, Any]:
    """The argument that keeps DistributedDataParallel from broadcasting buffers, which was renamed."""
    renamed = "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def reduce_unused_parameters(unit: Any) -> bool:
    """Let ranks use different parameters of an FSDP unit. Returns whether this torch can: 2.13 is the first."""
    if not hasattr(unit, "set_reduce_scatter_unused_params"):
        return False
    unit.set_reduce_scatter_unused_params(True, recurse=False)
    return True


def gather_as(unit: Any, shards: list[Tensor], dtype: torch.dtype | None) -> None:
    """Has an FSDP unit gather these of its weights in another type from its next call on, or with None in their own.

    FSDP's policy has one type for a whole unit, and takes gradients of only one. So these are widened on their way.
    """
    unit.reshard()
    chosen, fields = set(map(id, shards)), ("all_gather_outputs", "_unsharded_param")
    for each in unit._get_fsdp_state()._fsdp_param_group.fsdp_params:
        if id(each.sharded_param) in chosen:
            held = vars(each)
            by_type = held.setdefault("hpcddp_gathered", {})  # an earlier call's graph needs its own tensors back
            by_type[each.param_dtype] = {field: held.pop(field) for field in fields if field in held}
            held.update(by_type.get(dtype, {"all_gather_outputs": []}), param_dtype=dtype)
            each._get_grad_inner_tensor = partial(Tensor.to, dtype=each.sharded_param.dtype)


def keep_missing_gradients(tensor: Tensor) -> None:
    """FSDP passes a unit's inputs through a function that would turn an unused one's gradient of None into zeros."""
    function = python_function_of(tensor.grad_fn)
    if function is not None and function.__name__ == "RegisterPostBackwardFunction":
        tensor.grad_fn.set_materialize_grads(False)  # type: ignore[union-attr]


def implicit_replication() -> Any:
    """A context in which plain tensors may meet DTensors."""
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def shard_of(tensor: Any) -> Tensor:
    """A DTensor's own local tensor, without an operator; or a plain tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def checkpoint_location(file: str, offset: int, length: int) -> Any:
    """How torch.distributed.checkpoint's metadata says where a tensor's bytes are."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def all_gather_single(output: Tensor, own: Tensor, group: Any = None) -> None:
    """Called all_gather_into_tensor before torch 2.13."""
    dist: Any = torch.distributed.distributed_c10d
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, own, group=group)


def reduce_scatter_single(output: Tensor, whole: Tensor, group: Any = None) -> None:
    """Called reduce_scatter_tensor before torch 2.13."""
    dist: Any = torch.distributed.distributed_c10d
    (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(output, whole, group=group)


def communication_hooks(wrapper: nn.parallel.DistributedDataParallel) -> list[tuple[Callable[..., Any], Any]]:
    """Each hook that `register_comm_hook` was given, with its state."""
    return list(wrapper._comm_hooks)


def is_flattened_by_fsdp(parameter: Tensor) -> bool:
    """Whether the first FSDP keeps it in a flat parameter, or it is one."""
    return getattr(parameter, "_fsdp_flattened", False)


def start_fsdp(root: Any) -> None:
    """Make this unit FSDP's root, which would otherwise be whichever is called first."""
    root._get_fsdp_state()._lazy_init()
