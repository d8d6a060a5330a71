"""Playing and replaying an episode: seeds, bounds, and environments that fail."""

import asyncio
import threading
import time
from dataclasses import replace

import pytest

from grail.envs.base import EpisodeOverError, Grade, Problem, in_split
from grail.envs.grading import reward_of
from grail.generate.engine import EngineError
from grail.generate.rollouts import play as play_slot
from grail.protocol.episode import Episode
from grail.protocol.errors import ConfigError, OutageError
from grail.runtime import isolation
from grail.runtime.loop import run
from tests.support.agents import Scripted, first_prompt, played, replayed, task_of, user


@pytest.fixture
def make(monkeypatch, tiny):
    monkeypatch.setattr("grail.envs.replay._GRACE_SECONDS", 0.3)
    return lambda play, **settings: task_of(
        monkeypatch, tiny, play, **{"gen_max_tokens": 4} | settings
    )


def turns(count, between=lambda turn: "lemon"):
    async def play(problem, agents):
        messages = problem.messages  # its own copy
        for turn in range(count):
            messages.append(await agents["assistant"].chat(messages))
            messages.append(user(between(turn)))
        return len(messages)

    return play


def engine(task, **options):
    return Scripted(task, "dog king", "apple", "ocean ocean", **options)


def test_a_replay_makes_the_same_calls_and_outcome(make):
    task = make(turns(3))
    episode = played(task, engine(task))
    ours = replayed(task, episode)
    assert (ours.mismatch, ours.outcome, ours.ending) == (None, 7, "returned")
    assert [(c.prompt.tolist(), c.seed) for c in ours.calls] == [
        (c.prompt.tolist(), c.seed) for c in episode.calls
    ]
    assert len(first_prompt(task).problem.messages) == 1
    assert task.policy.revision == 2


def test_concurrent_calls_replay_in_any_order_and_share_no_seed(make):
    delays = [0.05, 0]

    async def play(problem, agents):
        async def branch(word, delay):
            await asyncio.sleep(delay)
            return (await agents["a"].chat([user(word)]))["content"]

        both = await asyncio.gather(branch("dog", delays[0]), branch("king", delays[1]))
        equal = [agent.chat([user("dog")]) for agent in (agents["a"], agents["a"], agents["b"])]
        return [*both, *(reply["content"] for reply in await asyncio.gather(*equal))]

    task = make(play, roles=("a", "b"))
    episode = played(task, engine(task, seconds=lambda number: 0.05 * (number == 2)))
    delays.reverse()
    ours = replayed(task, episode)
    assert ours.mismatch is None and ours.outcome == episode.outcome
    assert len({call.seed for call in episode.calls}) == 5
    assert [c.role for c in ours.calls] == ["a"] * 4 + ["b"]
    assert not {c.seed for c in played(task, engine(task), 8).calls} & {c.seed for c in ours.calls}


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (lambda calls: calls[:2], "makes another call after these 2"),
        (lambda calls: (calls[0], calls[2]), "call 2 of 2 is not one"),
        (lambda calls: (*calls, calls[0]), "call 4 of 4 is not one"),
        (lambda calls: (replace(calls[0], role_index=1), *calls[1:]), "call 1 of 3 is not one"),
        (lambda c: (c[0], replace(c[1], prompt=c[1].prompt[:-1]), c[2]), "call 2 of 3 is not one"),
    ],
)
def test_other_calls_are_a_rejection_and_no_failure(make, change, detail):
    task = make(turns(3))
    breach = replayed(task, Episode(change(played(task, engine(task)).calls))).mismatch
    assert (breach.check, breach.conclusive) == ("prompt", False) and detail in breach.detail


@pytest.mark.parametrize(
    ("settings", "between", "calls"),
    [
        ({"episode_max_calls": 3}, "dog", 3),
        ({"episode_max_tokens": 10}, "dog", 3),  # 3, 2 and 3 tokens, and no room for 4 more
        ({"episode_max_observation": 5}, "dog " * 6, 1),
        ({"episode_max_observation": 5}, "dog " * 10**6, 1),
        ({"trainer_max_length": 64}, "dog " * 20, 2),
    ],
    ids=["calls", "tokens", "observation", "huge", "context"],
)
def test_an_episode_that_reaches_a_bound_ends_and_is_graded(make, settings, between, calls):
    task = make(turns(10**6, lambda _: between), **settings)
    episode = played(task, engine(task))
    ours = replayed(task, episode)
    assert len(episode.calls) == calls and episode.ending == ours.ending == "bound"
    assert ours.mismatch is None and task.grade(first_prompt(task), ours) == Grade(4, False)
    if calls > 1:
        assert replayed(task, Episode(episode.calls[:-1])).mismatch


def test_more_than_a_bound_allows_is_never_played(make):
    episode = played(task := make(turns(3)), engine(task))
    breach = replayed(make(lambda *_: pytest.fail(), episode_max_calls=2), episode).mismatch
    assert (breach.value, breach.limit, breach.conclusive) == (3, 2, True)


def test_branches_that_race_for_the_last_calls_replay(make):
    delays = [0.02, 0]

    async def play(problem, agents):
        async def branch(word, delay):
            for turn in range(4):
                await asyncio.sleep(delay)
                await agents["assistant"].chat([user(f"{word} " * (turn + 1))])

        await asyncio.gather(branch("dog", delays[0]), branch("king", delays[1]))

    task = make(play, episode_max_calls=6)
    episode = played(task, engine(task))
    delays.reverse()
    ours = replayed(task, episode)
    assert len(ours.replies) == 6 and ours.mismatch is None and ours.ending == "bound"


def test_play_may_catch_a_bound_and_cannot_ask_for_ever(make):
    async def play(problem, agents):
        for asked in range(limit):
            try:
                await agents["assistant"].chat(problem.messages)
            except EpisodeOverError as error:
                if limit < 10:
                    return asked, str(error)
        return None

    task, limit = make(play, episode_max_calls=2), 5
    assert played(task, engine(task)).outcome == (2, "the episode has made its 2 calls")
    limit = 10**9
    episode = played(task, engine(task))
    assert (len(episode.calls), episode.ending) == (2, "bound")
    assert replayed(task, episode).mismatch is None


def crash(turn):
    raise KeyError(f"turn {turn}")


def test_a_crash_ends_the_episode_and_names_its_line(make, caplog):
    task = make(turns(3, crash))
    episode = played(task, model := engine(task))
    assert (len(episode.calls), len(model.prompts), episode.ending) == (1, 1, "error")
    line = crash.__code__.co_firstlineno + 1
    assert f"KeyError: 'turn 0' ({__file__}, line {line})" in caplog.text
    assert replayed(task, episode).mismatch is None


def test_a_crash_that_passes_costs_nothing(make):
    faults = [OSError(), None, None, None, OSError()]

    def flaky(turn):
        if faults and (fault := faults.pop(0)):
            raise fault
        return "dog"

    task = make(turns(3, flaky))
    episode = played(task, model := engine(task))
    assert (len(model.prompts), episode.outcome) == (3, 7)
    assert replayed(task, episode).mismatch is None and not faults


def test_a_crash_in_our_replay_alone_is_no_failure(make):
    episode = played(task := make(turns(2)), engine(task))
    breach = replayed(make(turns(2, crash)), episode).mismatch
    assert (breach.check, breach.conclusive) == ("replay", False)

    def down(turn):
        raise OutageError("the sandbox is down")

    ours = replayed(task := make(turns(2, down)), episode)
    assert ours.had_outage and ours.mismatch is None and len(ours.replies) == 1
    with pytest.raises(OutageError, match="the sandbox is down"):
        task.grade(first_prompt(task), ours)


def test_tools_that_are_too_slow_on_every_node_end_an_episode_that_is_accepted(make):
    task = make(turns(9, lambda _: time.sleep(0.4) or "dog"), episode_tool_seconds=1)
    episode = played(task, engine(task))
    ours = replayed(task, episode)
    assert episode.ending == ours.ending == "timeout" and ours.mismatch is None


def test_junk_cannot_keep_a_replay_waiting_for_its_tools_time(make):
    task = make(turns(3), episode_max_calls=3, episode_tool_seconds=3600)
    first, *_, last = played(task, engine(task)).calls
    for calls in ((last,) * 3, (first, last, last)):
        assert replayed(task, Episode(calls)).mismatch.check == "prompt"


def test_the_call_that_stands_in_does_not_pass_for_one_that_play_makes(make):
    async def play(problem, agents):
        await agents["assistant"].chat([user("king")])

    opening = played(task := make(turns(1), episode_max_calls=1), engine(task))
    assert replayed(make(play, episode_max_calls=1), opening).mismatch.check == "prompt"


def test_a_slow_branch_may_explain_the_refusal_of_another(make):
    async def play(problem, agents):
        async def branch(word, seconds, observed):
            messages = [user(word), await agents["assistant"].chat([user(word)])]
            await asyncio.sleep(seconds)
            await agents["assistant"].chat([*messages, user(observed)])

        await asyncio.gather(branch("dog", 0, "dog"), branch("king", 0.8, "dog " * 9))

    task = make(play, episode_max_observation=5)
    episode = played(task, engine(task))
    refused = Episode(episode.calls[:2])  # as if the first branch had been the slower
    assert replayed(task, refused).mismatch is None


@pytest.mark.parametrize("start", [lambda: None, lambda: crash(0)], ids=["returns", "crashes"])
def test_an_episode_without_a_call_gets_one_so_that_it_leaves_no_gap(make, start):
    async def play(problem, agents):
        return start()

    task = make(play)
    episode = played(task, engine(task))
    assert episode.call.prompt.tolist() == first_prompt(task).tokens.tolist()
    assert replayed(task, episode).mismatch is None
    assert replayed(task, Episode((replace(episode.call, role_index=1),))).mismatch


def test_a_first_prompt_that_is_too_long_leaves_no_gap(make):
    async def play(problem, agents):
        await agents["assistant"].chat([user("dog " * 600)])

    episode = played(task := make(play), engine(task))
    assert (len(episode.calls), episode.ending) == (1, "bound")
    assert replayed(task, episode).mismatch is None


@pytest.mark.parametrize("how", ["awaits", "blocks", "spins"])
def test_a_hang_ends_the_episode_and_holds_up_nothing(make, monkeypatch, how):
    monkeypatch.setattr(isolation, "_UNWIND_SECONDS", 0)
    threads, release = [], threading.Event()

    async def play(problem, agents):
        await agents["assistant"].chat(problem.messages)
        threads.append(threading.current_thread())
        while how == "spins":
            pass
        release.wait() if how == "blocks" else await asyncio.Event().wait()

    task = make(play, episode_tool_seconds=0.5)
    episode = played(task, engine(task))
    assert (len(episode.calls), episode.ending) == (1, "timeout")
    assert replayed(task, episode).mismatch is None
    assert replayed(task, Episode(episode.calls * 2)).mismatch.check == "replay"
    release.set()
    for thread in threads:
        thread.join(30)
    assert len(threads) == 3 and not any(thread.is_alive() for thread in threads)


def test_waiting_for_the_engine_is_not_the_tools_time(make):
    task = make(turns(2), episode_tool_seconds=0.5)
    assert played(task, engine(task, seconds=lambda _: 0.4)).ending == "returned"


def test_a_miner_that_is_out_of_time_gives_up_a_stuck_tool(make, monkeypatch):
    monkeypatch.setattr("grail.envs.play._STALLED_SECONDS", 0.5)
    task = make(turns(2, lambda _: time.sleep(3)))
    episode = run(play_slot(engine(task), task, first_prompt(task), 0, lambda: True))
    assert (len(episode.calls), episode.ending) == (1, "timeout")


def test_play_cannot_swallow_the_engines_fault(make):
    async def play(problem, agents):
        await asyncio.gather(agents["assistant"].chat(problem.messages), return_exceptions=True)

    class Broken:
        async def generate(self, *_):
            raise EngineError("out of memory")

    with pytest.raises(EngineError, match="out of memory"):
        played(make(play), Broken())


def test_each_role_that_played_has_its_reward(make, monkeypatch):
    async def play(problem, agents):
        for role in ("second", "first"):
            await agents[role].chat(problem.messages)

    task = make(play, roles=("unused", "first", "second"))
    episode, prompt, kind = (
        played(task, engine(task)),
        first_prompt(task),
        type(*task.envs.values()),
    )
    grades = {"first": Grade(1, True), "second": Grade(-1, False)}
    monkeypatch.setattr(kind, "grade", lambda *_: grades)
    grade = task.grade(prompt, episode)
    assert (grade.reward, grade.success, reward_of(grade, "second")) == (1, True, -1)
    del grades["second"]
    with pytest.raises(OutageError, match="gave None for second"):
        task.grade(prompt, episode)


def test_a_grader_that_cannot_take_none_gives_an_unfinished_episode_nothing(make, monkeypatch):
    task = make(turns(3), episode_max_calls=1)
    monkeypatch.setattr(type(*task.envs.values()), "grade", lambda _, p, outcome: outcome.upper())
    episode = played(task, engine(task))
    assert task.grade(first_prompt(task), episode) == Grade(0, False)
    with pytest.raises(OutageError, match=rf"AttributeError.*\({__file__}, line \d+\)"):
        task.grade(first_prompt(task), replace(episode, ending="returned"))


def test_an_agent_needs_revision_2(make):
    with pytest.raises(ConfigError, match="the play of questions needs protocol revision 2"):
        make(turns(1), revision=1)


@pytest.mark.parametrize(
    "generate",
    [
        lambda s: Problem([user(f"It is {s % 500}."), user("Your move.")], ""),
        lambda s: Problem([{"role": "system", "content": str(s % 500)}, user("AB"[s % 2])], ""),
        lambda s: Problem([user("Guess my number.")], str(s % 500)),
        lambda s: Problem([user(str(s % 500)), {"role": "assistant", "content": None}], ""),
        lambda s: Problem([], "", {"board": [str(s % 500)]}),
    ],
)
def test_problems_that_end_alike_fall_in_both_splits_and_never_in_both(generate):
    train, held_out = (
        {repr(in_split(generate, seed, split)) for seed in range(150)}
        for split in ("train", "held_out")
    )
    assert len(held_out) > 20 and len(train) > 100 and not train & held_out
