"""lightly trains an embedding with a trainer of its own, and a linear probe with the script's."""

import pytorch_lightning as pl
import record
import torch
from lightly.embedding import SelfSupervisedEmbedding
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.utils.benchmarking import LinearClassifier, MetricCallback
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader


class SimCLR(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        self.backbone, self.head = nn.Sequential(*layers), SimCLRProjectionHead(8, 16, 4)

    def forward(self, *views):
        return [self.head(self.backbone(view).flatten(1)) for view in views]


class Probe(LinearClassifier):
    def predict_step(self, batch, batch_idx):
        return self(batch[0])


pl.seed_everything(0)
images, labels = torch.rand(32, 3, 8, 8), torch.arange(32) % 5
views = [((image, image.flip(-1)), 0, "name") for image in images]
net = SimCLR()
optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
embedding = SelfSupervisedEmbedding(
    net, NTXentLoss(), optimizer, DataLoader(views, 8, shuffle=True)
)
trainer = embedding.train_embedding(
    OmegaConf.create({"max_epochs": 2, "accelerator": "cpu"}),
    OmegaConf.create({"save_last": True, "save_top_k": 1, "dirpath": "embedding"}),
    OmegaConf.create({"max_depth": 1}),
)
record.trainer(trainer)
record.weights("embedding", net)

data = list(zip(images, labels, strict=True))
for name, path in (("fitted", None), ("resumed", "probe/epoch=1.ckpt")):
    pl.seed_everything(len(name))
    probe = Probe(net.backbone, batch_size_per_device=8, feature_dim=8, num_classes=5, topk=(1,))
    saver = pl.callbacks.ModelCheckpoint("probe", "{epoch}", save_top_k=-1)
    trainer = pl.Trainer(max_epochs=4, accelerator="cpu", callbacks=[saver, MetricCallback()])
    trainer.fit(probe, DataLoader(data, 8, shuffle=True), DataLoader(data, 16), ckpt_path=path)
    record.trainer(trainer)
    record.weights(name, probe)
record.values("prediction", torch.cat(trainer.predict(probe, DataLoader(data, 16))))
record.save()
