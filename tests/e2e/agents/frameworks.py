"""A tool loop in each common client library, written as its users write it and with its default API.

Each takes the router's URL, a system prompt, a question and plain Python functions, and returns the last answer.
The libraries are imported when they are used, as some take seconds.
"""

import asyncio
import inspect
import json
import os

import pydantic

MODEL, KEY, MAX_TURNS = "default", "none", 8

# Nothing may leave this host.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
}


def _declared(tool):
    fields = {name: (each.annotation, ...) for name, each in inspect.signature(tool).parameters.items()}
    parameters = pydantic.create_model(tool.__name__, **fields).model_json_schema()
    return {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}


def _call(tools, name, arguments):
    [tool] = [each for each in tools if each.__name__ == name]
    return tool(**(json.loads(arguments) if isinstance(arguments, str) else arguments))


def _chat_loop(complete, instructions, question, tools):
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
    declared = [{"type": "function", "function": _declared(tool)} for tool in tools]
    for _ in range(MAX_TURNS):
        messages.append(reply := complete(messages=messages, tools=declared).choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            result = _call(tools, call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError(f"no answer in {messages}")


def openai_chat(url, instructions, question, tools):
    import openai

    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        return _chat_loop(
            lambda **body: client.chat.completions.create(model=MODEL, **body), instructions, question, tools
        )


def openai_responses(url, instructions, question, tools):
    import openai

    turn, declared = {"input": question}, [{"type": "function", **_declared(tool)} for tool in tools]
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        for _ in range(MAX_TURNS):
            with client.responses.stream(model=MODEL, instructions=instructions, tools=declared, **turn) as stream:
                response = stream.get_final_response()
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            outputs = [
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": _call(tools, call.name, call.arguments),
                }
                for call in calls
            ]
            turn = {"input": outputs, "previous_response_id": response.id}
    raise AssertionError(f"no answer in {response}")


def openai_agents(url, instructions, question, tools):
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
            agent = agents.Agent(
                name="assistant", instructions=instructions, model=MODEL, tools=[*map(agents.function_tool, tools)]
            )
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            return await agents.Runner.run(agent, question, max_turns=MAX_TURNS, run_config=config)

    return asyncio.run(run()).final_output


def anthropic_sdk(url, instructions, question, tools):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key=KEY) as client:
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=2048,
            system=instructions,
            messages=[{"role": "user", "content": question}],
            tools=[*map(anthropic.beta_tool, tools)],
            max_iterations=MAX_TURNS,
        )
        return "".join(block.text for block in runner.until_done().content if block.type == "text")


def pydantic_ai(url, instructions, question, tools):
    from pydantic_ai import Agent
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers.openai import OpenAIProvider

    model = infer_model(f"openai:{MODEL}", lambda _: OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    return asyncio.run(Agent(model, instructions=instructions, tools=tools).run(question)).output


def langchain(url, instructions, question, tools):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    by_name = {each.__name__: tool(each) for each in tools}
    model = ChatOpenAI(base_url=f"{url}/v1", api_key=KEY, model=MODEL).bind_tools(list(by_name.values()))
    messages = [("system", instructions), ("user", question)]
    for _ in range(MAX_TURNS):
        messages.append(reply := model.invoke(messages))
        if not reply.tool_calls:
            return reply.text
        messages += [by_name[call["name"]].invoke(call) for call in reply.tool_calls]
    raise AssertionError(f"no answer in {messages}")


def litellm(url, instructions, question, tools):
    from litellm import completion

    server = {"model": f"openai/{MODEL}", "api_base": f"{url}/v1", "api_key": KEY}
    return _chat_loop(lambda **body: completion(**server, **body), instructions, question, tools)


FRAMEWORKS = [openai_chat, openai_responses, openai_agents, anthropic_sdk, pydantic_ai, langchain, litellm]
