"""What a callback hears of a run, and what it can do."""

from pathlib import Path

import pytest
from helpers import metrics, refused, same_arrays, small_job

from netwright import Trainer
from netwright.train.callbacks import HOOKS, Callback


class Recorder:
    """Has every hook, without the base class, and notes each call with its first argument."""

    def __init__(self):
        self.calls = []
        for hook in HOOKS:
            setattr(self, hook, lambda _, first, *rest, hook=hook: self.calls.append((hook, first)))


def test_the_hooks_come_in_order():
    recorder = Recorder()
    Trainer(small_job(steps=2, log=2), callbacks=[recorder], out="run").run()
    assert [call for call in recorder.calls if call != ("on_evaluate_batch", "test")] == [
        ("on_train_begin", 0),
        *(("on_step_begin", 0), ("on_step_end", 1), ("on_step_begin", 1), ("on_step_end", 2)),
        *(("on_log", 2), ("on_save", 2), ("on_evaluate", 2), ("on_train_end", 2)),
    ]
    assert recorder.calls[-3] == ("on_evaluate_batch", "test")


def test_a_callback_hears_what_is_logged():
    heard = []

    class Logger:
        def on_log(self, trainer, step, loss, lr):
            heard.append({"step": step, "phase": "train", "loss": loss, "lr": lr})

        def on_evaluate(self, trainer, step, phase, result):
            heard.append({"step": step, "phase": phase, **result.scores})

    Trainer(small_job(test=10), callbacks=[Logger()], out="run").run()
    assert heard == metrics("run")


@pytest.mark.parametrize("hook", ["on_step_end", "on_evaluate"])
def test_a_stopped_run_finishes_and_can_be_resumed(hook):
    def stop_at_6(self, trainer, step, *rest):
        if step == 6:
            trainer.stop()

    stopper = type("Stopper", (Callback,), {hook: stop_at_6})()
    summary = Trainer(small_job(test=6), callbacks=[stopper], out="run").run()
    (tested,) = [line for line in metrics("run") if line["phase"] == "test"]
    assert (summary["steps"], tested["step"], summary["accuracy"]) == (6, 6, tested["accuracy"])
    assert Path("run/weights.safetensors").exists()

    resumed, whole = Trainer("run", out="run"), Trainer(small_job(test=6), out="whole")
    assert resumed.run() == whole.run()
    assert same_arrays(resumed.net.weights(), whole.net.weights())
    assert metrics("run") == metrics("whole")


def test_a_run_that_is_stopped_before_its_first_step_can_be_resumed():
    class Stopper(Callback):
        def on_evaluate(self, trainer, step, phase, result):
            trainer.stop()

    job = small_job(test={"every": 10, "after": 0})
    assert Trainer(job, callbacks=[Stopper()], out="run").run()["steps"] == 0
    assert Trainer("run").run()["steps"] == 20


def test_a_callback_can_test_and_save_without_changing_the_run():
    scores = []

    class Saver(Callback):
        def on_step_end(self, trainer, step, loss):
            if step == 3:
                scores.append(trainer.test())
                trainer.save("copy")
                trainer.save("run")
                assert refused(trainer.step)[0].code == "unsupported"

    watched, plain = Trainer(small_job(), callbacks=[Saver()], out="run"), Trainer(small_job())
    assert watched.run() == plain.run()
    assert [Trainer("copy").test()] == scores
    assert Path("run/checkpoints/step-00000003.safetensors").exists()


@pytest.mark.parametrize("callbacks", [[print], [Callback], Callback()])
def test_what_is_no_list_of_callbacks_is_refused(callbacks):
    assert refused(Trainer, small_job(), callbacks=callbacks)[0].code == "bad-value"


def test_a_misspelt_hook_is_warned_of(said):
    class Misspelt(Callback):
        def on_step_ended(self, trainer, step, loss): ...

    Trainer(small_job(), callbacks=[Misspelt()])
    (found,) = said
    assert "on_step_end'" in found.fix


def test_a_hook_that_raises_costs_no_training():
    class Broken:
        def on_step_end(self, trainer, step, loss):
            if step == 3:
                raise ValueError("a bug of the caller's")

    with pytest.raises(ValueError, match="caller"):
        Trainer(small_job(steps=5), callbacks=[Broken()], out="run").run()
    resumed, unbroken = Trainer("run"), Trainer(small_job(steps=5))
    assert resumed.summary["steps"] == 3
    assert resumed.run() == unbroken.run()


def test_a_hook_with_other_arguments_is_refused_before_the_run():
    class Late(Callback):
        def on_train_end(self, trainer): ...

    (fault,) = refused(Trainer, small_job(), callbacks=[Late()])
    assert fault.fix == "define it as on_train_end(self, trainer, step)"
