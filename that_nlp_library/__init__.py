__version__ = "0.2.0"

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.read.inputs import Mix
    from .text_main import TextDataController
    from .text_main_streaming import TextDataControllerStreaming

__all__ = ["Mix", "TextDataController", "TextDataControllerStreaming"]
_HOMES = {"TextDataController": ".text_main", "TextDataControllerStreaming": ".text_main_streaming"}
_HOMES["Mix"] = ".core.read.inputs"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `that-nlp --help` does not wait for `datasets`.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
