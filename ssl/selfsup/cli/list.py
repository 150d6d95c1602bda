"""The recipes, backbones and evaluators."""

import shutil
import textwrap

EXAMPLE = "selfsup list"
OPTIONS = ()


def run() -> None:
    from selfsup.api.catalogue import catalogue

    width = max(60, shutil.get_terminal_size((120, 24)).columns)
    for title, entries in catalogue().items():
        print(f"{title}:")
        if any(entries.values()):
            for name, about in entries.items():
                print(f"  {name:<24}{textwrap.shorten(about, width - 27, placeholder=' ...')}")
        else:
            print(textwrap.indent(textwrap.fill("  ".join(entries), width - 3), "  "))
        print()
