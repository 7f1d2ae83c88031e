"""Fills the templates and writes the page. Everything that is filled in is escaped."""

import base64
import io
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from reelcache.features.common.errors import Error, UsageError
from reelcache.features.common.progress import clock
from reelcache.features.common.rows import Array

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["clock"] = clock
_TEMPLATES.filters["thousands"] = "{:,}".format
_TEMPLATES.filters["fixed"] = lambda number, digits=1: f"{number:.{digits}f}".replace("-", "−")
_TEMPLATES.filters["significant"] = lambda number: f"{number:#.3g}".rstrip(".").replace("-", "−")
_TEMPLATES.filters["signed"] = lambda number: f"{number:+.1f}".replace("-", "−")
_TEMPLATES.filters["css_percent"] = lambda number: f"{min(max(number, 0), 100):.2f}%"


def page_path(out: str | Path) -> Path:
    """Pages replace what is there, so a slip must not name a video or a file of questions."""
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The page's name must end in .html, and {out} does not.")
    return Path(out)


def write_page(out: Path, template: str, **values: Any) -> None:
    # A file name that is not UTF-8 is spelled out.
    page = _TEMPLATES.get_template(template).render(values).encode(errors="backslashreplace")
    # Renaming never follows a link that someone else's run folder has in the page's place.
    draft = out.with_name(f".{secrets.token_hex(8)}.html")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(page)
            draft.replace(out)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}. Name another --out.") from None


@contextmanager
def well_formed(origin: object) -> Iterator[None]:
    """A run's JSON and a store's arrays may come from anywhere, and hold anything."""
    try:
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise UsageError(
            f"Cannot draw {origin}, which does not hold what reelcache writes ({error!r})."
        ) from error


def embedded(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def embedded_jpeg(pixels_HWC: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels_HWC).save(file, "JPEG", quality=82)
    return embedded("image/jpeg", file.getvalue())
