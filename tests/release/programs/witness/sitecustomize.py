"""Holds a process to the grail in TREE_SOURCE, and notes in TREE_WITNESS which it imported.

An editable install would otherwise supply, without a word, any module that the tree lacks.
"""

import json
import os
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

# Only one sitecustomize is loaded, and this one comes before the suite's.
runpy.run_path(str(Path(__file__).parents[3] / "support" / "guard" / "sitecustomize.py"))


class Witness:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] != "grail":
            return None
        source, spec = Path(os.environ["TREE_SOURCE"]), PathFinder.find_spec(name, path)
        if not (spec and spec.origin and Path(spec.origin).is_relative_to(source / "grail")):
            raise ModuleNotFoundError(f"{source} has no module {name}", name=name)
        if name == "grail":
            process = {
                "pid": os.getpid(),
                "parent": os.getppid(),
                "command": sys.orig_argv,
                "source": str(Path(spec.origin).parents[1]),
            }
            with Path(os.environ["TREE_WITNESS"]).open("a") as file:
                file.write(json.dumps(process) + "\n")
        return spec


sys.meta_path.insert(0, Witness)
