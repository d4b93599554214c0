"""Rewrite the table of hooks in support.md from the installed backends. It needs both of them."""

from pathlib import Path

import xbackend
from xbackend._backend import runtime_of
from xbackend._plugins.manager import GROUPS

PAGE = Path(__file__).with_name("support.md")
MARKER = "<!-- Written by support_table.py from here on. -->\n"


def table():
    backends = [xbackend.get(name) for name in ("torch", "paddle")]
    lines = ["| group | hook | required | torch | Paddle |", "|---|---|---|---|---|"]
    for group, specs in GROUPS.items():
        for name, spec in vars(specs).items():
            if name.startswith("xb_"):
                flags = [hasattr(spec, "xbackend_required")]
                flags += [runtime_of(xb).implements(name) for xb in backends]
                cells = " | ".join("yes" if flag else "no" for flag in flags)
                lines.append(f"| {group} | `{name}` | {cells} |")
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(page())
