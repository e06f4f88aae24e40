"""A table with rare positives and a weighted sampler, in a Lightning data module."""

import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

world = int(os.environ["WORLD_SIZE"])


class Payments(lightning.LightningDataModule):
    def train_dataloader(self):
        is_fraud = torch.arange(48) % 12 == 0
        dataset = TensorDataset(torch.linspace(1, 2, 48 * 3).reshape(48, 3), is_fraud.long())
        sampler = WeightedRandomSampler(torch.where(is_fraud, 11.0, 1.0), num_samples=24)
        loader = DataLoader(dataset, batch_size=8 // world, sampler=sampler)
        return loader


class Detector(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def training_step(self, batch):
        features, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(features), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(
    accelerator="cpu", devices=world, strategy="ddp", max_epochs=2, barebones=True
)
trainer.fit(Detector(), Payments())
