"""The names of models on the Hugging Face hub: `hf://ORG/NAME[@REVISION][/PATH]`."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from trtsmith.errors import InputError

_SCHEME = re.compile(r"hf:[/\\]", re.IGNORECASE)  # A Path has dropped the second slash.
_NAME = re.compile(
    r"(?i:hf):/+(?:models/(?=[^/@]+/))?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
_MEANT = re.compile(r"(?:https?:/+huggingface\.co/)?([\w-]+/[\w.-]+)/?")


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""  # A file or a folder within the repository.

    @classmethod
    def parse(cls, given: Any) -> "HubName":
        text = os.fspath(given).replace("\\", "/").strip()
        if not (found := _NAME.fullmatch(text)) or ".." in text.split("/"):
            raise InputError(
                f"'{given}' is not a model's name. Write hf://ORG/NAME, as the model's page has "
                "it, and then @REVISION or /PATH if you need them."
            )
        revision = found["revision"] and unquote(found["revision"])
        return cls(found["repository"], revision, (found["path"] or "").strip("/"))

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")


def is_hub_name(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and bool(_SCHEME.match(os.fspath(given)))


def meant_hub_name(text: str) -> HubName | None:
    """Return the name that a path which leads nowhere may have been meant as."""
    found = _MEANT.fullmatch(text)
    return HubName(found[1]) if found and not os.path.exists(found[1].partition("/")[0]) else None
