"""A pretend GPU, for any machine.

All tensors stay in the CPU's memory, but some memory is counted as the GPU's, and each call into
torch must keep CUDA's rules about that. No kernel, graph or collective of a real GPU is tried.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _pytree

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
WHERE = {"device": GPU, "is_cuda": True, "is_cpu": False}  # what a tensor on the GPU answers
# These may be given tensors of both devices. Their result is on that of the first.
TRANSFERS = {"copy_", "__setitem__", "view_as", "reshape_as", "expand_as", "__set__"}
TRANSFERS |= {"_has_compatible_shallow_copy_type"}


class DeviceError(Exception):
    """A real GPU would refuse this call."""


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def memory_of(tensor: Tensor) -> torch.UntypedStorage:
    """Views share it, and so they share a device."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


class PretendGPU(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.on_gpu: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.overwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.graph_outputs: list[Tensor] = []
        self.awaits_backward = False

    def device_of(self, tensor: Tensor) -> torch.device:
        return GPU if memory_of(tensor) in self.on_gpu else CPU

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.read_attribute(func, args[0])
        if func in (torch.device, torch._C._nn._parse_to):  # they only read a device's name
            return func(*args, **kwargs)
        if name in ("backward", "grad"):
            self.awaits_backward = False

        inputs = tensors_in((args, kwargs))
        if any(memory_of(tensor) in self.overwritten for tensor in inputs):
            raise DeviceError(f"{name} reads an output that a later CUDA graph has overwritten")
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, args, kwargs)
        wanted = kwargs.get("device")
        if wanted is None and func in _device._device_constructors():
            wanted = _device.CURRENT_DEVICE  # set by `with device:`
        if wanted is not None:
            return self.placed(func(*args, **kwargs | {"device": CPU}), wanted, inputs)

        if GPU not in map(self.device_of, inputs):
            return func(*args, **kwargs)
        self.refuse_mixing(name, inputs)
        result = func(*args, **kwargs)
        if name not in TRANSFERS:
            self.on_gpu.update(map(memory_of, tensors_in(result)))
        return result

    def read_attribute(self, getter: Any, tensor: Tensor) -> Any:
        value = getter(tensor)
        if self.device_of(tensor) == CPU:
            return value
        if isinstance(value, Tensor):  # such as a gradient, which autograd made out of our sight
            self.on_gpu.add(memory_of(value))
        return WHERE.get(getattr(getter.__self__, "__name__", ""), value)

    def refuse_mixing(self, name: str, inputs: list[Tensor]) -> None:
        """Some of `inputs` are on the GPU. A single number may join them, as may their indices."""
        if name in ("numpy", "__array__"):
            raise DeviceError("NumPy cannot read a tensor that is on the GPU")
        if name in TRANSFERS or (name == "__getitem__" and self.device_of(inputs[0]) == GPU):
            return
        if any(tensor.ndim > 0 and self.device_of(tensor) == CPU for tensor in inputs):
            raise DeviceError(f"{name} is given one tensor on the GPU and another on the CPU")

    def move(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, *options = args
        if name in ("cpu", "cuda"):
            return self.placed(tensor, name, [tensor])
        wanted: Any = self.device_of(tensor)
        if "device" in kwargs:
            wanted, kwargs["device"] = kwargs["device"] or wanted, CPU
        elif options and isinstance(options[0], Tensor):
            wanted = self.device_of(options[0])
        elif options and isinstance(options[0], str | int | torch.device):
            wanted, options[0] = options[0], CPU
        return self.placed(getattr(tensor, name)(*options, **kwargs), wanted, [tensor])

    def placed(self, tensor: Any, device: Any, inputs: list[Tensor]) -> Any:
        """`tensor`, on that device. A change of device makes a copy, as it does on a real one."""
        wanted = CPU if str(device).startswith("cpu") else GPU
        if not isinstance(tensor, Tensor) or self.device_of(tensor) == wanted:
            return tensor
        if inputs or not tensor.requires_grad:  # but a new leaf must stay one
            tensor = tensor.clone()
        if wanted == GPU:
            self.on_gpu.add(memory_of(tensor))
        return tensor

    def compile(self, function: Callable[..., Any] | None = None, **options: Any) -> Any:
        """Stands in for `torch.compile`. With CUDA graphs, a call reuses the memory of the last
        ones' outputs, unless a backward pass through them is still to come."""
        if function is None:
            return lambda function: self.compile(function, **options)
        if options.get("mode") not in ("reduce-overhead", "max-autotune"):
            return function
        if isinstance(function, torch.nn.Module):
            function.compile(**options)
            return function

        def replay_graph(*args: Any, **kwargs: Any) -> Any:
            if not self.awaits_backward:
                self.overwritten.update(map(memory_of, self.graph_outputs))
                self.graph_outputs.clear()
            outputs = function(*args, **kwargs)
            given = {memory_of(tensor) for tensor in tensors_in((args, kwargs))}
            for output in tensors_in(outputs):
                if memory_of(output) not in given:
                    self.graph_outputs.append(output)
                    self.awaits_backward = self.awaits_backward or output.requires_grad
            return outputs

        return replay_graph


@contextmanager
def pretend_gpu() -> Iterator[None]:
    """Within it, `device="cuda"` works. Importing `torch._dynamo` would trip over the stand-ins."""
    import torch._dynamo

    gpu = PretendGPU()
    stand_ins: list[tuple[Any, str, Any]] = [
        (torch, "compile", gpu.compile),
        (torch.accelerator, "device_index", lambda _index: nullcontext()),
        (torch.cuda, "set_device", lambda _device: None),
        (torch.cuda, "synchronize", lambda _device=None: None),
    ]
    with ExitStack() as undo:
        for module, name, stand_in in stand_ins:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, stand_in)
        with gpu:
            yield
