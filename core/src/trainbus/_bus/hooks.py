"""`trainer.hook`, with the types that let a type checker read each emitted hook."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from trainbus import hookspecs as specs

P = ParamSpec("P")
R = TypeVar("R")


class Hooks:
    """One function for each hook, replaced whenever the plugins change."""

    if TYPE_CHECKING:

        @staticmethod
        def event(spec: Callable[P, object]) -> staticmethod[P, list[Any]]: ...
        @staticmethod
        def chain(spec: Callable[P, R | None]) -> staticmethod[P, R]: ...

        join_ranks = staticmethod(specs.join_ranks)
        expected_ranks = staticmethod(specs.expected_ranks)
        rank_group = staticmethod(specs.rank_group)
        start_over = event(specs.start_over)
        setup = event(specs.setup)
        place_model = staticmethod(specs.place_model)
        prepare_model = event(specs.prepare_model)
        prepare_loader = chain(specs.prepare_loader)
        configure_optimizers = staticmethod(specs.configure_optimizers)
        restore = event(specs.restore)
        tune = event(specs.tune)
        optimizers_replaced = event(specs.optimizers_replaced)
        wrap_step = chain(specs.wrap_step)
        wrap_call = chain(specs.wrap_call)
        fit_start = event(specs.fit_start)
        loop_context = event(specs.loop_context)
        fit_end = event(specs.fit_end)
        teardown = event(specs.teardown)
        epoch_start = event(specs.epoch_start)
        window_size = staticmethod(specs.window_size)
        window_full = staticmethod(specs.window_full)
        should_run_window = staticmethod(specs.should_run_window)
        transfer_batch = staticmethod(specs.transfer_batch)
        transform_batch = chain(specs.transform_batch)
        batch_start = event(specs.batch_start)
        before_attempt = event(specs.before_attempt)
        train_in_passes = staticmethod(specs.train_in_passes)
        train_batch = staticmethod(specs.train_batch)
        train_empty_window = staticmethod(specs.train_empty_window)
        training_step = staticmethod(specs.training_step)
        batch_end = event(specs.batch_end)
        window_end = event(specs.window_end)
        should_validate = staticmethod(specs.should_validate)
        validate_in_fit = staticmethod(specs.validate_in_fit)
        step_end = event(specs.step_end)
        epoch_end = event(specs.epoch_end)
        step_done = event(specs.step_done)
        should_stop = staticmethod(specs.should_stop)
        save_point = event(specs.save_point)
        before_zero_grad = event(specs.before_zero_grad)
        optimizer_zero_grad = staticmethod(specs.optimizer_zero_grad)
        before_backward = event(specs.before_backward)
        scale_loss = staticmethod(specs.scale_loss)
        backward = staticmethod(specs.backward)
        after_backward = event(specs.after_backward)
        sync_gradients = event(specs.sync_gradients)
        prepare_gradients = event(specs.prepare_gradients)
        transform_gradients = event(specs.transform_gradients)
        before_optimizer_step = event(specs.before_optimizer_step)
        should_skip = staticmethod(specs.should_skip)
        optimizer_step = staticmethod(specs.optimizer_step)
        manual_closure = staticmethod(specs.manual_closure)
        after_optimizer_step = event(specs.after_optimizer_step)
        step_schedulers = staticmethod(specs.step_schedulers)
        isolate_random = staticmethod(specs.isolate_random)
        evaluation_context = event(specs.evaluation_context)
        evaluation_weights = event(specs.evaluation_weights)
        evaluation_start = event(specs.evaluation_start)
        evaluation_batches = chain(specs.evaluation_batches)
        eval_batch_start = event(specs.eval_batch_start)
        validation_step = staticmethod(specs.validation_step)
        test_step = staticmethod(specs.test_step)
        predict_step = staticmethod(specs.predict_step)
        eval_batch_end = event(specs.eval_batch_end)
        eval_loader_end = event(specs.eval_loader_end)
        gather_predictions = staticmethod(specs.gather_predictions)
        evaluation_end = event(specs.evaluation_end)
        log_value = event(specs.log_value)
        flush_metrics = event(specs.flush_metrics)
        metrics_ready = event(specs.metrics_ready)
        notice = event(specs.notice)
        data_cursor = staticmethod(specs.data_cursor)
        hidden_generators = event(specs.hidden_generators)
        trainer_state = staticmethod(specs.trainer_state)
        load_trainer_state = staticmethod(specs.load_trainer_state)
        rewind_trainer = staticmethod(specs.rewind_trainer)

        def __getattr__(self, name: str) -> Callable[..., Any]: ...  # A plugin's own hooks.


class ActiveHooks:
    """For each hook, whether anything but the core's default implements it.

    The step does such a default's work in line, so that an unused hook costs nothing.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> bool: ...
