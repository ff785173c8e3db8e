"""A real page server on loopback, and the requests that its front end makes."""

import base64
import json
import re
import zlib
from contextlib import contextmanager

import requests

from otel_trajeval.settings import Settings
from otel_trajeval.ui import PageServer


class PageClient:
    def __init__(self, url):
        self.base, self.token = url.split("#token=")
        self.headers = {"Authorization": f"Bearer {self.token}"}

    def send(self, method, path, headers=None, **options):
        return requests.request(method, self.base + path, headers=self.headers | (headers or {}), timeout=60, **options)

    def get(self, name, **query):
        response = self.send("GET", f"api/{name}", params=query)
        assert response.ok, response.text
        return response.json()

    def post(self, name, **body):
        return self.send("POST", f"api/{name}", json=body)

    def label(self, key, **label):
        return self.post("label", key=key, tag=self.get("run", key=key)["label_tag"], **label)

    def ids(self, **query):
        return [row["id"] for row in self.get("runs", limit=200, **query)["runs"]]


@contextmanager
def serving(store, **settings):
    with PageServer(Settings(store=store, **settings), "127.0.0.1:0") as server:
        yield PageClient(server.url)


def exported(page):
    """The data in the text of an exported page."""
    return json.loads(re.search('id="export">(.*?)</script>', page)[1])


def unpacked(packed):
    return json.loads(zlib.decompress(base64.b64decode(packed)))
