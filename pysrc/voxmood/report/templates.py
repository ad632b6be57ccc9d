"""Rendering of the Jinja templates in this directory. HTML and SVG templates escape user-supplied text."""

import re
from functools import cache

import jinja2
from markupsafe import Markup, escape

from voxmood.errors import format_count


def truncate_text(text: str, max_length: int = 28) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _escape_markdown(text: str) -> str:
    """Escape what CommonMark or a table would interpret. An underscore inside a word, as in phq9_total, is literal."""
    return re.sub(r"[\\`*<>|~&$#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _mark_options(text: str) -> Markup:
    """Escape `text`, and put each command-line option in a <code>, which a browser does not break at its hyphens."""
    return Markup(re.sub(r"(?<!\S)--\w[\w-]*", r"<code>\g<0></code>", escape(text)))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("voxmood.report", "."),
        autoescape=jinja2.select_autoescape(["html", "svg"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"escape_markdown": _escape_markdown, "truncate_text": truncate_text}
    environment.filters |= {"count_of": format_count, "mark_options": _mark_options}
    return environment


def render_template(template: str, **context: object) -> str:
    return _get_environment().get_template(template).render(context)
