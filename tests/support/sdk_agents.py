"""A plug-in with two agents that know only a vendor's client. Of grail it uses public names."""

import asyncio
import json

import anthropic
import openai

from grail.envs.base import Environment, Grade, Problem, in_split

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}


def add(a, b):
    return str(a + b)


async def openai_agent(client, question):
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]

    async def attempt(hint):
        messages, sums = [{"role": "user", "content": f"{question} {hint}"}], []
        for _ in range(2):
            reply = await client.chat.completions.create(model="m", messages=messages, tools=tools)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                sums.append(add(**json.loads(call.function.arguments)))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": sums[-1]})
        return sums

    return await asyncio.gather(attempt("dog"), attempt("king"))


async def anthropic_agent(client, question):
    tools = [{"name": "add", "input_schema": SCHEMA}]

    async def attempt(hint):
        messages, sums = [{"role": "user", "content": f"{question} {hint}"}], []
        for _ in range(2):
            reply = await client.messages.create(
                model="m", max_tokens=1000, messages=messages, tools=tools
            )
            uses = [block for block in reply.content if block.type == "tool_use"]
            if not uses:
                break
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": add(**use.input)}
                for use in uses
            ]
            sums += [result["content"] for result in results]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
        return sums

    return await asyncio.gather(attempt("dog"), attempt("king"))


class Adding(Environment):
    id, version, variants = "adding", 1, ("openai", "anthropic")

    def problem(self, seed, split):
        def generate(seed):
            return Problem([{"role": "user", "content": f"What is {seed % 999} + 1?"}], "")

        return in_split(generate, seed, split)

    async def play(self, problem, agents):
        agent, question = agents["assistant"], problem.messages[0]["content"]
        if self.variant == "openai":
            async with openai.AsyncOpenAI(base_url=agent.base_url, api_key=agent.api_key) as client:
                return await openai_agent(client, question)
        url = agent.anthropic_base_url
        async with anthropic.AsyncAnthropic(base_url=url, api_key=agent.api_key) as client:
            return await anthropic_agent(client, question)

    def grade(self, problem, outcome):
        sums = [int(each) for attempt in outcome for each in attempt]
        return Grade(float(sum(sums)), bool(sums))
