"""Trains a tiny model for two steps."""

import tinyops
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(8, 256), tinyops.RMSNorm(256), torch.nn.Linear(256, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(6, 8, device=device)).square().mean().backward()
    optimizer.step()
