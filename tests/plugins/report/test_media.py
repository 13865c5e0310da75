"""`log_media`."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainbus as tb
from support import Scalar
from trainbus_report import TensorBoard, log_media

RGB = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10


def logged(value):
    trainer, seen = tb.Trainer(), []
    trainer.on("media_ready")(lambda media: seen.append(media))
    log_media(trainer, "a", value)
    return seen[0]


@pytest.mark.parametrize(
    "value",
    [
        RGB,
        RGB / 255,
        RGB[::-1].copy()[::-1],
        np.dstack([RGB, RGB[..., :1]]),
        Image.fromarray(RGB),
        torch.tensor(RGB).permute(2, 0, 1),
        (torch.tensor(RGB).permute(2, 0, 1) / 255).requires_grad_(),
    ],
)
def test_every_form_of_an_image_gives_the_same_pixels(value):
    assert (logged(value) == RGB).all()


def test_a_grey_image_and_a_figure_become_rgb():
    assert (logged(RGB[..., 0]) == RGB[..., :1].repeat(3, 2)).all()
    figure = Figure((2, 1), dpi=10, facecolor="red")
    assert (logged(figure) == np.full((10, 20, 3), (255, 0, 0))).all()


def test_what_cannot_be_shown_as_it_is_says_so():
    with pytest.raises(tb.ConfigurationError, match=r"shape \(8, 3, 4, 4\)"):
        logged(torch.zeros(8, 3, 4, 4))
    with pytest.warns(UserWarning, match="outside 0 to 1"):
        assert logged(torch.tensor([[-1.0, 2.0]]))[0, :, 0].tolist() == [0, 255]
    for trainer in (tb.Trainer(), tb.Trainer(autoload=False)):
        with pytest.warns(UserWarning, match="No plugin takes media"):
            log_media(trainer, "a", "text")


def test_tensorboard_gets_them_at_the_step_and_text_stays_text(tmp_path):
    trainer = tb.Trainer([TensorBoard(tmp_path)], max_epochs=1)
    trainer.on("epoch_end")(lambda: log_media(trainer, "picture", RGB))
    trainer.fit(Scalar(), [[1.0]] * 3)
    log_media(trainer, "note", "# <b>")
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.height, e.width) for e in events.Images("picture")] == [(3, 2, 4)]
    assert events.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"    # <b>"]
