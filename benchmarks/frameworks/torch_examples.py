"""The steps of the GAN, diffusion and fine-tuning examples, in PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import deeplayer as dl
from benchmarks.examples import CLASS_COUNT, RANK, import_example
from benchmarks.resnet18 import in_pytorch

Module: Any = nn.Module


class Block(Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.first, self.shift = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Linear(26, outputs)
        last = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.second = nn.Sequential(nn.GroupNorm(4, outputs), nn.SiLU(), last)

    def forward(self, images: Any, embedding: Any) -> Any:
        hidden = self.first(images) + self.shift(embedding)[:, :, None, None]
        return hidden + self.second(hidden)


class DenoisingLoss(Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([Block(1, 16), Block(16, 32, 2), Block(32, 64, 2), Block(64, 64)])
        self.enlarge = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2 * n, n, 1), nn.Upsample(scale_factor=2)) for n in (32, 16)
        )
        self.up = nn.ModuleList([Block(32, 32), Block(16, 16)])
        self.head = nn.Sequential(nn.SiLU(), nn.Conv2d(16, 1, 1))

    def forward(self, clean: Any) -> Any:
        angles, noise = torch.rand(len(clean), 1).sqrt() * math.pi / 2, torch.randn_like(clean)
        cos, sin = angles.cos()[..., None, None], angles.sin()[..., None, None]
        phases = angles * torch.arange(1, 9)
        one_hot = functional.one_hot(torch.arange(len(clean)) % 10, 10)
        embedding, skips = torch.cat([phases.sin(), phases.cos(), one_hot], 1), []
        images = cos * clean + sin * noise
        for block in self.down:
            skips.append(images := block(images, embedding))
        for enlarge, block, skip in zip(self.enlarge, self.up, skips[1::-1], strict=True):
            images = block(enlarge(images) + skip, embedding)
        return functional.mse_loss(self.head(images), clean)


class LoRA(Module):  # type: ignore[misc]
    def __init__(self, base: Any) -> None:
        super().__init__()
        geometry = base.kernel_size, base.stride, base.padding
        self.base, self.down = base, nn.Conv2d(base.in_channels, RANK, *geometry, bias=False)
        self.up = nn.Conv2d(RANK, base.out_channels, 1, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Any) -> Any:
        return self.base(x) + self.up(self.down(x))


def build_mlp(sizes: list[int], activation: Any) -> Any:
    layers = [x for i in range(3) for x in (nn.Linear(*sizes[i : i + 2]), activation)]
    return nn.Sequential(*layers[:-1])


def make_step(model: Any, compute_loss: Callable[[], Any], kind: Any) -> Callable[[], None]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = kind(weights, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        compute_loss().backward(inputs=weights)
        optimizer.step()

    return step


def prepare_gan(real: Any) -> tuple[Callable[[], object], Any]:
    generator = build_mlp([32, 256, 256, 784], nn.ReLU()).append(nn.Sigmoid())
    critic = build_mlp([784, 256, 256, 1], nn.LeakyReLU(0.2))

    def compute_critic_loss() -> Any:
        with torch.no_grad():
            fake = generator(torch.randn(len(real), 32))
        between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
        [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (critic(fake) - critic(real)).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    def compute_generator_loss() -> Any:
        return -critic(generator(torch.randn(len(real), 32))).mean()

    train_critic = make_step(critic, compute_critic_loss, torch.optim.Adam)
    train_generator = make_step(generator, compute_generator_loss, torch.optim.Adam)
    return lambda: (train_critic(), train_generator()), nn.Sequential(generator, critic)


def prepare(name: str, array: dl.Array, is_channels_last: bool) -> tuple[Callable[[], object], int]:
    torch.set_num_threads(dl.get_num_threads())
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    x = torch.from_numpy(array).contiguous(memory_format=layout)
    if name == "gan":
        step, model = prepare_gan(x)
    elif name == "diffusion":
        model = DenoisingLoss().to(memory_format=layout)
        step = make_step(model, lambda: model(x), torch.optim.AdamW)
    else:
        body = in_pytorch(import_example("resnet18").resnet18()[:-1]).requires_grad_(False)
        for parent in list(body.modules()) if name == "lora" else ():
            for key, child in parent.named_children():
                if isinstance(child, nn.Conv2d):
                    setattr(parent, key, LoRA(child))
        model = nn.Sequential(body.eval(), nn.Linear(512, CLASS_COUNT)).to(memory_format=layout)
        labels = torch.arange(len(x)) % CLASS_COUNT
        step = make_step(
            model, lambda: functional.cross_entropy(model(x), labels), torch.optim.Adam
        )
    return step, sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
