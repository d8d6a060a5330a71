"""Runs what strangers wrote: in warm workers, inside bubblewrap, under limits."""

from grail.envs.sandbox.pool import MIB, Job, Limits, Outcome, Profile, Sandbox

__all__ = ["MIB", "PYTHON", "Job", "Limits", "Outcome", "Profile", "Sandbox", "require_sandbox"]

PYTHON = Sandbox(Profile("python_tests", packages=("numpy",), alone=True))


def require_sandbox() -> None:
    """Raise `ConfigError`, with the remedy, unless generated code can be contained here."""
    PYTHON.start()
