"""Serves the chat page, with a policy that allows only its own inline script and style."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse


async def get_chat_page() -> HTMLResponse:
    html, headers = _read_page()
    return HTMLResponse(html, headers=headers)


@cache
def _read_page() -> tuple[str, dict[str, str]]:
    html = files("forerun.server").joinpath("chat_page.html").read_text(encoding="utf-8")
    directives = [
        "default-src 'none'",
        f"script-src {_hash_element(html, 'script')}",
        f"style-src {_hash_element(html, 'style')}",
        "connect-src 'self'",
        "img-src data:",  # For the icon.
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # Assigning a string to innerHTML throws.
        "trusted-types 'none'",
    ]
    return html, {
        "Content-Security-Policy": "; ".join(directives),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }


def _hash_element(html: str, tag: str) -> str:
    (content,) = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", html, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
