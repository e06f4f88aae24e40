"""An HDF5 file that is opened on first use, under Accelerate."""

import h5py
import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset


class Fields(Dataset):
    def __init__(self, path):
        self.path = path
        self.file = None
        with h5py.File(path) as file:
            self.length = len(file["before"])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path)
        noise = np.random.normal(0, 0.01, 4).astype(np.float32)
        return {"before": self.file["before"][index] + noise, "after": self.file["after"][index]}


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
dataset = Fields("fields.h5")
loader = DataLoader(dataset, batch_size=8 // accelerator.num_processes, shuffle=True)

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _epoch in range(2):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(batch["before"]) - batch["after"]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
