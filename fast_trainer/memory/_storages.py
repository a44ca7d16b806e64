"""The storages behind a real step's values, and the ledger's decisions carried out on them."""

import ctypes
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import UntypedStorage

from fast_trainer.core._errors import TrainingError
from fast_trainer.memory._calls import Recipe
from fast_trainer.memory._residency import Residency
from fast_trainer.memory._swapping import SwapSpace, new_storage
from fast_trainer.memory._values import Node, Value


def _read_use_count(address: int) -> int:
    """Reads a storage's reference count, which older CPU builds of torch do not expose.

    It follows the vtable pointer.
    """
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


_use_count = getattr(torch._C, "_storage_Use_Count", _read_use_count)


def _count_when_unshared() -> int:
    storage = new_storage(1, torch.device("cpu"))
    return _use_count(storage._cdata)


_UNSHARED = _count_when_unshared()


def _check_sizes(node: Node, values: list[Value], storages: Iterable[UntypedStorage]) -> None:
    """Raises if a storage is smaller than its value. torch would enlarge it and go on with whatever is there."""
    if any(storage.nbytes() < value.size for value, storage in zip(values, storages, strict=True)):
        raise TrainingError(
            f"The operator {node.operator.name} cannot be recomputed, because a storage was shrunk or a setting of "
            "torch was changed within the step; avoid that, or pass max_depth=0 to swap only."
        )


class Storages:
    """This holds the real storages of a step's values, and implements `Effects` on them.

    Eviction drops only our reference and never empties a storage, so the user's tensors stay valid.
    """

    def __init__(self, swap: SwapSpace, residency: Residency) -> None:
        self._swap, self._residency = swap, residency
        self.held: dict[int, UntypedStorage] = {}
        self.numbers: dict[int, int] = {}
        """The value in each storage that the program may hold, by the storage's address."""
        self.recipes: dict[int, tuple[Recipe, list[torch.device]]] = {}
        """This maps an operator's index to its recipe and to the device of each value that it overwrites."""
        self._live: dict[int, int] = {}

    def hand_out(self, number: int, storage: UntypedStorage, is_outside: bool) -> None:
        self.held[number], self.numbers[storage._cdata] = storage, number
        if not is_outside:
            self._live[storage._cdata] = number

    def abandoned(self) -> Iterator[int]:
        """Yields the values that the program has dropped since the last call."""
        for address in [address for address in self._live if _use_count(address) <= _UNSHARED]:
            del self.numbers[address]
            yield self._live.pop(address)

    def release_outside(self, may_go: Callable[[int], bool]) -> None:
        """Drops each outside value that the program no longer holds, if `may_go` agrees."""
        for address, number in list(self.numbers.items()):
            if address not in self._live and _use_count(address) <= _UNSHARED and may_go(number):
                del self.numbers[address], self.held[number]

    def close(self) -> None:
        self._swap.close()
        for table in (self.held, self.numbers, self.recipes, self._live):
            table.clear()

    def allocating(self, used: int, more: int) -> None:
        self._residency.allocating(used, more)

    def free(self, value: Value) -> None:
        del self.held[value.number]

    def replay(self, node: Node, consumed: list[Value], wanted: list[Value]) -> None:
        recipe, devices = self.recipes[node.index]
        given = {read.number: self.held[read.number] for read in node.reads}
        _check_sizes(node, node.reads, given.values())
        for value, device in zip(node.overwritten, devices, strict=True):
            if value in consumed:
                del self.held[value.number]
            else:
                is_read = value.number in given
                given[value.number] = given[value.number].clone() if is_read else new_storage(value.size, device)
        made = [*(given[value.number] for value in node.overwritten), *recipe.replay(given)]
        _check_sizes(node, node.results, made)
        for value, storage in zip(node.results, made, strict=True):
            if value in wanted:
                self.held[value.number] = storage

    def start_storing(self, value: Value) -> None:
        self._swap.start_storing(value.number, self.held[value.number])

    def start_fetching(self, value: Value) -> None:
        self.held[value.number] = self._swap.start_fetching(value.number)

    def is_moving(self, value: Value) -> bool:
        return self._swap.is_moving(value.number)

    def wait(self, value: Value) -> None:
        self._swap.wait(value.number)
