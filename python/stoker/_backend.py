"""A callable `backend`, which is given each graph as a `torch.fx.GraphModule`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any


class Backend:
    """Asks the user's function once for each graph. Plans are shared between callables, and its answers are not."""

    def __init__(self, function: Callable[..., Any], keywords: dict[str, object]) -> None:
        self.function, self.keywords = function, keywords
        self.answers: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()

    def __call__(self, module: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        if module not in self.answers:
            answer = self.function(copy.deepcopy(module), list(arguments), **self.keywords)
            if not callable(answer):
                raise TypeError(f"backend must return a callable, such as its graph's forward, not {answer!r}")
            self.answers[module] = answer
        return self.answers[module]

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend, (self.function, self.keywords)
