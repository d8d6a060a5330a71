"""Nodes run on the networks that the contract tests use."""

from tests.network.conftest import live, minio, world

__all__ = ["live", "minio", "world"]
