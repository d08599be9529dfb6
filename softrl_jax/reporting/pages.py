"""Renders a page: one file with no script, in which all text is escaped, and which has a limit on its size."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MOST_BYTES = 4_800_000
_SHORTEST_TEXT = 120


@dataclass(frozen=True)
class Limits:
    """Templates pass every text through `clip` and every list through `few`, with the size that they would like."""

    share: float = 1.0

    def clip(self, value: Any, characters: int = 200) -> str:
        """The start and the end, since a reply's answer comes last."""
        text = str(value)
        most = min(max(int(characters * self.share), _SHORTEST_TEXT), characters)
        if len(text) <= most:
            return text
        gap = f"\n[… {len(text) - most:,} characters left out …]\n" if characters > 1000 else "…"
        return text[: most - most // 3] + gap + text[-(most // 3) :]

    def few(self, items: Iterable[Any], count: int) -> list[Any]:
        """Lists shrink later than texts do, and more slowly."""
        return list(items)[: math.ceil(count * min(2 * math.sqrt(self.share), 1))]


def render(template: str, content: Mapping[str, Any]) -> str:
    """With as much of each text and list as lets the page fit in MOST_BYTES."""
    limits = Limits()
    while (page := _if_it_fits(template, content, limits)) is None:
        limits = Limits(limits.share / 4)
    return page


def shown(value: Any) -> str:
    """A figure, for people."""
    if isinstance(value, list):
        return (" to " if len(value) == 2 else ", ").join(map(shown, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if 100 <= abs(value) < 1e12:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}"
    return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 100 else f"{value:.1e}"


def _if_it_fits(template: str, content: Mapping[str, Any], limits: Limits) -> str | None:
    page = bytearray()
    limited = {**content, "clip": limits.clip, "few": limits.few, "is_shortened": limits.share < 1}
    for part in _environment().get_template(template).generate(limited):
        page += part.encode(errors="replace")  # JSON can hold half of a surrogate pair, and UTF-8 cannot.
        if len(page) > MOST_BYTES:
            return None
    return page.decode()


@functools.cache
def _environment() -> Any:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["shown"] = shown
    environment.filters["percent"] = lambda share: "–" if share is None else f"{share:.0%}"
    return environment
