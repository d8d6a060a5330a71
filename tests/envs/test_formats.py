"""Answer formats: what is asked, what is read, and how the choice travels."""

import json
import random

import pytest

from grail.envs.tags import chat, marked, read_reply, styled
from grail.model.messages import with_system
from grail.protocol.policy import Policy
from tests.support.envs import adders, started, sums, write_lines
from tests.support.records import policy

FORMATS = ("tags", "boxed", "answer_tag", "plain")
PLAIN = styled("instructed", "plain")


def graded(tmp_path, env, reference, completion, answer_format="plain"):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "Which?", "answer": reference}])
    opened = started(env, data, styled("instructed", answer_format))
    return opened.grade(opened.problem(0, "train"), completion)


RIGHT = {
    ("custom", "8"): [
        *("8", "8.", "4 + 4 = 8.", "4+4=8<|im_end|>", "The sum of 4 and 4 is 8.", "**8**"),
        *("The answer is 8. That took 2 steps.", "**Answer:** 8", "It makes 8 apples!"),
        "First 2 + 2 = 4. Then 4 + 4 = 8. I hope this helps!",
        "1. Take 4.\n2. Add 4.\n\nThe result is:\n\n8",
        "4 + 4 = 8\n#### 8",
        *("4 + 4 makes 8", "It is 8, which is 2 cubed.", "4 + 4 = <<4+4=8>>8"),
        "4 + 4 = 8\n```python\nprint(4 + 4)\n```",
        r"So $4 + 4 = \boxed{8}$.",
        "<think>7 or 9? No.</think>It is 8.",
        "\\[\n4 + 4 = 8\n\\]",
    ],
    ("custom", "yes"): ["Yes, it is.", "**Yes**. There is no doubt.", "The answer is yes."],
    ("custom", "John F. Kennedy"): ["It is John F. Kennedy.", "Answer: John F. Kennedy"],
    ("custom", "J. K. Rowling"): ["The author is J. K. Rowling."],
    ("custom", "Vitamin C"): ["Answer: Vitamin C. It is sour.", "Vitamin C\nReason: it is sour."],
    ("custom", "Life is Beautiful"): ["Life is Beautiful<|im_end|>"],
    ("custom/choice", "A"): ["The answer is A because it is large.", "A\nExplanation: B is small."],
    ("custom/choice", "C"): [
        *("It is C. B is too small.", "I choose C. A and B are not correct."),
        *("C. John F. Kennedy", "C. J. K. Rowling", "It is not A. C is the largest."),
    ],
    ("custom", "Rome"): ["The capital is Rome. It is a big city."],
    ("custom", "blue"): ["Let me think. It is blue.", "The sky is clear. It is blue."],
    ("custom", "-1250.5"): ["So x = -1,250.5 dollars."],
    ("custom", "Paris"): ["Paris", "The capital of France is Paris.", "It's **Paris**, of course."],
    ("custom", "St. Louis"): ["Let me think. The city is St. Louis."],
    ("custom", "To be or not"): ["To be or not", "Answer: To be or not."],
    ("custom/choice", "B"): [
        *("B", "b", "(b)", "B. Vitamin C", "The answer is B.", "**B**", "I choose B."),
        *("A planet this large must be B.", "A is too small. That leaves B."),
        *("The largest is B) Jupiter.", "Answer: (B) Jupiter"),
    ],
    ("custom/math", r"\frac{1}{2}"): [
        *(r"Half of 1 is $\frac{1}{2}$.", r"\frac{1}{2}", r"So $\frac{2}{4} = \frac{1}{2}$."),
        r"Thus \boxed{\frac{1}{2}}.",
    ],
}
HEDGES = {
    ("custom", "8"): [
        *("7 or 8", "7, 8", "5 6 7 8", "7\n8", "It is 7. It is 8.", "4+4=7. 4+4=8.", "8?", ""),
        *("The answer is 7. The answer is 8.", "4 + 4 = 7 or 4 + 4 = 8", "It is not 8."),
        *("The answer is 8. Or 7.", "It is 7. Or maybe it is 8.", r"\boxed{7} \boxed{8}"),
        *(r"7 or \boxed{8}", "<think>It is 8.", "The answer is 7, 8 or 9."),
        *("The answer is 8. No, it is 9.", "The answer is 8. Sorry, I meant 9."),
        *("It is never 8.", "It cannot be 8.", "4 + 4 != 8", "4 + 4 >= 8"),
        *(
            "4+4=7, 4+4=8",
            "4 + 4 = 7 = 8",
            "It is 7 and it is 8",
            "The answer is 7, the answer is 8.",
        ),
    ],
    ("custom", "yes"): ["Yes. No.", "No, yes.", "Yes, or no"],
    ("custom", "Paris"): ["It is Rome. It is Paris.", "Rome. Paris.", "It is Rome or it is Paris"],
    ("custom/choice", "B"): [
        *("A or B", "A, B", "A\nB", "A. Mars\nB. Jupiter", "Answer: A\nAnswer: B", "It is not B."),
        "B. Jupiter or C. Saturn",
    ],
}


@pytest.mark.parametrize(("env", "reference"), RIGHT)
def test_a_plain_reply_gets_the_whole_reward_for_its_final_answer(env, reference, tmp_path):
    rewards = {r: graded(tmp_path, env, reference, r).reward for r in RIGHT[env, reference]}
    assert {reply: reward for reply, reward in rewards.items() if reward != 1} == {}


@pytest.mark.parametrize(("env", "reference"), HEDGES)
def test_several_answers_earn_nothing(env, reference, tmp_path):
    rewards = {r: graded(tmp_path, env, reference, r).reward for r in HEDGES[env, reference]}
    assert {reply: reward for reply, reward in rewards.items() if reward} == {}


def test_a_number_on_the_way_is_not_the_answer(tmp_path):
    assert not graded(tmp_path, "custom", "8", "4 + 4 = 8. So 8 + 1 = 9.").success
    assert not graded(tmp_path, "custom", "8", "The answer is 7 because 4 + 4 = 8.").success
    assert not graded(tmp_path, "custom", "4", "4 + 4 = 8.").success


@pytest.mark.parametrize("asked", FORMATS[:3])
def test_a_format_reads_only_its_own_mark(asked, tmp_path):
    for used in FORMATS:
        completion = marked(styled("instructed", used), "8")
        assert graded(tmp_path, "custom", "8", completion, asked).success == (used == asked)


def test_the_instructions_empty_box_is_no_second_answer(tmp_path):
    assert graded(tmp_path, "custom", "8", r"It goes in \boxed{}: \boxed{8}", "boxed").reward == 1
    assert graded(tmp_path, "custom", "8", r"\boxed{}", "boxed").reward == 0


def test_each_format_asks_for_what_it_reads():
    asks = {name: chat(styled("instructed", name), "Q", "it") for name in FORMATS}
    assert asks["tags"] == chat("instructed", "Q", "it")
    assert asks["plain"] == [{"role": "user", "content": "Q"}]
    assert "it in \\boxed{}." in asks["boxed"][0]["content"]
    assert "it between <answer> and </answer>." in asks["answer_tag"][0]["content"]
    assert "code block" in chat(styled("native", "boxed"), "Q", "it", "code")[0]["content"]
    assert with_system(asks["plain"], "S")[0] == {"role": "system", "content": "S"}
    assert with_system(asks["tags"], "S")[0]["content"] == f"S\n\n{asks['tags'][0]['content']}"


@pytest.mark.parametrize("answer_format", FORMATS)
def test_the_best_reward_is_the_same_in_every_format(answer_format, tmp_path):
    style = styled("native", answer_format)
    for name, data, best in [("gsm8k", sums(), 0.735), ("sat", None, 1.135)]:
        env = started(name, data and write_lines(tmp_path / "rows.jsonl", data), style)
        problem = env.problem(3, "train")
        assert env.grade(problem, f"Hm.</think>{marked(style, problem.answer)}").reward == best
    assert not read_reply(style, marked(style, "8")).reasoned
    assert not read_reply(style, f"{marked(style, '8')}\n\n{'Well. ' * 20}", "number").is_tidy


@pytest.mark.parametrize("answer_format", ["boxed", "plain"])
def test_code_is_read_from_its_blocks(answer_format):
    code = "```python\ndef add(x):\n    return x  # the answer is \\boxed{1}\n```"
    reply = read_reply(styled("instructed", answer_format), f"Here:\n{code}\nDone.", "code")
    assert (reply.answer, reply.trailing) == (code, 5)
    assert adders(1)[0]["code"] == read_reply(PLAIN, adders(1)[0]["code"], "code").answer
    assert not read_reply(PLAIN, "I do not know.", "code").answered


def test_any_text_can_be_read():
    pieces = [*"\n\n .=$:{}*A1(", "\\boxed", "```", "is ", "answer", "\\[", "\\]", "<think>", "or"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(14))) for _ in range(500)]
    for text in [*texts, *(piece * 5000 for piece in pieces), "1=" * 5000, "\\ab" * 3000]:
        for kind in ("text", "number", "choice", "expression", "code"):
            reply = read_reply(PLAIN, text, kind)
            assert reply.answered == bool(reply.answer.strip()) == reply.reasoned


def test_only_a_policy_that_uses_a_new_field_is_written_with_it():
    old = policy()
    assert old.format == 1 and json.loads(old.model_dump_json()).keys() == Policy.FIRST_FIELDS
    for field in ("answer_format", "system_prompt", "chat_template"):
        new = policy(**{field: "plain"})
        assert new.format == 2 and new.identity() != old.identity()
        assert Policy.model_validate_json(new.model_dump_json()) == new
