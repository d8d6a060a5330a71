"""Reads the Python in a data file's rows, without running it."""

import ast
import warnings


def parse(source: str, what: str) -> ast.Module:
    """Parse the Python in a row. Raises `ValueError`, as `read_row` should."""
    try:
        with warnings.catch_warnings(action="ignore"):  # old code has escapes such as "\w"
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"its {what} is not Python ({error})") from None


def definitions(module: ast.Module) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    """Return a module's top-level functions and classes, by name."""
    return {n.name: n for n in module.body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
