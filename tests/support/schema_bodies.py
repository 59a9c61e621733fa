"""Random bodies for every route of a server, made from its own OpenAPI description. No text in them is an address."""

from tests.support.hostile_values import FLOATS, INTEGERS, TEXTS, spoil, value

_DEEPEST = 7
_SMALL_INTEGERS = [0, 1, 2, 3, 5]
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# These are for an operator, and do harm by design. Only VLLM_SERVER_DEV_MODE or a flag of their own adds them.
_OPERATORS = (
    "sleep",
    "wake_up",
    "pause",
    "resume",
    "weight",
    "reset_",
    "release_",
    "collective_rpc",
    "_profile",
    "abort_",
)


class SchemaBodies:
    def __init__(self, client):
        description = client.http.get("/openapi.json").json()
        self.model = client.http.get("/v1/models").json()["data"][0]["id"]
        self.schemas = description["components"]["schemas"]
        self.routes = {
            route: methods["post"].get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            for route, methods in description["paths"].items()
            if "post" in methods and not any(word in route for word in _OPERATORS)
        }

    def fields_of(self, route):
        """Each field of each form of the route's body, with that form."""
        return [(form, name) for form in self._forms(self.routes[route] or {}) for name in form.get("properties", ())]

    def with_field(self, rng, form, name):
        """The least body of this form, with a value in that field which is mostly of the declared kind."""
        body = {field: self._plain(rng, form["properties"][field], 0) for field in form.get("required", ())}
        body.update({field: 2 for field in _LENGTHS if field in form["properties"]})
        body.update({field: known for field, known in self._known().items() if field in form["properties"]})
        body[name] = self._any(rng, form["properties"][name], 0)
        return spoil(rng, body) if rng.random() < 0.1 else body

    def _known(self):
        """Values that let a request get as far as the engine."""
        return {
            "model": self.model,
            "prompt": "Hi",
            "messages": [{"role": "user", "content": "Hi"}],
            "token_ids": [1, 2, 3],
            **dict.fromkeys(("input", "query", "queries", "text_1", "data_1"), "Hi"),
            **{name: ["Hi", "there"] for name in ("documents", "items", "texts", "text_2", "data_2")},
            "sampling_params": {"max_tokens": 2},
        }

    def _forms(self, schema):
        if "$ref" in schema:
            return self._forms(self.schemas[schema["$ref"].rpartition("/")[2]])
        options = schema.get("anyOf") or schema.get("oneOf")
        return [form for option in options for form in self._forms(option)] if options else [schema]

    def _plain(self, rng, schema, depth):
        return self._make(rng, self._forms(schema)[0], depth, self._plain, share=0)

    def _any(self, rng, schema, depth):
        forms = [form for form in self._forms(schema) if form.get("type") != "null"]
        return self._make(rng, rng.choice(forms or [{}]), depth, self._any, share=0.4)

    def _make(self, rng, form, depth, inner, share):
        """`share` is the chance of each optional field, and of an awkward value."""
        is_awkward = rng.random() < share
        if "const" in form or "enum" in form:
            return rng.choice(form.get("enum") or [form["const"]])
        match form.get("type") if depth < _DEEPEST else None:
            case "string":
                return rng.choice(TEXTS) if is_awkward else "a"
            case "integer":
                return rng.choice(INTEGERS if is_awkward else _SMALL_INTEGERS)
            case "number":
                return rng.choice(FLOATS) if is_awkward else 0.5
            case "boolean":
                return rng.random() < 0.7
            case "array":
                items = form.get("prefixItems") or [form.get("items", {})] * rng.randint(not is_awkward, 2)
                return [inner(rng, item, depth + 1) for item in items]
            case "object" if "properties" in form:
                names = [
                    name for name in form["properties"] if name in form.get("required", ()) or rng.random() < share
                ]
                return {name: inner(rng, form["properties"][name], depth + 1) for name in names}
            case "object" if isinstance(form.get("additionalProperties"), dict):
                return {rng.choice(["image", "1"]): inner(rng, form["additionalProperties"], depth + 1)}
            case "object":
                return value(rng, {"a": 1})
        return value(rng)
