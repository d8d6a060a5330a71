"""Settings of logs, metrics and Weights & Biases."""

from typing import Annotated, Literal

from grail.config import AnyCase, Config, Folder, setting


class TelemetryConfig(Config):
    """Where a node's logs, metrics and events go."""

    log_format: Annotated[Literal["text", "json"], AnyCase] = setting("text", "Or `json`")
    log_file: Folder | None = setting(None, "Also log here, in up to three files of 64 MiB")
    metrics_host: str = setting("127.0.0.1", "The IPv4 address of `/metrics` and `/healthz`")
    metrics_port: int | None = setting(
        None,
        "By default 9101, 9102 or 9103, for miner, validator or trainer. 0 is off",
        ge=0,
        le=65535,
    )
    monitoring_backend: Annotated[Literal["null", "wandb"], AnyCase] = setting(
        "null", "`wandb` also sends events to Weights & Biases"
    )
    wandb_project: str = setting("grail", "The project there")
    wandb_mode: Annotated[Literal["online", "offline", "disabled"], AnyCase] = setting(
        "online", "Or `offline`, or `disabled`"
    )
