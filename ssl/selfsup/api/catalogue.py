"""What can be named in a command or a config."""

from __future__ import annotations

import inspect

from selfsup.models.build import FAMILIES
from selfsup.registry import BACKBONES, EVALUATORS
from selfsup.storage.recipes import KINDS, recipes


def _first_sentence(text: str) -> str:
    return " ".join(text.split("\n\n")[0].split()).split(". ")[0].rstrip(".")


def catalogue() -> dict[str, dict[str, str]]:
    """Names with a line about each, by section."""
    sections: dict[str, dict[str, str]] = {f"{kind} recipes": {} for kind in KINDS}
    for name, path in recipes().items():
        heading = path.read_text(encoding="utf-8").partition("\n_base_")[0].replace("#", "")
        sections[f"{path.parent.name} recipes"][name] = _first_sentence(heading)
    sections["backbones"] = {name: "" for name in BACKBONES.names() if name not in FAMILIES}
    sections["backbones"] |= {f"{family}:NAME": "" for family in FAMILIES}
    sections["evaluators"] = {
        name: _first_sentence(inspect.getdoc(EVALUATORS.lookup(name)) or "")
        for name in EVALUATORS.names()
    }
    return sections
