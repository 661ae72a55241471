"""Small chat templates, each as strict as one family's, and random histories that the APIs allow."""

import itertools
import json

_ALTERNATE = """
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if (m.role == 'user') != (loop.index % 2 == 1) %}{{ raise_exception('Roles must alternate') }}{% endif %}
{%- endfor %}"""
_SYSTEM_FIRST = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}"""

TEMPLATES = {
    "gemma2": "{% set turns = messages %}"
    + _ALTERNATE
    + """
{%- for m in turns %}
  {%- if m.role not in ('user', 'assistant') %}{{ raise_exception('No such role') }}{% endif %}[{{ m.content }}]
{%- endfor %}""",
    # Nine-letter ids, no words beside a call, no empty reply, and the system text only in a last user turn.
    "mistral": _SYSTEM_FIRST
    + _ALTERNATE
    + """{{ tools | tojson }}
{%- for m in turns %}
  {%- if m.role == 'user' %}[INST]{{ system if loop.last }} {{ m.content }}
  {%- elif m.tool_calls %}[TOOL_CALLS]
    {%- for call in m.tool_calls %}
      {{- call.function | tojson if call.id | length == 9 else raise_exception('Bad id') }}
    {%- endfor %}
  {%- elif m.role == 'assistant' %}{{ m.content or raise_exception('Empty reply') }}
  {%- elif m.role == 'tool' and m.tool_call_id | length == 9 %}[RESULT]{{ m.content }}
  {%- else %}{{ raise_exception('Bad role or id') }}{% endif %}
{%- endfor %}""",
    # One call in a message, and the tools go into the first message, whoever wrote it.
    "llama3": _SYSTEM_FIRST
    + """<|start_header_id|>{{ system }}
{%- if tools %}{{ tools | tojson }}{{ turns[0].content + '' }}{% set turns = turns[1:] %}{% endif %}
{%- for m in turns %}
  {%- if m.tool_calls %}
    {{- m.tool_calls[0].function | tojson if m.tool_calls | length == 1 else raise_exception('One call only') }}
  {%- else %}{{ 'ipython' if m.role == 'tool' else m.role }}: {{ m.content }}{% endif %}
{%- endfor %}""",
    # No tools, only the last system message, and calls only beside a null, with their arguments as text.
    "deepseek-r1": """
{{- (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.content is none %}
    {%- for call in m.tool_calls %}<\uff5ctool\u2581call\u2581begin\uff5c>```json{{ '' + call.function.arguments }}
    {%- endfor %}
  {%- else %}{{ m.role }}: {{ m.content }}{% endif %}
{%- endfor %}""",
    "qwen3.5": _SYSTEM_FIRST
    + """{{ tools | tojson }}{{ system }}
{%- if not turns | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('No user query') }}{% endif %}
{%- if reasoning_effort | default('low') not in ('low', 'xhigh') %}{{ raise_exception('Bad effort') }}{% endif %}
{%- for m in turns %}
  {%- if m.role not in ('user', 'assistant', 'tool') %}{{ raise_exception('System comes first') }}{% endif %}
  {{- m.role }}: <think>{{ m.reasoning_content }}</think>{{ m.content }}
  {%- for call in m.tool_calls or [] %}<tool_call><function={{ call.function.name }}>
    {%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}{% endfor %}
  {%- endfor %}
{%- endfor %}{{ reasoning_effort }}""",
    # Results show only within a message with calls. Its words follow them, as the answer that ends the turn.
    "gemma4": """{{ tools | tojson }}
{%- for m in messages %}{% if m.role != 'tool' %}
  {%- for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function | tojson }}{% endfor %}
  {%- set scan = namespace(is_on=m.tool_calls is defined) %}
  {%- for later in messages[loop.index:] %}{% set scan.is_on = scan.is_on and later.role == 'tool' %}
    {%- if scan.is_on %}<|tool_response>{{ later.name ~ later.content }}{% endif %}
  {%- endfor %}
  {%- if m.content %}{{ m.content }}<turn|>{% endif %}
{%- endif %}{% endfor %}""",
    # Later system messages and calls vanish, a tool needs a description, and words beside a call count as thinking.
    "gpt-oss": _SYSTEM_FIRST
    + """{{ system }}
{%- for tool in tools or [] %}{{ tool.function.name + ' // ' + tool.function.description }}{% endfor %}
{%- set last = namespace(call=none) %}
{%- for m in turns %}
  {%- if m.tool_calls %}{% set last.call = m.tool_calls[0].function %}
    {{- raise_exception('Content or thinking') if m.content and m.thinking }}{{ m.thinking }}{{ last.call | tojson }}
  {%- elif m.role == 'assistant' %}{% set last.call = none %}<|channel|>final<|message|>{{ m.content }}
  {%- elif m.role == 'tool' %}{{ last.call.name + ': ' + m.content }}
  {%- elif m.role == 'user' %}{{ m.content }}{% endif %}
{%- endfor %}""",
}


def random_chat(rng):
    """A chat request whose roles come in any order, and the words that its prompt must hold."""
    words, numbers = [], itertools.count()

    def word():
        words.append(f"word{next(numbers)}x")
        return words[-1]

    messages = []
    for _ in range(rng.randint(1, 6)):
        kind = rng.choice(["system", "developer", "user", "user", "assistant", "empty", "calls", "calls", "stray"])
        if kind == "calls":
            ids = [f"call_{next(numbers)}" for _ in range(rng.randint(1, 3))]
            arguments = [json.dumps({"text": word()})[: rng.choice([None, None, -2])] for _ in ids]
            calls = [
                {"id": i, "type": "function", "function": {"name": "lookup", "arguments": text}}
                for i, text in zip(ids, arguments, strict=True)
            ]
            content, reasoning = word() if rng.random() < 0.5 else None, rng.choice([None, "Hm."])
            messages.append({"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls})
            answered = rng.sample(ids, len(ids) if rng.random() < 0.7 else rng.randrange(len(ids)))
            messages += [{"role": "tool", "tool_call_id": i, "content": word()} for i in answered]
        elif kind == "stray":
            messages.append({"role": "tool", "tool_call_id": "lost", "content": word()})
        elif kind == "empty":
            messages.append({"role": "assistant", "content": "", "reasoning": "Hm."})
        else:
            messages.append({"role": kind, "content": word()})
    tools = [{"type": "function", "function": {"name": word()}}] if rng.random() < 0.7 else []
    return {"messages": messages, "tools": tools}, words
