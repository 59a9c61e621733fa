"""Sends seeded hostile requests, and judges what comes back."""

import collections
import json
import random
import re

import httpx

from tests.support.hostile_bodies import Bodies
from tests.support.schema_bodies import SchemaBodies
from tests.support.server import together

# A stream has sent its 200 before it can fail. Quotes in generated text are escaped, so that cannot match.
_STREAMED_CODE = re.compile(r'"code": ?"?(\d{3})\b')
_STREAMED_FAILURE = re.compile(r'"(finish_reason|type)": ?"(error|internal_error|response\.failed)"')


def send(client, route, body):
    """The status, which for a stream that failed is the error's own, and the text."""
    headers = {"Content-Type": "application/json"}
    response = client.http.post(route, content=json.dumps(body), headers=headers)
    if response.status_code != 200:
        return response.status_code, response.text
    if code := _STREAMED_CODE.search(response.text):
        return int(code[1]), response.text
    if '"invalid_request_error"' in response.text:
        return 400, response.text
    return (500 if _STREAMED_FAILURE.search(response.text) else 200), response.text


def bombard(client, requests, seed, huge=False):
    """Returns how often each route gave each status, and the requests that got neither an answer nor a refusal."""
    model = client.http.get("/v1/models").json()["data"][0]["id"]
    bodies = (Bodies(random.Random(f"{seed}-{number}"), huge, model) for number in range(requests))
    return _send_all(client, [each.request() for each in bodies])


def try_every_field(client, seed):
    """The same, with a request for each field of each route that the server describes."""
    bodies = SchemaBodies(client)
    rng = random.Random(seed)
    requests = [(route, bodies.with_field(rng, *field)) for route in bodies.routes for field in bodies.fields_of(route)]
    requests += [(route, {"prompt": "Hi", "max_tokens": 2}) for route in bodies.routes]  # some describe no body
    return _send_all(client, requests)


def _send_all(client, requests):
    def attempt(request):
        route, body = request
        try:
            status, answer = send(client, route, body)
        except httpx.TransportError as error:
            status, answer = None, repr(error)
        fault = None
        if status not in (200, *range(400, 500), 501):  # the last is for a route that the model has no use for
            fault = f"{route} {json.dumps(body)[:700]} -> {status} {answer[-300:]}"
        return (route, status), fault

    outcomes = together(attempt, requests, workers=6)
    return collections.Counter(kind for kind, _ in outcomes), [fault for _, fault in outcomes if fault]
