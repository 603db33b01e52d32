"""Random weights of every format, each with its float64 matrix worked out apart from the package."""

from dataclasses import dataclass

import torch

from quantlinear.weight import TABLES, from_codes

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}


@dataclass(frozen=True)
class Recipe:
    bits: int = 4
    group_size: int = 128  # -1 is per channel
    kind: str = "zero_point"  # or symmetric, offset, coded, nf4, fp4
    act_order: bool = False
    scale_dtype: torch.dtype = torch.float16

    def __str__(self):
        order = "-actorder" if self.act_order else ""
        return f"{self.kind}{self.bits}-g{self.group_size}{order}-{str(self.scale_dtype)[6:]}"


# Every bit width, kind, scale dtype and class of group size appears at least once.
RECIPES = (
    Recipe(4, 128),
    Recipe(4, 32, "symmetric", scale_dtype=torch.bfloat16),
    Recipe(4, 64, act_order=True),
    Recipe(4, -1, "offset", scale_dtype=torch.float32),
    Recipe(4, 8),
    Recipe(4, 24, "coded"),
    Recipe(4, 64, "nf4", scale_dtype=torch.float32),
    Recipe(4, 16, "fp4"),
    Recipe(2, 128),
    Recipe(2, 32, "symmetric"),
    Recipe(2, 16, "coded", act_order=True),
    Recipe(2, 8, "coded"),
    Recipe(2, 100, "offset"),
    Recipe(3, 32),
    Recipe(8, 256, "symmetric"),
    Recipe(8, 64),
)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def random_weight(recipe, out_features, in_features, seed=0, scale_spread=1.0):
    """A packed weight and its dense float64 matrix. Odd groups have `scale_spread` times the scale."""
    rng = generator(seed)
    size = in_features if recipe.group_size == -1 else recipe.group_size
    g_idx = torch.arange(in_features) // size
    groups = int(g_idx[-1]) + 1
    if recipe.act_order:
        g_idx = g_idx[torch.randperm(in_features, generator=rng)]
    levels = 2**recipe.bits
    codes = torch.randint(levels, (out_features, in_features), generator=rng)
    spread = torch.where(torch.arange(groups) % 2 == 1, scale_spread, 1.0)

    def uniform(rows, low, high, factor=spread):
        return ((low + (high - low) * torch.rand(rows, groups, generator=rng)) * factor).to(
            recipe.scale_dtype
        )

    step = 0.16 / levels
    scales = uniform(out_features, step / 2, step * 1.5)
    scale, level, extra = scales.double(), codes.double(), {}
    if recipe.kind in TABLES:
        extra["codebook"] = recipe.kind
        level, offset = torch.tensor(TABLES[recipe.kind]).double()[codes], 0 * scale
    elif recipe.kind == "symmetric":
        offset = scale * levels / 2
    elif recipe.kind == "zero_point":
        extra["zero_points"] = torch.randint(min(levels + 1, 256), scales.shape, generator=rng)
        offset = scale * extra["zero_points"]
    elif recipe.kind == "offset":
        extra["offsets"] = uniform(out_features, 0.04, 0.12)
        offset = extra["offsets"].double()
    else:
        shared = max(d for d in (1, 2, 4, 32) if out_features % d == 0)
        blocks = out_features // shared
        scales = torch.randint(256, scales.shape, generator=rng).to(torch.uint8)
        parts = [uniform(blocks, -9, -7, 1.0), uniform(blocks, step / 20, step / 12)]
        parts += [uniform(blocks, -9, -7, 1.0), uniform(blocks, 0.004, 0.006)]
        extra["coefficients"] = torch.stack(parts, -1)
        a, b, c, d = (part.double().repeat_interleave(shared, 0) for part in parts)
        scale, offset = (scales // 16 - a) * b, (scales % 16 - c) * d
    weight = from_codes(codes, scales, bits=recipe.bits, g_idx=g_idx, **extra)
    return weight, scale[:, g_idx] * level - offset[:, g_idx]


def random_input(*shape, dtype=torch.float32, seed=1):
    return torch.randn(shape, generator=generator(seed)).to(dtype)


def assert_matches(actual, expected):
    """Hold `actual` to its dtype's bound against float64: in L2, and element by element."""
    assert actual.shape == expected.shape
    bound = BOUNDS[actual.dtype]
    error, expected = actual.detach().cpu().double() - expected.detach().cpu(), expected.detach().cpu()
    if expected.numel() == 0:
        return
    assert error.norm() <= bound * expected.norm(), f"relative error {error.norm() / expected.norm():.2e}"
    # One wrong element can hide in a norm.
    allowed = 4 * bound * (expected.abs() + expected.square().mean().sqrt())
    assert (error.abs() <= allowed).all(), f"element {(error.abs() > allowed).nonzero()[0].tolist()} is off"
