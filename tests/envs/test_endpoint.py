"""The loopback endpoint, through both vendors' own clients."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from threading import Event

import anthropic
import httpx2
import openai
import pytest

from grail.envs import endpoint
from tests.support.agents import ADD, Scripted, played, replayed, task_of, user, write_chat_model

CALL = 'Let me add.\n<tool_call>\n{"name":"add","arguments":{"a":1,"b":2}}\n</tool_call>'
TOOL = {
    "name": "add",
    "description": ADD["function"]["description"],
    "input_schema": ADD["function"]["parameters"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory, smol):
    return write_chat_model(tmp_path_factory.mktemp("qwen"), smol, "qwen2_5")


@pytest.fixture
def within(monkeypatch, model):
    """Run a function of an agent as an episode's `play`, and raise what it raises."""

    def run(function, *texts, seconds=lambda number: 0, roles=("assistant",), **settings):
        async def play(problem, agents):
            return function(*agents.values())

        run.task = task_of(monkeypatch, model, play, roles, **settings)
        episode = played(run.task, Scripted(run.task, *texts or ["Fine."], seconds=seconds))
        if episode.error:
            raise episode.error
        return episode

    return run


def completions(agent, **options):
    return openai.OpenAI(base_url=agent.base_url, api_key=agent.api_key, **options).chat.completions


def messages(agent, **options):
    url = agent.anthropic_base_url
    return anthropic.Anthropic(base_url=url, api_key=agent.api_key, **options).messages


def with_openai(agent, streams):
    def ask(chat):
        options = {
            "model": "m",
            "messages": chat,
            "tools": [ADD],
            "temperature": 0,
            "max_tokens": 1,
        }
        if not streams:
            return completions(agent).create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in completions(agent).create(**options, stream=True, stream_options=usage):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    chat = [{"role": "developer", "content": "Be brief."}, user([{"type": "text", "text": "1+2?"}])]
    [first] = ask(chat).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Let me add.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1, "b": 2})
    last = ask([*chat, first.message, {"role": "tool", "tool_call_id": call.id, "content": "3"}])
    assert (last.choices[0].finish_reason, last.choices[0].message.content) == ("stop", "It is 3.")
    return last.usage.prompt_tokens, last.usage.completion_tokens, last.id


def with_anthropic(agent, streams):
    def ask(chat, stamp):
        header = f"x-anthropic-billing-header: cch={stamp};"
        system = [{"type": "text", "text": text} for text in (header, "Be brief.")]
        options = {"model": "m", "max_tokens": 1, "system": system, "tools": [TOOL]}
        if not streams:
            return messages(agent).create(messages=chat, **options)
        with messages(agent).stream(messages=chat, **options) as stream:
            return stream.get_final_message()

    first = ask([user("1+2?")], 1)
    text, use = first.content
    assert (first.stop_reason, text.text) == ("tool_use", "Let me add.")
    assert (use.name, use.input) == ("add", {"a": 1, "b": 2})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "3"}
    last = ask([user("1+2?"), {"role": "assistant", "content": first.content}, user([result])], 2)
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "It is 3.")
    return last.usage.input_tokens, last.usage.output_tokens, last.id


def test_both_clients_give_the_same_tokens_with_tools_streamed_or_not(within):
    prompts = set()
    for client in (with_openai, with_anthropic):
        for streams in (False, True):
            episode = within(partial(client, streams=streams), CALL, "It is 3.", gen_max_tokens=96)
            first, last = episode.calls
            assert episode.outcome[:2] == (len(last.prompt), len(last.completion))
            extended = [*first.prompt, *first.completion]
            assert last.prompt[: len(extended)].tolist() == extended
            prompts.add(last.prompt.tobytes())
        assert replayed(within.task, episode).outcome == episode.outcome
    assert len(prompts) == 1


def test_a_reply_that_is_cut_off_says_so_and_n_makes_that_many_calls(within):
    def ask(agent):
        choices = completions(agent).create(model="m", messages=[user("?")], n=2).choices
        reply = messages(agent).create(model="m", max_tokens=9, messages=[user("?")])
        return [choice.finish_reason for choice in choices], reply.stop_reason

    episode = within(ask, CALL, gen_max_tokens=4)
    assert episode.outcome == (["length"] * 2, "max_tokens")
    assert len({call.seed for call in episode.calls}) == 3


@pytest.mark.parametrize("client", [completions, messages])
@pytest.mark.parametrize("retries", [0, 5])
def test_a_retry_gets_the_stored_reply_and_a_repeat_a_new_one(within, client, retries):
    def ask(agent):
        create = partial(client(agent, max_retries=retries).create, model="m", max_tokens=9)
        try:
            first = create(messages=[user("?")], timeout=0.4)
        except (openai.APITimeoutError, anthropic.APITimeoutError):
            first = create(messages=[user("?")])  # as an agent's own loop would
        return first.id, create(messages=[user("?")]).id

    episode = within(ask, seconds=lambda number: 1.2 * (number == 0))
    assert [int(each[-16:], 16) for each in episode.outcome] == [c.seed for c in episode.calls]


def test_a_marked_retry_gets_even_a_reply_that_was_sent(within):
    def ask(agent):
        headers = {"Authorization": f"Bearer {agent.api_key}"}
        post = partial(
            httpx2.post, f"{agent.base_url}/chat/completions", json={"messages": [user("?")]}
        )
        return [post(headers=headers | {"x-stainless-retry-count": n}).json() for n in "01"]

    episode = within(ask)
    assert len(episode.calls) == 1 and episode.outcome[0] == episode.outcome[1]


def test_a_key_opens_one_role_of_one_episode(within):
    agents, both, done = [], Event(), Event()

    def wait(*own):
        agents.extend(own)
        both.set()
        done.wait(60)

    def ask(first, second):
        completions(second).create(model="m", messages=[user("Mine")])
        completions(agents[0]).create(model="m", messages=[user("Theirs")])
        return first, second

    with ThreadPoolExecutor() as threads:
        other = threads.submit(within, wait, roles=("a", "b"))
        both.wait(60)
        episode = within(ask, roles=("a", "b"))
        done.set()
    spell = within.task.tokenizer.spell
    for each, role, text in ((episode, "b", "Mine"), (other.result(), "a", "Theirs")):
        assert each.call.role == role and text in spell(each.call.prompt.tolist())
    assert not endpoint._sessions
    for agent in episode.outcome:
        with pytest.raises(openai.AuthenticationError, match="opens no episode"):
            completions(agent).create(model="m", messages=[user("?")])
        with pytest.raises(anthropic.AuthenticationError):
            messages(agent).create(model="m", max_tokens=1, messages=[user("?")])


@pytest.mark.parametrize("client", [completions, messages])
def test_a_bound_is_an_error_that_is_not_retried(within, client):
    def ask(agent):
        create = partial(client(agent).create, model="m", max_tokens=9, messages=[user("?")])
        create()
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
            create()
        return str(raised.value)

    episode = within(ask, episode_max_calls=1)
    assert episode.ending == "bound" and "has made its 1 calls" in episode.outcome


def test_a_bad_request_is_refused_with_its_cause(within, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_REQUEST_BYTES", 1 << 20)
    asked = {"messages": [user("?")]}
    cases = [
        ("chat/completions", b"{", 400, "Expecting"),
        ("chat/completions", b"\xff", 400, "decode"),
        ("chat/completions", b"[" * 100_000, 400, "recursion"),
        ("chat/completions", [], 400, "a JSON object"),
        ("chat/completions", {}, 400, "at least one message"),
        ("chat/completions", asked | {"n": 17}, 400, "from 1 to 16"),
        ("chat/completions", asked | {"tools": 3}, 400, "must be a list"),
        ("messages", {"messages": [3]}, 400, "list of objects"),
        ("messages", {"messages": [user([{"type": "document"}])]}, 400, "content must be"),
        ("messages", asked | {"tools": [{"name": "web_search"}]}, 400, "input_schema"),
        ("responses", asked, 404, "only /v1/chat/completions and /v1/messages"),
    ]

    def ask(agent):
        with httpx2.Client(base_url=agent.base_url, headers={"x-api-key": agent.api_key}) as client:
            for route, body, status, cause in cases:
                data = body if isinstance(body, bytes) else json.dumps(body)
                response = client.post(route, content=data)
                assert response.status_code == status and cause in response.text, response.text
            too_long = {"Content-Length": str(2 << 20)}
            with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as raw:
                raw.request("POST", "/v1/messages", headers=too_long)
                assert raw.getresponse().status == 413
            return client.get("models").json()["data"][0]["id"]

    assert within(ask).outcome == "policy"
