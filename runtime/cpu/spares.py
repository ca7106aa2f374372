"""What a call needs for itself, such as scratch memory, where calls run side by side."""

from collections.abc import Callable
from typing import Generic, TypeVar

Thing = TypeVar("Thing")


class Spares(Generic[Thing]):
    """There come to be as many things as calls have ever overlapped. It needs no lock."""

    def __init__(self, make: Callable[[], Thing]) -> None:
        self.make, self.idle = make, [make()]
        self.give_back = self.idle.append

    def take(self) -> Thing:
        try:
            return self.idle.pop()
        except IndexError:
            return self.make()
