"""Random regexes, grammars, schemas and structural tags: sound, broken, empty, cyclic and huge."""

import json

from tests.support.hostile_values import nested, spoil, text, value

REGEX_ATOMS = ["a", "b", "é", ".", r"\d", r"\w", "[a-c]", "[^a]", "()", "", "^", "$", r"\x00", r"[^\s\S]"]
REGEX_ODDITIES = ["\0", "[]", "[z-a]", "(", "\\", r"\1", r"\b", "(?=a)", "(?i)", r"\p{L}", r"\ud800", r"\U00110000"]
RULE_ATOMS = ['"a"', '"b"', '""', "[a-c]", "[^a]", "root", "x", "y", '"é"']
RULE_ODDITIES = ["missing", "[]", r'"\0"', '"\0"', r"[^\x00-\U0010ffff]", r'"\ud800"', "(", '"', "(=x)", "Token(999)"]
REFERENCES = ["#", "#/$defs/x", "#/$defs/y", "#/$defs/missing", "#/properties/a"]


class Grammars:
    """With `huge`, some take a library to its limit of time or memory, which is slow."""

    def __init__(self, rng, huge):
        self.rng = rng
        self.counts = [0, 1, 2, 3, 5, 40] * 3 + [-1, 2**64] + ([10**4, 10**6, 2**31 - 1] if huge else [])
        self.depths = [10, 50, 300] + ([5000, 100_000] if huge else [])

    def count(self):
        return self.rng.choice(self.counts)

    def expression(self, atoms, oddities, gap, depth=3):
        rng = self.rng
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(oddities if rng.random() < 0.08 else atoms)
        parts = [self.expression(atoms, oddities, gap, depth - 1) for _ in range(rng.randint(1, 3))]
        joined = rng.choice([gap, gap, f"{gap}|{gap}"]).join(parts)
        low, high = sorted([self.count(), self.count()])
        repeat = rng.choice(["", "", "*", "+", "?", f"{{{low}}}", f"{{{low},}}", f"{{{low},{high}}}"])
        brackets = rng.choice(self.depths) if rng.random() < 0.02 else 1
        return "(" * brackets + joined + ")" * brackets + repeat

    def regex(self):
        return self.expression(REGEX_ATOMS, REGEX_ODDITIES, "", self.rng.randint(0, 3))

    def rules(self):
        rng = self.rng
        names = ("root", "x", "y")
        bodies = [self.expression(RULE_ATOMS, RULE_ODDITIES, " ", rng.randint(0, 2)) for _ in names]
        ebnf = "\n".join(f"{name} ::= {body}" for name, body in zip(names, bodies, strict=True))
        return ebnf if rng.random() < 0.8 else ebnf.replace(" ::=", ":").replace("root", "start")

    def part(self, depth):
        rng = self.rng
        leaves = [
            lambda: {"type": rng.choice(["boolean", "null", "integer", "number", "string", "object", "array"])},
            lambda: {"type": "string", "pattern": self.regex()},
            lambda: {"type": "string", "minLength": self.count(), "maxLength": self.count()},
            lambda: {"type": "string", "format": rng.choice(["date", "email", "uuid", "other"])},
            lambda: {"type": "integer", "minimum": value(rng, 1), "maximum": value(rng, 1)},
            lambda: {"type": "number", rng.choice(["multipleOf", "minimum", "exclusiveMaximum"]): value(rng, 1.0)},
            lambda: {"enum": [value(rng) for _ in range(rng.randrange(4))]},
            lambda: {"enum": [f"item {number}" for number in range(rng.choice(self.depths))]},
            lambda: {"const": value(rng)},
            lambda: {"$ref": rng.choice(REFERENCES)},
            lambda: rng.choice([True, False, {}]),
        ]
        branches = [
            lambda: {"type": "object", "properties": {"a": self.part(depth - 1)}, "required": [rng.choice("aab")]},
            lambda: {"properties": {text(rng): self.part(depth - 1)}, "additionalProperties": self.part(0)},
            lambda: {"type": "object", "patternProperties": {self.regex(): self.part(depth - 1)}},
            lambda: {"type": "array", "items": self.part(depth - 1), "minItems": self.count()},
            lambda: {"type": "array", "prefixItems": [self.part(depth - 1)], "maxItems": self.count()},
            lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [self.part(depth - 1) for _ in range(rng.randrange(3))]},
            lambda: nested(rng.choice([10, 50, 300]), lambda inner: {"type": "array", "items": inner}, {}),
        ]
        return rng.choice(branches if depth and rng.random() < 0.7 else leaves)()

    def schema(self):
        root = self.part(self.rng.randint(0, 3))
        root = root if isinstance(root, dict) else {"anyOf": [root]}
        if "$defs" in json.dumps(root):
            root["$defs"] = {"x": self.part(1), "y": {"$ref": self.rng.choice(REFERENCES)}}
        return root

    def tag_format(self, depth=2):
        rng = self.rng
        leaves = [
            lambda: {"type": "const_string", "value": text(rng)},
            lambda: {"type": "any_text"},
            lambda: {"type": "regex", "pattern": self.regex()},
            lambda: {"type": "grammar", "grammar": self.rules()},
            lambda: {"type": "json_schema", "json_schema": self.schema()},
        ]

        def tag():
            return {"type": "tag", "begin": "<a" + text(rng), "content": self.tag_format(depth - 1), "end": text(rng)}

        branches = [
            tag,
            lambda: {"type": rng.choice(["sequence", "or"]), "elements": [self.tag_format(depth - 1), tag()]},
            lambda: {"type": "triggered_tags", "triggers": ["<a"], "tags": [tag()], "at_least_one": True},
            lambda: {"type": "tags_with_separator", "separator": text(rng), "tags": [tag()]},
        ]
        return rng.choice(branches if depth and rng.random() < 0.6 else leaves)()

    def structural_tag(self):
        if self.rng.random() < 0.7:
            return {"type": "structural_tag", "format": self.tag_format()}
        structure = {"begin": "<a>", "schema": self.schema(), "end": text(self.rng)}
        return {"type": "structural_tag", "structures": [structure], "triggers": ["<a"]}

    def structured_outputs(self):
        rng = self.rng
        kinds = [
            lambda: {"regex": self.regex()},
            lambda: {"grammar": self.rules()},
            lambda: {"json": self.schema()},
            lambda: {"json": json.dumps(spoil(rng, self.schema()))},
            lambda: {"choice": [text(rng) for _ in range(rng.randrange(4))]},
            lambda: {"structural_tag": json.dumps(self.structural_tag())},
            lambda: {"json_object": True, "whitespace_pattern": self.regex()},
        ]
        return rng.choices(kinds, [4, 4, 4, 2, 2, 2, 1])[0]()
