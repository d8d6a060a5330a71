"""Downloads from the Hugging Face hub, of models and of data sets alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grail.protocol.errors import ConfigError

Kind = Literal["model", "dataset"]

DATASET_REMEDY = "check the name, or pass a file with --data; a gated data set needs HF_TOKEN"

_TIMEOUT_SECONDS = 30
_UNKNOWN: dict[Kind, str] = {
    "model": "unknown model {name!r}: it is not a folder, nor a model that the Hugging Face hub "
    "offers{status}. Check the name; a gated model needs HF_TOKEN",
    "dataset": "{name!r} is not a file, nor a data set that the Hugging Face hub offers{status}: "
    + DATASET_REMEDY,
}
_UNREACHABLE: dict[Kind, str] = {
    "model": "cannot download model {name!r} ({cause}): check the connection and the disk, or "
    "name a folder that holds the model",
    "dataset": "cannot download the data set {name!r} ({cause}): check the connection and the "
    "disk, or pass a file with --data",
}


@dataclass(frozen=True)
class Repository:
    """A repository as the hub lists it at one revision."""

    kind: Kind
    name: str
    commit: str | None
    sizes: Mapping[str, int]  # of each file. The hub is asked only for those of a data set

    def fetch(self, file: str, revision: str | None) -> Path:
        """Download a file into the hub's cache, unless it is there, and return its path."""
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, repo_type=self.kind, revision=revision))


@contextmanager
def open_repository(
    kind: Kind, name: str, revision: str | None, shown_as: str
) -> Iterator[Repository]:
    """List a repository's files, for the block to fetch those that it wants.

    A failure of the hub, the connection or the disk becomes a `ConfigError` about `shown_as`.
    """
    import httpx2
    from huggingface_hub import HfApi, errors

    try:
        # snapshot_download would do, but it asks the hub without a deadline.
        info = HfApi().repo_info(
            name,
            repo_type=kind,
            revision=revision,
            timeout=_TIMEOUT_SECONDS,
            files_metadata=kind == "dataset",
        )
        sizes = {file.rfilename: file.size or 0 for file in getattr(info, "siblings", None) or ()}
        yield Repository(kind, name, info.sha, sizes)
    except errors.HFValidationError:
        raise unknown_repository(kind, shown_as) from None
    except errors.HfHubHTTPError as error:
        raise unknown_repository(kind, shown_as, error.response.status_code) from None
    except (OSError, httpx2.HTTPError) as error:
        message = _UNREACHABLE[kind].format(name=shown_as, cause=type(error).__name__)
        raise ConfigError(message) from None


def unknown_repository(kind: Kind, name: str, status: int | None = None) -> ConfigError:
    """Return the error for a name that is neither on this machine nor on the hub."""
    shown = f" (HTTP {status})" if status else ""
    return ConfigError(_UNKNOWN[kind].format(name=name, status=shown))
