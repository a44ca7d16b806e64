import torch

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._machine import spare_memory


def free_memory(device: torch.device) -> int:
    """Returns the bytes that new tensors can take on the device, with those that torch has cached."""
    if device.type != "cuda":
        return spare_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def usable_device(name: torch.device | str) -> torch.device:
    """`auto` is the GPU if there is one, and `cuda` is the current one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"The device {shown(name)} is unknown; choose cpu, cuda or cuda:N.") from None
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"The device is {name}, but torch sees {torch.cuda.device_count()} GPUs; choose cpu.")
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"This build of torch cannot use the device {name}; choose cpu.") from None
    return device
