"""One streamed tool conversation, by the framework that the first argument names."""

import asyncio
import sys

MODEL, QUESTION = "gpt-6.3-astra", sys.argv[2]


def lookup(key: str) -> str:
    """Looks up a key."""
    return f"value-of-{key}"


async def agents_sdk() -> object:
    from agents import Agent, Runner, function_tool

    result = Runner.run_streamed(Agent(name="helper", instructions="Help.", tools=[function_tool(lookup)]), QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai() -> object:
    from pydantic_ai import Agent

    async def drain(_, events) -> None:
        async for _ in events:
            pass

    agent = Agent(f"openai:{MODEL}", instructions="Help.", tools=[lookup])
    return (await agent.run(QUESTION, event_stream_handler=drain)).output


async def langgraph() -> object:
    from langchain.agents import create_agent

    agent, state = create_agent(f"openai:{MODEL}", tools=[lookup], system_prompt="Help."), {}
    async for mode, value in agent.astream({"messages": [("user", QUESTION)]}, stream_mode=["messages", "values"]):
        state = value if mode == "values" else state
    return state["messages"][-1].text


print(asyncio.run(globals()[sys.argv[1]]()))
