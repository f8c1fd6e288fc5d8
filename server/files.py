"""Reading the text files that operators write."""

from pathlib import Path

from expertd.engine.protocol.errors import UserError


def read_text(path: Path, what: str) -> str:
    """As editors save it: with or without a BOM, and with any line ends."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {what} {path} ({error.strerror}): check the path") from None
    except UnicodeError:
        raise UserError(f"{what} {path} is not UTF-8 text: save it as UTF-8") from None
