"""Writing, reading and removing checkpoint files, through the user's CheckpointIO if any."""

import inspect
from typing import Any

import attrs
import torch

from trainbus import storage
from trainbus.files import replacing
from trainbus_lightning._errors import refusal
from trainbus_lightning._library import Library, is_a


@attrs.define(eq=False)
class CheckpointFiles:
    library: Library
    given: Any = None
    """This is the CheckpointIO that the user has passed, assigned or asked for."""

    def io(self) -> Any:
        default = self.library.get("plugins.io.TorchCheckpointIO")
        wrapper = self.given
        while is_a(wrapper, "_WrappingCheckpointIO") and wrapper.checkpoint_io is not None:
            wrapper = wrapper.checkpoint_io
        if is_a(wrapper, "_WrappingCheckpointIO"):
            wrapper.checkpoint_io = default()
        return default() if self.given is None else self.given

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        if self.given is not None:
            self.io().save_checkpoint(checkpoint, path, storage_options=storage_options)
        elif storage_options is not None:
            raise refusal(
                "`storage_options` is passed to a CheckpointIO of your own, and `plugins=` has "
                "none. Add one, or leave the argument out.",
                TypeError,
            )
        else:
            with replacing(storage.locate(path, "filepath")) as file:
                torch.save(checkpoint, file)

    def load(self, path: Any, weights_only: bool | None) -> Any:
        load = self.io().load_checkpoint
        try:
            inspect.signature(load).bind(path, weights_only=None)
        except TypeError:  # The argument came with Lightning 2.6. Until then it unpickled anything.
            if self.given is not None:
                return load(path)
            with storage.local_copy(storage.locate(path, "ckpt_path")) as file:
                return torch.load(file, "cpu", weights_only=weights_only is not False)
        if weights_only is None and str(path).startswith("http"):  # For these it still would.
            weights_only = True
        return load(path, weights_only=weights_only)

    def remove(self, path: Any) -> None:
        io = self.io()
        if not is_a(io, "AsyncCheckpointIO") or vars(io).get("_executor") is None:
            io.remove_checkpoint(path)
            return

        # The file that replaces this one may still be waiting to be written, and may fail.
        def remove_after_writes() -> None:
            if vars(io)["_error"] is None:
                try:
                    io.remove_checkpoint(path)
                except Exception as error:
                    vars(io)["_error"] = error  # Its next call raises this.

        vars(io)["_executor"].submit(remove_after_writes)

    def finish(self) -> None:
        """Tell the CheckpointIO that the run is over."""
        if self.given is not None:
            self.given.teardown()

    def wait(self) -> None:
        """Wait for the writes in the background, and raise the error of any that failed."""
        if is_a(self.given, "AsyncCheckpointIO"):
            self.finish()

    def finish_after(self, error: BaseException) -> None:
        """Finish a run that has failed, whose own error is the one to raise."""
        try:
            self.finish()
        except Exception as failure:
            if failure is not error:
                error.add_note(f"trainbus: writing a checkpoint also failed: {failure!r}")
