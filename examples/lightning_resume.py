"""PyTorch Lightning keeps the loader's state in its own checkpoint, and resumes mid-epoch.

python -m examples.lightning_resume
"""

import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import raydl
from examples.points import make_loader


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 3)
        self.seen: list[tuple[int, int]] = []

    def training_step(self, batch: raydl.Batch) -> torch.Tensor:
        self.seen.append((batch.epoch, batch.step))
        return torch.nn.functional.cross_entropy(self.layer(batch["x"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fit(loader: raydl.Loader, folder: Path, resume_from: str | None = None) -> Classifier:
    """Under Ray Train, pass `get_dataset_shard("train").iter_torch_batches()` as the loader."""
    model = Classifier()
    trainer = lightning.Trainer(
        max_epochs=3,
        callbacks=[
            ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
            ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader, ckpt_path=resume_from and folder / resume_from)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole = fit(make_loader(), Path(scratch))
        resumed = fit(make_loader(), Path(scratch), "step=14.ckpt")
    same = resumed.layer.weight.equal(whole.layer.weight)
    print(f"Resumed at (epoch, step) {resumed.seen[0]}. The same weights: {same}")
