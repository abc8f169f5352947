"""The Jinja environment. It escapes every value, so that text from traffic cannot inject markup."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from cisa import __version__
from cisa.incidents.tracker import MAX_ANSWERED_TARGETS
from cisa.web import formatting


@cache
def read_asset(name: str) -> Markup:
    return Markup((files("cisa.web") / "static" / name).read_text(encoding="utf-8"))


def _compute_script_hash(name: str) -> str:
    """Return the Content-Security-Policy source that allows the asset `name` as an inline script."""
    digest = hashlib.sha256(read_asset(name).encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"


templates = Environment(
    loader=PackageLoader("cisa.web"), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
)
templates.filters.update(formatting.FILTERS)
templates.tests.update(formatting.TESTS)
templates.globals.update(
    read_asset=read_asset,
    compute_script_hash=_compute_script_hash,
    version=__version__,
    zip=zip,
    max_answered=MAX_ANSWERED_TARGETS,
)


def render_template(template_name: str, **context: Any) -> Markup:
    """Render a template. Pass `standalone=True` if it extends `base.html` and is opened without a daemon."""
    return Markup(templates.get_template(template_name).render(context))
