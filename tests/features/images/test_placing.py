"""A small decoder without vLLM, whose images attend both ways, through the runner."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.support.toy import LIMITS, RULE, VOCABULARY, WIDTH, Toy, forward_logits, plan, request, toy_runner
from vllm_gaudi.features.images.placing import RequestImages
from vllm_gaudi.features.images.pool import ImagePool
from vllm_gaudi.features.images.tower import Image, TowerLaunch
from vllm_gaudi.runner.warmup import every_shape
from vllm_gaudi.step.shapes import Recipe

LARGEST = 600  # more than a tile's queries, and than a rectangle's
LENGTH = 2400
RULES = (replace(RULE, window=40, ahead=LARGEST), replace(RULE, ahead=LARGEST), RULE)


class GivenEmbeddings:
    """An image's data is its embeddings. They come in two launches, padded with what must never be read."""

    has_known_sizes = True

    def __init__(self, device):
        self.device = device

    def cut(self, data, tokens):
        for part in data.chunk(2):
            padded = torch.cat((part, torch.full((3, WIDTH), torch.nan)))
            yield TowerLaunch(lambda padded=padded: padded.to(self.device.type), len(part), Recipe("tower", ()))


def random_prompt(generator, length):
    """Its tokens, and its images. Some of those have a token of text in the middle, which parts their attention."""
    images = []
    start = generator.randint(0, 20)
    while start + (size := generator.choice((1, 30, 70, LARGEST))) <= length:
        positions = np.arange(start, start + size)
        positions = np.delete(positions, 20) if size == 70 else positions
        images.append(Image(str(generator.random()), positions, torch.randn(len(positions), WIDTH)))
        start += size + generator.choice((1, 9, 300))
    return generator.choices(range(VOCABULARY), k=length), images


def stretches_of(length, images):
    """For each token, a number that it shares with those that it sees both ways."""
    numbers = torch.arange(length)
    for image in images:
        for position in image.positions[1:][np.diff(image.positions) == 1]:
            numbers[position] = numbers[position - 1]
    return numbers


def plain_logits(model, tokens, images):
    x = model.embed(torch.tensor(tokens))
    for image in images:
        x[image.positions] = image.data
    x = x + model.places(torch.arange(len(tokens)))
    stretches = stretches_of(len(tokens), images)
    behind = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
    for layer in model.layers:
        rule = layer.paged.spec.rule
        seen = (behind >= 0) | ((stretches[:, None] == stretches) & bool(rule.ahead))
        query, keys, values = (part.transpose(0, 1) for part in layer.project(x))
        mask = seen & (behind < (rule.window or len(tokens)))
        attended = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, mask, scale=rule.scale, enable_gqa=True
        )
        x = x + 2 * layer.out(attended.transpose(0, 1).flatten(1))
    return model.compute_logits(model.norm(x))


@pytest.mark.parametrize("seed", range(4))
def test_random_prompts_in_random_chunks_match_the_plain_model_at_shapes_that_warm_up_has(device, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    model, plain = (Toy(depth=3, rules=RULES, length=LENGTH) for _ in range(2))
    limits = replace(LIMITS, max_tokens=LENGTH + 300, max_length=LENGTH)
    pool = ImagePool(GivenEmbeddings(device), LENGTH + 300, WIDTH, torch.float32, device)
    runner = toy_runner(device, model=model, limits=limits, blocks=200, images=pool)
    warmed = {recipe for family in every_shape(runner) for shape in family for recipe in shape.recipes()}
    pack = runner.cache.layout.pack
    used = set()
    runner.cache.layout.pack = lambda shape, *contents: used.update(shape.recipes()) or pack(shape, *contents)

    prompts = {"long": random_prompt(generator, LENGTH), "short": random_prompt(generator, 300)}
    admitted = [
        request(name, tokens).with_attached(RequestImages(images)) for name, (tokens, images) in prompts.items()
    ]
    runner.prepare(plan(admitted, {"long": list(range(170, 20, -1)), "short": list(range(1, 20))}))
    chunks = {}
    for name, (tokens, images) in prompts.items():
        legal = stretches_of(len(tokens), images).unique()[1:].tolist()
        cuts = [0, *sorted(generator.sample(legal[1:-1:2], seed)), len(tokens)]
        chunks[name] = [(start, end - start) for start, end in pairwise(cuts)]

    expected = {name: plain_logits(plain, *prompt) for name, prompt in prompts.items()}
    for long, short in zip(chunks["long"], chunks["short"], strict=True):
        in_order = sorted({"long": long, "short": short}.items(), key=lambda each: each[1][1] > 1)
        right = torch.cat([expected[name][start : start + length] for name, (start, length) in in_order])
        torch.testing.assert_close(
            forward_logits(runner, model, plan(long=long, short=short)), right, atol=2e-3, rtol=0
        )
    assert used <= warmed
