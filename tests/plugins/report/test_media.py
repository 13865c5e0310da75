"""`log_media`."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainbus as tb
from support import Scalar
from trainbus_report import CSVLog, TensorBoard, log_media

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
    with pytest.raises(tb.ConfigurationError, match=r"shape \(8, 4, 4\)"):
        logged(torch.zeros(8, 4, 4))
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


def test_a_batch_becomes_a_grid_and_a_list_of_texts_one_text():
    batch = np.stack([RGB, RGB // 2, RGB // 4])
    for value in (batch, torch.tensor(batch).movedim(3, 1), [*map(Image.fromarray, batch)]):
        grid = logged(value)
        assert grid.shape == (6, 10, 3)
        assert (np.stack([grid[:2, :4], grid[:2, 6:], grid[4:, :4]]) == batch).all()
    assert logged(["a", "b"]) == "a\n\nb"


def test_with_no_tracker_they_go_to_the_runs_folder_and_none_replaces_another(tmp_path):
    trainer = tb.Trainer([CSVLog(tmp_path)], max_epochs=1)
    trainer.fit(Scalar(), [[1.0]] * 3)
    for name, value in [("a", RGB), ("a", RGB), ("a", RGB // 2), ("../größe", "é")]:
        log_media(trainer, name, value)
    files = {file.relative_to(tmp_path).as_posix() for file in tmp_path.glob("media/*/*")}
    pictures = ["media/a/step-00000003.png", "media/a/step-00000003.1.png"]
    assert files == {*pictures, text := "media/%2E%2E%2Fgröße/step-00000003.txt"}
    assert (np.stack([Image.open(tmp_path / name) for name in pictures]) == [RGB, RGB // 2]).all()
    assert (tmp_path / text).read_text("utf-8") == "é"


def test_a_new_run_in_the_folder_moves_the_old_runs_media_aside_with_its_log(tmp_path):
    for text in ("old", "new"):
        trainer = tb.Trainer([CSVLog(tmp_path)], max_epochs=1)
        trainer.fit(Scalar(), [[1.0]])
        log_media(trainer, "a", text)
    found = {file.parts[-3]: file.read_text() for file in tmp_path.glob("media*/a/*")}
    assert found == {"media": "new", "media.1": "old"}
