"""PINA solves Poisson's equation: with a switch from Adam to LBFGS, and with two optimizers."""

import lightning.pytorch as pl
import record
import torch
from pina import Trainer
from pina.callback import MetricTracker, R3Refinement, SwitchOptimizer
from pina.model import FeedForward
from pina.optim import TorchOptimizer
from pina.problem.zoo import Poisson2DSquareProblem
from pina.solver import PhysicsInformedSingleModelSolver, SelfAdaptivePhysicsInformedSolver


def fit(name, kind=PhysicsInformedSingleModelSolver, callbacks=(), path=None, **flags):
    pl.seed_everything(len(name))
    problem = Poisson2DSquareProblem()
    problem.discretise_domain(20)
    solver = kind(problem=problem, model=FeedForward(2, 1, layers=[8]))
    saver = pl.callbacks.ModelCheckpoint(name, "{epoch}", save_top_k=-1)
    trainer = Trainer(
        solver, max_epochs=4, accelerator="cpu", callbacks=[saver, *callbacks], **flags
    )
    trainer.train(ckpt_path=path)
    record.trainer(trainer)
    record.weights(name, solver)
    return solver


fit("fitted", callbacks=[MetricTracker()], batch_size=8, train_size=0.8, val_size=0.2)
fit("resumed", path="fitted/epoch=1.ckpt", batch_size=8, train_size=0.8, val_size=0.2)
fit("refined", callbacks=[R3Refinement(sample_every=2)])
fit("adaptive", SelfAdaptivePhysicsInformedSolver)
switch = SwitchOptimizer(TorchOptimizer(torch.optim.LBFGS, lr=0.1, max_iter=3), epoch_switch=2)
solver = fit("switched", callbacks=[switch])
points = solver.problem.discretised_domains["D"]
record.values("prediction", solver(points).tensor.detach())
record.save()
