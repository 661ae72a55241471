"""One Python client's tool round trip. It runs in the clients' own environment, and prints each final answer."""

import asyncio
import json
import sys
from collections.abc import Callable
from typing import Any

QUESTION = "What is the weather in Oslo?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS: Any = [{"type": "function", "name": "weather", "parameters": PARAMETERS}]


def weather(city: str) -> str:
    """The weather in a city."""
    return "sunny" if city == "Oslo" else "unknown"


def round_trip(create: Callable[..., Any]) -> None:
    first = create(input=QUESTION, tools=TOOLS)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
    print(create(input=[result], tools=TOOLS, previous_response_id=first.id).output_text)


def run_openai() -> None:
    import openai

    responses = openai.OpenAI().responses

    def stream(**request: Any) -> Any:
        with responses.stream(**request) as events:
            return events.get_final_response()

    for method in (responses.create, stream, responses.parse):
        round_trip(lambda method=method, **request: method(model="scripted", **request))


def run_litellm() -> None:
    import litellm

    litellm.telemetry = False
    round_trip(lambda **request: litellm.responses(model="openai/scripted", **request))
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
    reply = litellm.completion("openai/scripted", messages, tools=tools).choices[0].message
    (call,) = reply.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    print(litellm.completion("openai/scripted", [*messages, reply, result], tools=tools).choices[0].message.content)


async def run_agents() -> None:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", instructions="Be brief.", tools=[function_tool(weather)])
    print((await Runner.run(agent, QUESTION)).final_output)
    streamed = Runner.run_streamed(agent, QUESTION)
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output)


async def run_pydantic_ai() -> None:
    from pydantic_ai import Agent

    agent = Agent("openai:scripted", tools=[weather])
    print((await agent.run(QUESTION)).output)
    async with agent.run_stream(QUESTION) as streamed:
        print(await streamed.get_output())


CLIENTS: dict[str, Callable[[], None]] = {
    "openai": run_openai,
    "litellm": run_litellm,
    "agents": lambda: asyncio.run(run_agents()),
    "pydantic-ai": lambda: asyncio.run(run_pydantic_ai()),
}

if __name__ == "__main__":
    CLIENTS[sys.argv[1]]()
