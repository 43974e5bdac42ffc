"""What a call's requests show: whether it relies on a server's state, and whether a server has refused it."""

import re

_REQUEST_LINE = re.compile(rb"([A-Z]+ [^ ?]+)\S* HTTP/1\.[01]\r\n")
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")
# These endpoints of the servers of language models keep nothing from one request to the next.
_MODEL_ENDPOINT = re.compile(rb"POST .*/(completions|v1/messages|v1/responses|embeddings)")
_BUSY_STATUSES = {408, 409, 423, 429, 502, 503, 504, 529}


class Traffic:
    """Follows the requests of one call."""

    def __init__(self, response_count: int) -> None:
        """The call scores `response_count` responses, and may ask one endpoint about each."""
        self.obstacle: str | None = None  # Why calls must take turns, after "It ...".
        self.awaits_reply = False
        self._requests_left = response_count
        self._endpoint: bytes | None = None

        self._statuses: set[int] = set()  # Those of the errors that the call has not made good.
        self._has_lost_server = False
        self._is_unconnected = False  # A host's next address may yet answer.
        self._request = b""  # The last bytes that were sent, which are a request's body if it has one.
        self._failed_request: bytes | None = None  # It counts unless the call pauses, and then sends it again.
        self._failed_status = 0
        self._has_paused = False

    @property
    def met_busy_server(self) -> bool:
        statuses = {*self._statuses, self._failed_status}
        return self._has_lost_server or self._is_unconnected or bool(statuses & _BUSY_STATUSES)

    @property
    def met_error(self) -> bool:
        return self.met_busy_server or bool(self._statuses or self._failed_status)

    def on_error(self) -> None:
        self._has_lost_server = True
        self._requests_left += 1  # The call may try again.
        self.awaits_reply = False

    def on_lookup(self) -> None:
        self._has_lost_server |= self._is_unconnected

    def on_connect(self, has_connected: bool) -> None:
        self._is_unconnected = not has_connected

    def on_sleep(self) -> None:
        self._has_paused = True

    def on_send(self, data: bytes) -> None:
        if not self.awaits_reply:
            self._on_request(data)
        self._request = data
        self.awaits_reply = True

    def on_receive(self, start: bytes) -> None:
        """`start` has the first bytes that were read, and none if the server has hung up."""
        if not self.awaits_reply:
            return
        self.awaits_reply = False
        status_line = _STATUS_LINE.match(start)
        status = int(status_line[1]) if status_line else 503  # A server that hangs up counts as unavailable.
        is_retry = self._has_paused and self._request == self._failed_request
        if self._failed_status and not is_retry:
            self._statuses.add(self._failed_status)
        self._failed_status = status if status >= 400 else 0
        self._failed_request = self._request
        self._has_paused = False

    def _on_request(self, data: bytes) -> None:
        """Several requests about one response may be the steps of a session, which another call could break into."""
        request_line = _REQUEST_LINE.match(data)
        if not request_line:
            self.obstacle = "speaks a protocol other than HTTP/1"
            return
        endpoint = request_line[1]
        opens_tunnel = endpoint.startswith(b"CONNECT ")  # Through a proxy.
        if opens_tunnel or _MODEL_ENDPOINT.fullmatch(endpoint):
            return

        if not self._failed_status:  # After an error, this is a retry.
            self._requests_left -= 1
        if self._requests_left < 0 or self._endpoint not in (None, endpoint):
            self.obstacle = "makes several requests about one response, so the server may hold a session"
        self._endpoint = endpoint
