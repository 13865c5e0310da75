"""Jobs that draw noise in the step, or update part of the model by hand."""

import copy

import torch
from torch.nn import functional as F

from properties.zoo.job import CUTS, EPOCHS, Job, mlp


class GAN(Job):
    """The trainer gives each optimizer a loss of its own."""

    unsuited = Job.unsuited | {"sweep"}
    noisy = True

    def __init__(self):
        super().__init__()
        self.critic, self.generator = mlp(4, 1), mlp(2, 4)

    def fakes(self, batch):
        return self.generator(torch.randn(len(batch[0]), 2, **self.like))

    def critic_loss(self, batch):
        real, fake = self.critic(batch[0]), self.critic(self.fakes(batch).detach())
        return (F.softplus(-real) + F.softplus(fake)).mean()

    def generator_loss(self, batch):
        return F.softplus(-self.critic(self.fakes(batch))).mean()

    held_out_loss = critic_loss

    def training_step(self, batch, optimizer_idx):
        if optimizer_idx == 1:
            return self.generator_loss(batch)
        self.log("loss", loss := self.critic_loss(batch), on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 0.05) for net in (self.critic, self.generator)]

    def plain(self, loop, train):
        for_critic, for_generator = self.configure_optimizers()
        for _ in range(EPOCHS):
            for window in loop.windows(train):
                loop.backward(window, self.critic_loss, for_critic)
                for_critic.step()
                loop.backward(window, self.generator_loss, for_generator, logged=False)
                for_generator.step()
                loop.end_step()
            loop.end_epoch()


class ManualGAN(GAN):
    automatic_optimization = False
    unsuited = CUTS | {"sweep", "accumulate"}

    def training_step(self, batch):
        for_critic, for_generator = self.optimizers()
        for_critic.zero_grad()
        self.manual_backward(loss := self.critic_loss(batch))
        for_critic.step()
        self.log("loss", loss, on_step=True, on_epoch=True)
        for_generator.zero_grad()
        self.manual_backward(self.generator_loss(batch))
        for_generator.step()


class Diffusion(Job):
    """The model keeps its own moving average, and validates with it."""

    noisy = True

    def __init__(self):
        super().__init__()
        self.net = mlp(5, 4)
        self.smooth = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("signal", torch.linspace(0.99, 0.5, 10).cumprod(0))

    def loss(self, batch, net=None):
        x = batch[0]
        signal, noise = self.signal[torch.randint(10, (len(x), 1))], torch.randn_like(x)
        noised = signal.sqrt() * x + (1 - signal).sqrt() * noise
        return F.mse_loss((net or self.net)(torch.cat([noised, signal], 1)), noise)

    def held_out_loss(self, batch):
        return self.loss(batch, self.smooth)

    @torch.no_grad()
    def after_optimizer_step(self):
        for smooth, own in zip(self.smooth.parameters(), self.net.parameters(), strict=True):
            smooth.lerp_(own, 0.3)

    def plain(self, loop, train):
        optimizer = self.optimizer()
        for _ in range(EPOCHS):
            for window in loop.windows(train):
                loop.backward(window, self.loss, optimizer)
                optimizer.step()
                self.after_optimizer_step()
                loop.end_step()
            loop.end_epoch()


class Codebook(Job):
    """A VQ autoencoder. Each training pass moves the codes towards the rows that chose them."""

    unsuited = CUTS

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(4, 2), mlp(2, 4)
        self.register_buffer("sums", torch.randn(5, 2) / 3)
        self.register_buffer("uses", torch.ones(5, 1))

    def loss(self, batch):
        z, codes = self.encoder(batch[0]).to(self.dtype), self.sums / self.uses
        chosen = (z[:, None] - codes).square().sum(2).argmin(1)
        if self.training:
            hot = F.one_hot(chosen, 5).to(self.dtype)
            self.uses.mul_(0.99).add_(hot.sum(0)[:, None], alpha=0.01)
            self.sums.mul_(0.99).add_(hot.T @ z.detach(), alpha=0.01)
        output = self.decoder(z + (codes[chosen] - z).detach())
        return F.mse_loss(output, batch[0]) + F.mse_loss(z, codes[chosen]) / 4


JOBS = [GAN, ManualGAN, Diffusion, Codebook]
