"""Continue each line of the standard input, without a server. The prompts share batches.

python examples/batch.py HuggingFaceTB/SmolLM2-135M-Instruct < prompts.txt
"""

import asyncio
import json
import sys

import aserve


async def continue_all(model: str, prompts: list[str], **settings: object) -> None:
    async with aserve.Engine(model, **settings) as engine:
        in_flight = asyncio.Semaphore(1024)  # Enough to fill every batch, and within the queue's limit.

        async def continue_one(prompt: str) -> dict[str, str]:
            try:
                async with in_flight:
                    completion = await engine.generate(prompt, max_tokens=64, temperature=0)
            except aserve.RequestError as error:
                return {"prompt": prompt, "error": str(error)}
            return {"prompt": prompt, "text": completion.text}

        for result in await asyncio.gather(*map(continue_one, prompts)):
            print(json.dumps(result))


if __name__ == "__main__":
    asyncio.run(continue_all(sys.argv[1], [prompt for line in sys.stdin if (prompt := line.rstrip("\r\n"))]))
