"""Agents that know the policy only through the `openai` client."""

import asyncio
import functools
import json
import random
import time

import openai

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Moves the total.",
            "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
        },
    }
    for name in ("add", "double")
]


@functools.cache
def _shared_client():
    """Loading certificates, of which plain HTTP has no need, would take most of a test's time."""
    return openai.OpenAI(
        api_key="none", max_retries=0, http_client=openai.DefaultHttpxClient(verify=False)
    )


def client_for(base_url):
    return _shared_client().with_options(base_url=base_url)


def use_tools(base_url, row, *, forgets=False, delay=0.0):
    """With `forgets`, the third request has only a summary of the first two."""
    chat, total = client_for(base_url).chat.completions, 0
    messages = [{"role": "user", "content": str(row["prompt"])}]
    for turn in range(4):
        time.sleep(random.random() * delay)
        if forgets and turn == 2:
            messages = [{"role": "user", "content": f"The total is {total}."}]
        message = chat.create(model="any", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return (total + len(message.content) + ord(message.content[-1])) % 5 / 5
        messages.append(message)
        for call in message.tool_calls:
            total += json.loads(call.function.arguments)["n"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
    return total % 5 / 5


def forgetful(base_url, row):
    return use_tools(base_url, row, forgets=True)


def slow_and_forgetful(base_url, row):
    return use_tools(base_url, row, forgets=True, delay=0.02)


async def branching(base_url, row):
    """Three requests at once, two of them equal, in an order that no seed decides."""
    session = openai.DefaultAsyncHttpxClient(verify=False)
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none", http_client=session) as client:

        async def ask(prompt):
            await asyncio.sleep(random.random() / 50)
            reply = await client.completions.create(model="any", prompt=prompt, max_tokens=3)
            return sum(reply.choices[0].text.encode())

        return sum(await asyncio.gather(*map(ask, [row["prompt"], "1", "1"]))) % 7
