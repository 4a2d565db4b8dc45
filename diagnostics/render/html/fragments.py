"""The HTML fragments that the page's scripts insert. Equal fragments are stored once."""

from collections.abc import Callable, Hashable
from typing import Any

from diagnostics.render.html import figures
from diagnostics.render.html.templating import get_environment

_RENDERERS: dict[str, Callable[..., str]] = {
    "render_paragraph": figures.render_paragraph,
    "render_prose": figures.render_prose,
    "render_source": figures.render_source,
}


class FragmentTable:
    """Renders each fragment with its function in `_RENDERERS`, or its macro in macros.html."""

    def __init__(self) -> None:
        self.html: list[str] = []
        self._macros: Any = get_environment().get_template("macros.html").module
        self._indexes: dict[tuple[str, tuple[Hashable, ...]] | str, int] = {}

    def add_html(self, html: str) -> int:
        """Return the index of `html`, which the caller has rendered, and store it if it is new."""
        index = self._indexes.setdefault(html, len(self.html))
        if index == len(self.html):
            self.html.append(html)
        return index

    def add_fragment(self, renderer_name: str, *arguments: Hashable) -> int:
        """Return the index in `html` of the fragment for `arguments`. Render it if it is new."""
        index = self._indexes.setdefault((renderer_name, arguments), len(self.html))
        if index == len(self.html):
            self.html.append(self.render_fragment(renderer_name, *arguments))
        return index

    def render_fragment(self, renderer_name: str, *arguments: object) -> str:
        if render := _RENDERERS.get(renderer_name):
            return render(*arguments)
        return str(getattr(self._macros, renderer_name)(*arguments)).strip()
