"""A webhook on loopback that records what it is posted."""

from tests.support.model_server import ModelServer, Reply

SECRET = "T000/B000/XsecretX"


class WebhookServer(ModelServer):
    """Answers with each of `replies` in turn, and then the last again. A number stands for a status."""

    def __init__(self, *replies):
        super().__init__(*(Reply(status=r) if isinstance(r, int) else r for r in replies or [200]))
        self.url = f"{self.anthropic_url}/services/{SECRET}"

    @property
    def texts(self):
        return [request["text"] for request in self.requests]
