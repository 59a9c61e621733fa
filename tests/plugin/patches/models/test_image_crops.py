import pytest
import torch

from vllm_gaudi.plugin.patches.models.image_crops import rows_of_each_image

NAME = "pixel_values_local"


def two_images(rows, **counts):
    counts = {"num_image_patches": [1, 1], "num_image_tokens": [3, 4], **counts}
    return {NAME: torch.zeros(rows, 3), **{name: torch.tensor(count) for name, count in counts.items()}}


@pytest.mark.parametrize("crops", [[0, 2], [2, 0], [4, 3]])
def test_crops_go_by_the_processors_own_count(crops):
    assert rows_of_each_image(NAME, two_images(sum(crops), num_local_patches=crops)).tolist() == crops


def test_the_count_may_be_a_list():
    assert rows_of_each_image(NAME, {**two_images(2), "num_local_patches": [0, 2]}).tolist() == [0, 2]


def test_without_one_they_go_as_the_whole_views_do():
    assert rows_of_each_image(NAME, two_images(2)).tolist() == [1, 1]


def test_rows_that_no_count_explains_are_refused():
    with pytest.raises(ValueError, match=f"which rows of {NAME}"):
        rows_of_each_image(NAME, two_images(7, num_local_patches=[2, 2]))
