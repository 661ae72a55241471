"""Print a chat reply as it streams. This needs only the standard library.

python examples/stream_client.py "Why is the sky blue?"
"""

import argparse
import json
import urllib.error
import urllib.request
from collections.abc import Iterator


def stream_reply(url: str, question: str, api_key: str = "") -> Iterator[str]:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 256, "stream": True}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        for line in reply:
            if not line.startswith(b"data: {"):  # The blank line after each event, or the final [DONE].
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise SystemExit(event["error"]["message"])
            yield event["choices"][0]["delta"]["content"] or ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--api-key", default="")
    arguments = parser.parse_args()
    try:
        for text in stream_reply(arguments.url, arguments.question, arguments.api_key):
            print(text, end="", flush=True)
    except urllib.error.HTTPError as error:
        raise SystemExit(json.load(error)["message"]) from None
    print()
