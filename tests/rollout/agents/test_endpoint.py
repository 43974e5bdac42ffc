"""The agents' server, on a bare connection."""

import asyncio
from unittest import mock
from urllib.parse import urlsplit

from trainers.rollout.agents.endpoint import Endpoint, Refusal


def test_a_request_whose_body_comes_after_its_episode_has_ended_never_reaches_the_model():
    complete = mock.AsyncMock(side_effect=Refusal("It has reached the model."))

    async def late_request():
        endpoint = Endpoint()
        await endpoint.start()
        key = endpoint.open_session(complete)
        address = urlsplit(endpoint.url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        head = ["POST /v1/chat/completions HTTP/1.1", f"Host: {address.netloc}", f"Authorization: Bearer {key}"]
        writer.write("\r\n".join([*head, "Content-Length: 2", "Expect: 100-continue", "", ""]).encode())
        await reader.readuntil(b"100 Continue\r\n\r\n")  # The server now waits for the body.
        endpoint.close_session(key)
        writer.write(b"{}")
        status = await reader.readline()
        writer.close()
        await endpoint.close()
        return status

    assert b" 401 " in asyncio.run(late_request())
    complete.assert_not_called()
