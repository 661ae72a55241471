"""OpenAI's /v1/responses: a chat in other words, whose replies can be stored and continued."""
