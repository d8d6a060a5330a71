"""Log lines, and foreign text made safe for a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

_FILE_BYTES = 64 << 20

_logger = logging.getLogger("grail")


def printable(text: str) -> str:
    """Spell out every control character, for one line that is safe in a terminal or a log."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _Formatter(logging.Formatter):
    """Writes a record as text or JSON, with the node's role and window."""

    role = "grail"
    window: int | None = None
    as_json = False

    def format(self, record: logging.LogRecord) -> str:
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self.as_json:
            fields = {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "role": self.role,
                "window": self.window,
                "level": record.levelname,
                "message": record.getMessage(),
            }
            return json.dumps(fields | ({"traceback": trace} if trace else {}))
        where = self.role if self.window is None else f"{self.role} w{self.window}"
        line = f"{self.formatTime(record)} {where} {record.levelname} {record.getMessage()}"
        return "\n  ".join(map(printable, [line, *(trace or "").splitlines()]))


class _LogFile(RotatingFileHandler):
    """A log file that says once that it cannot be written, and not with a traceback each line."""

    has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not self.has_failed:
            self.has_failed = True
            _logger.error("cannot log to %s: %s", self.baseFilename, sys.exception())


_formatter = _Formatter()


def configure_logging(role: str, level: int) -> None:
    """Log to stderr at `level`. Libraries keep theirs, since they log credentials at debug."""
    _formatter.role = role
    _logger.handlers = []
    _add(logging.StreamHandler())
    _logger.setLevel(level)
    _logger.propagate = False


def choose_log_outputs(as_json: bool, file: Path | None) -> None:
    """Choose text or JSON, and also log to `file` if one is given."""
    _formatter.as_json = as_json
    if file:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            _add(_LogFile(file, "a", _FILE_BYTES, backupCount=2, encoding="utf-8"))
        except OSError as error:
            _logger.error("cannot log to %s: %s", file, error.strerror)


def now_working_on(window: int) -> None:
    """Name this window in every log line from now on."""
    _formatter.window = window


def _add(handler: logging.Handler) -> None:
    handler.setFormatter(_formatter)
    _logger.addHandler(handler)
