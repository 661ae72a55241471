import json

from aserve.messages import Scoring
from tests.harness import Harness, assert_matches_oracle, random_prompts


def assert_serves(folder, model, lengths=(45, 7), **settings):
    with Harness(folder, **{"disable_cuda_graph": True, **settings}) as engine:
        replies = engine.generate(random_prompts(*lengths), 3, scoring=Scoring(prompt_start=0))
    for reply in replies:
        assert_matches_oracle(model, reply)


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {name: value for name, value in json.loads(path.read_text()).items() if name not in remove}
    path.write_text(json.dumps({**config, **changes}))
