"""The procedural tasks of the `reasoning-gym` package. A row of data names one task."""

from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from grail.envs.base import (
    Columns,
    Fields,
    Grade,
    Problem,
    Row,
    RowEnvironment,
    Split,
    first_in_split,
    last_message,
)
from grail.envs.sandbox import MIB, Job, Limits, Outcome, Profile, Sandbox
from grail.envs.tags import chat, read_reply
from grail.protocol.errors import ConfigError, OutageError, UnknownRevisionError

LIMITS = Limits(cpu_seconds=10, memory_bytes=2048 * MIB)
# Problems are made there too, where the order of a set is the same on every node. The package
# imports matplotlib, which must have a folder to write in.
WORKERS = Sandbox(Profile("gym", packages=("reasoning_gym", "sympy"), scratch=True))

# Left out: those that pass an answer to `eval`, accept a list of guesses, have no reference
# answer or are slow to generate.
TASKS = """
    ab acre advanced_geometry aiw arc_1d base_conversion basic_arithmetic bf binary_alternation
    caesar_cipher calendar_arithmetic chain_sum circuit_logic coin_flip color_cube_rotation
    count_bits count_primes course_schedule cryptarithm decimal_arithmetic decimal_chain_sum dice
    emoji_mystery family_relationships game_of_life gcd isomorphic_strings jugs largest_island lcm
    leg_counting letter_counting list_functions mahjong_puzzle manipulate_matrix maze mini_sudoku
    modulo_grid needle_haystack number_filtering number_format number_sequence
    palindrome_generation palindrome_partitioning path_star polynomial_equations pool_matrix
    power_function prime_factorization products ransom_note rearc rectangle_count rotate_matrix
    rotten_oranges self_reference sentence_reordering shortest_path simple_equations
    simple_geometry string_manipulation string_splitting string_synthesis sudoku syllogism tsumego
    word_sequence_reversal word_sorting
"""


class ReasoningGym(RowEnvironment):
    """Procedural puzzles from the reasoning-gym package."""

    id = "reasoning_gym"
    version = 1
    uses_workers = True
    holds_out_rows = False  # it holds out questions instead
    columns = Columns({"task": ("task",)})

    @classmethod
    def default_data(cls, variant: str | None) -> Sequence[Row]:
        return [_row(task) for task in TASKS.split()]

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        task = fields.text("task").strip().lower()
        if task not in TASKS.split():
            raise ValueError(f"its task {task[:40]!r} is not one of {', '.join(TASKS.split())}")
        return _row(task)

    def start(self) -> None:
        release, rows = _release(), self.data.train  # `grail doctor` has fetched no rows
        [wanted] = rows[0].details["release"] if rows else [release]
        if wanted != release:
            raise UnknownRevisionError(
                f"the policy needs reasoning-gym {wanted[:20]}, not {release}: install that"
            )
        WORKERS.start()

    def size(self, split: Split) -> None:
        return None

    def problem(self, seed: int, split: Split) -> Problem:
        tasks = self.data.train
        return first_in_split(
            lambda s: self.problem_of(tasks[s % len(tasks)], s >> 31), seed, split, last_message
        )

    def problem_of(self, row: Row, seed: int = 0) -> Problem:
        made = _run("generate", task=row.prompt, seed=seed).result
        if made is None:
            raise OutageError(f"reasoning-gym made no {row.prompt} problem within its limits")
        messages = chat(self.thinking_mode, made["question"].strip(), "the answer alone")
        return Problem(messages, made["answer"], {"origin": (row.prompt, str(seed))})

    def grade(self, problem: Problem, completion: str) -> Grade:
        reply = read_reply(self.thinking_mode, completion)
        (task, seed), correct, clock_share = problem.details["origin"], False, None
        if reply.plain:
            outcome = _run("is_correct", task=task, seed=int(seed), answer=reply.plain)
            correct, clock_share = outcome.result is True, outcome.clock_share
        return Grade.of(
            correct,
            clock_share,
            correct=0.9 * correct,
            tidy=0.05 * reply.is_tidy,
            reasoned=0.05 * reply.reasoned,
        )


def _run(function: str, **request: Any) -> Outcome:
    return WORKERS.run(Job(function, request, LIMITS))


def _row(task: str) -> Row:
    """Return a task's row, which names our release, since another may make other problems."""
    return Row(prompt=task, answer="", details={"release": (_release(),)})


def _release() -> str:
    try:
        return version("reasoning-gym")
    except PackageNotFoundError:
        raise ConfigError(
            'reasoning_gym needs an extra: run `pip install "reasoning-gym>=0.1.25,<0.2"`'
        ) from None
