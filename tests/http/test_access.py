"""API keys and CORS."""

from tests.api.serving import serving


async def test_keys_and_origins(scripted_folder):
    def bearer(key):
        return {"headers": {"Authorization": f"Bearer {key}"}}

    settings = {"api_key": "user-secret", "admin_api_key": "admin-secret", "allowed_origins": ["https://page.test"]}
    async with serving(scripted_folder, **settings) as client:
        for credentials in ({}, bearer("wrong"), bearer("é"), {"headers": {"Authorization": "user-secret"}}):
            status, text = await client.send("/generate", {"text": "Hi"}, **credentials)
            assert (status, '"error":"Unauthorized"' in text) == (401, True)
        assert await client.status("/v1/models", headers={"x-api-key": "user-secret"}) == 200
        status, text = await client.send("/server_info", **bearer("user-secret"))
        assert (status, "secret" in text) == (200, False)
        assert await client.status("/flush_cache", **bearer("user-secret")) == 401
        assert await client.status("/flush_cache", **bearer("admin-secret")) == 200
        assert [await client.status(path) for path in ("/health", "/ready", "/metrics")] == [200] * 3
        for origin, allowed in (("https://page.test", "https://page.test"), ("https://other.test", None)):
            async with client.session.options(f"{client.url}/generate", headers={"Origin": origin}) as reply:
                assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (204, allowed)


async def test_no_origin_is_allowed_by_default(tiny):
    async with tiny.session.get(f"{tiny.url}/v1/models", headers={"Origin": "https://page.test"}) as reply:
        assert "Access-Control-Allow-Origin" not in reply.headers
