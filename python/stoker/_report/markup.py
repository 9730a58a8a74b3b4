"""HTML in which every `str` is text. Only `tag` makes markup, so nothing of the user's can become any."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Markup:
    source: str


Content = Markup | str | None | Iterable["Content"]


def _rendered(content: Content) -> str:
    if isinstance(content, Markup):
        return content.source
    if isinstance(content, str):
        return html.escape(content)
    return "".join(map(_rendered, content or ()))


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An attribute's name has `_` for `-`, and may end in one, as in `class_`. `None` leaves it out."""
    given = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items() if value is not None}
    opening = name + "".join(f' {key}="{html.escape(value)}"' for key, value in given.items())
    return Markup(f"<{opening}>" if name == "meta" else f"<{opening}>{_rendered(children)}</{name}>")
