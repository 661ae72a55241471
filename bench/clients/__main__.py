"""Has each agent client complete a tool round trip with its default settings. docs/clients.md has the set-up.

The model is scripted: it calls a tool, and gives its answer only once the tool's result is in the prompt.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.server import launch
from tests.api.models import save_scripted_model

QUESTION = "What is the weather?"
ANSWER = "The sun shines."
HERE = Path(__file__).parent


def _call(name: str, **arguments: str) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SCRIPTS = {
    "weather": ["<think>I need the weather.</think>", _call("weather", city="Oslo")],
    "shell": ["<think>I need a shell.</think>", _call("exec_command", cmd="echo sunny")],
    "bash": ["<think>I need Bash.</think>", _call("Bash", command="echo sunny")],
    "answer": [ANSWER],
}
# Texts are cut short because each byte is a token.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }}: {{ (tool.function.description or '')[:40] }}{% endfor %}
{%- for m in messages %}{{ m.role }}: <think></think>{{ m.content[-200:] }}
  {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}
{%- endfor %}
{%- set names = (tools or []) | map(attribute='function.name') | list %}
{%- set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join %}
{%- if results %}{{ '<answer>' if 'sunny' in results }}
{%- else %}{{ '<shell>' if 'exec_command' in names else '<bash>' if 'Bash' in names else '<weather>' }}{% endif %}"""


def commands(url: str, python: Path, node_modules: Path, home: Path) -> dict[str, list[str]]:
    script = home / "vercel.mjs"  # Node looks for packages beside the script.
    script.write_text((HERE / "vercel.mjs").read_text())
    (home / "node_modules").symlink_to(node_modules)
    settings = [
        'model_provider="aserve"',
        f'model_providers.aserve={{name="aserve", base_url="{url}", wire_api="responses"}}',
        "analytics.enabled=false",
        "feedback.enabled=false",
        "check_for_update_on_startup=false",
        "features.plugins=false",
    ]
    codex = ["node", str(node_modules / ".bin/codex"), "exec", "--skip-git-repo-check", "--model", "scripted"]
    codex += ["--sandbox", "danger-full-access"]  # Its sandbox cannot start in a container. The one command is `echo`.
    in_python = ("openai", "agents", "pydantic-ai", "litellm")
    return {
        **{name: [str(python), "-P", str(HERE / "in_python.py"), name] for name in in_python},
        "vercel": ["node", str(script)],
        "codex": [*codex, *(f"--config={setting}" for setting in settings), QUESTION],
        "claude": [
            str(node_modules / ".bin/claude"),
            "-p",
            QUESTION,
            "--model",
            "scripted",
            "--allowedTools",
            "Bash(echo:*)",
        ],
    }


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, required=True, help="an interpreter that has the Python clients")
    parser.add_argument("--node-modules", type=Path, required=True, help="the folder that has the npm clients")
    parser.add_argument("only", nargs="*", metavar="CLIENT", help="run only these")
    arguments, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        model, home = Path(folder, "model"), Path(folder, "home")
        home.mkdir()
        save_scripted_model(model, SCRIPTS)
        flags = [str(model), "--device", "cpu", "--max-total-tokens", "16384", "--chat-template", TEMPLATE]
        async with launch(flags) as server:
            url = f"http://127.0.0.1:{server.port}/v1"
            bare = {"PATH": os.environ["PATH"], "HOME": str(home)}
            pointed = {**bare, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "unused"}
            pointed |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
            pointed |= {"ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ANTHROPIC_AUTH_TOKEN": "unused"}
            pointed |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
            for name, command in commands(
                url, arguments.python.absolute(), arguments.node_modules.absolute(), home
            ).items():
                if arguments.only and name not in arguments.only:
                    continue
                env = bare if name == "codex" else pointed
                run = subprocess.run(command, cwd=home, env=env, input="", capture_output=True, text=True, timeout=120)
                answers = run.stdout.splitlines()
                has_passed = run.returncode == 0 and set(answers) == {ANSWER}
                print(
                    f"{name}: ok" if has_passed else f"{name}: FAILED\n{run.stdout}\n{run.stderr[-2000:]}", flush=True
                )
                failures += not has_passed
    return failures


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
