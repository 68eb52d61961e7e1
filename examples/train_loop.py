"""An ordinary training loop, which knows nothing of neuronscope.

neuron-profile inspect --instance trn1.2xlarge python examples/train_loop.py
"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(5):
    images, labels = torch.randn(128, 784), torch.randint(10, (128,))
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
