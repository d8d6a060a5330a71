"""grail: verifiable RL post-training of language models, as a Bittensor subnet.

The public interface is the `grail` command, its settings, the stored formats, and what an
environment needs of `grail.envs`, as CONTRIBUTING.md lists it. All else may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
